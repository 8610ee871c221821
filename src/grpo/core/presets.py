"""The named methods, each as the settings that differ from the defaults. They never change."""

from typing import Any

_NO_KL = {"beta": 0.0}
_TOKEN_MEAN = {"beta": 0.0, "aggregation": "token_mean"}

PRESETS: dict[str, dict[str, Any]] = {
    "grpo": {},
    "dr_grpo": {**_NO_KL, "advantage": "unscaled", "aggregation": "constant"},
    "dapo": {
        **_TOKEN_MEAN,
        "clip_high": 0.28,
        "mask_truncated": True,
        "soft_length_share": 0.2,
        "resample_rounds": 9,
    },
    "gspo": {**_NO_KL, "level": "sequence", "clip_low": 3e-4, "clip_high": 4e-4},
    "luspo": {
        **_NO_KL,
        "level": "sequence",
        "clip_low": 2e-3,
        "clip_high": 2.5e-3,
        "aggregation": "sequence_sum",
    },
    "gmpo": {
        **_NO_KL,
        "level": "geometric",
        "surrogate": "unclipped",
        "clip_low": 0.4,
        "clip_high": 0.4,
    },
    "cispo": {**_TOKEN_MEAN, "surrogate": "cispo", "max_ratio": 5.0},
    "scalerl": {
        **_NO_KL,
        "advantage": "batch_std",
        "surrogate": "cispo",
        "max_ratio": 5.0,
        "aggregation": "prompt_mean",
    },
    "sapo": {**_NO_KL, "surrogate": "sapo"},
    "vespo": {**_TOKEN_MEAN, "surrogate": "vespo"},
    "rloo": {
        **_NO_KL,
        "advantage": "leave_one_out",
        "surrogate": "reinforce",
        "kl": "reward",
        "aggregation": "sequence_sum",
    },
    "gdpo": {**_TOKEN_MEAN, "advantage": "gdpo"},
    "lite_ppo": {**_TOKEN_MEAN, "advantage": "batch_std"},
    "bnpo": _TOKEN_MEAN,
    "intellect2": {"aggregation": "token_mean", "max_ratio": 4.0, "beta": 0.001},
    "deepseek_v32": {
        "advantage": "unscaled",
        "kl": "k3_weighted",
        "beta": 0.001,
        "off_policy_threshold": 0.5,
    },
}
