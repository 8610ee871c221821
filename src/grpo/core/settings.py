"""The settings that select a GRPO variant, and the presets. docs/methods.md has the formulas."""

import math
from dataclasses import dataclass, fields
from typing import Any


@dataclass(frozen=True, kw_only=True, repr=False)
class Settings:
    """The defaults are the original GRPO."""

    advantage: str = "group_std"
    std_ddof: int = 0
    std_eps: float = 1e-8
    reward_weights: tuple[float, ...] = ()  # empty: 1 for each reward

    level: str = "token"

    surrogate: str = "clip"
    clip_low: float = 0.2
    clip_high: float = 0.2
    min_ratio: float = 0.0
    max_ratio: float = math.inf
    tau_pos: float = 1.0
    tau_neg: float = 1.05
    kappa_pos: float = 2.0
    lambda_pos: float = 3.0
    kappa_neg: float = 3.0
    lambda_neg: float = 2.0
    eta: float = 0.1

    kl: str = "k3"
    beta: float = 0.04

    aggregation: str = "sequence_mean"
    length_constant: float | None = None  # None: the padded width
    kl_aggregation: str = "same"

    mask_truncated: bool = False
    entropy_quantile: float = 1.0
    off_policy_threshold: float = math.inf
    correction: str = "none"
    correction_min: float = 0.0
    correction_max: float = math.inf
    entropy_coef: float = 0.0
    entropy_aggregation: str = "same"

    # Outside the loss.
    soft_length_share: float = 0.0
    resample_rounds: int = 0


DEFAULTS = {field.name: field.default for field in fields(Settings)}

_NO_KL = {"beta": 0.0}
_TOKEN_MEAN = {"beta": 0.0, "aggregation": "token_mean"}

# The named methods, each as the settings that differ from the defaults. They never change.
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
