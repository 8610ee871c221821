"""Translate the options of TRL 1.20 and verl 0.9 (the "peers") into `Objective`'s settings.

An option that the peer ignores in some combination is ignored here too, so that the results match.
"""

import math
from collections.abc import Mapping
from typing import Any, TypeVar

from grpo.core.rules import is_number, validated

T = TypeVar("T")

TRL_DEFAULTS: dict[str, Any] = {
    "loss_type": "dapo",
    "epsilon": 0.2,
    "epsilon_high": None,
    "delta": None,
    "importance_sampling_level": "token",
    "max_completion_length": 512,
    "sapo_temperature_pos": 1.0,
    "sapo_temperature_neg": 1.05,
    "vespo_k_pos": 2.0,
    "vespo_lambda_pos": 3.0,
    "vespo_k_neg": 3.0,
    "vespo_lambda_neg": 2.0,
    "beta": 0.0,
    "use_bias_correction_kl": True,
    "scale_rewards": "group",
    "multi_objective_aggregation": "sum_then_normalize",
    "reward_weights": None,
    "mask_truncated_completions": False,
    "top_entropy_quantile": 1.0,
    "off_policy_mask_threshold": None,
    "entropy_coef": 0.0,
    "use_vllm": False,
    "vllm_importance_sampling_correction": True,
    "vllm_importance_sampling_mode": "sequence_mask",
    "vllm_importance_sampling_clip_min": None,
    "vllm_importance_sampling_clip_max": 3.0,
}
_TRL_LOSSES = {  # (surrogate, aggregation)
    "grpo": ("clip", "sequence_mean"),
    "dapo": ("clip", "token_mean"),
    "bnpo": ("clip", "token_mean"),
    "dr_grpo": ("clip", "constant"),
    "luspo": ("clip", "sequence_sum"),
    "sapo": ("sapo", "sequence_mean"),
    "cispo": ("cispo", "token_mean"),
    "vespo": ("vespo", "token_mean"),
}
_TRL_SCALES: dict[str | bool, str] = {
    "group": "group_std",
    "batch": "batch_std",
    "none": "unscaled",
    True: "group_std",
    False: "unscaled",
}
_TRL_CORRECTIONS = ("token_truncate", "token_mask", "sequence_truncate", "sequence_mask")

VERL_DEFAULTS: dict[str, Any] = {
    "loss_mode": "vanilla",
    "clip_ratio": 0.2,
    "clip_ratio_low": 0.2,
    "clip_ratio_high": 0.2,
    "clip_ratio_c": 3.0,
    "tau_pos": 1.0,
    "tau_neg": 1.05,
    "dro_beta": None,
    "loss_agg_mode": "token-mean",
    "loss_scale_factor": None,
    "use_kl_loss": False,
    "kl_loss_coef": 0.001,
    "kl_loss_type": "low_var_kl",
    "adv_estimator": None,  # verl's own is gae, which needs a critic
    "norm_adv_by_std_in_grpo": True,
    "gdpo_reward_weights": None,
    "rollout_is": None,
    "rollout_is_threshold": 2.0,
    "entropy_coeff": 0.0,
}
# These leave the loss as it is at this value, and are refused at any other.
_VERL_OFF: dict[str, Any] = {
    **dict.fromkeys(("gamma", "lam", "ppo_epochs"), 1),
    **dict.fromkeys(("use_kl_in_reward", "use_pf_ppo", "bypass_mode"), False),
    **dict.fromkeys(("rollout_is_batch_normalize", "enable", "freeze_vision_tower"), False),
    "rollout_rs": None,
}
# These never reach it: they set sizes and kernels, or tune something that is off or refused.
_VERL_IDLE = {
    *("clip_cov_ratio", "clip_cov_lb", "clip_cov_ub", "kl_cov_ratio", "ppo_kl_coef"),
    *("kl_penalty", "kl_ctrl", "kl_coef", "type", "horizon", "target_kl"),
    *("pf_ppo", "reweight_method", "weight_pow", "rollout_rs_threshold", "loss_type"),
    *("metric", "max_num_gen_batches", "max_inflight_gen_batches", "_target_", "strategy"),
    *("ppo_mini_batch_size", "ppo_micro_batch_size", "ppo_micro_batch_size_per_gpu", "rollout_n"),
    *("use_dynamic_bsz", "ppo_max_token_len_per_gpu", "shuffle", "data_loader_seed"),
    *("calculate_entropy", "calculate_sum_pi_squared", "entropy_checkpointing", "pad_to_length"),
    *("entropy_from_logits_with_chunking", "entropy_from_logits_chunk_size", "use_remove_padding"),
    *("use_prefix_grouper", "use_torch_compile", "use_fused_kernels"),
    "ulysses_sequence_parallel_size",
}
_VERL_LOSSES = {  # (surrogate, level)
    "vanilla": ("clip", "token"),
    "gspo": ("clip", "sequence_token"),
    "geo_mean": ("unclipped", "geometric"),
    "gpg": ("reinforce", "token"),
    **{name: (name, "token") for name in ("sapo", "cispo", "dppo_tv", "dppo_kl", "dro")},
}
_VERL_AGGREGATIONS = {
    "token-mean": "token_mean",
    "token-sum": "token_sum",
    "seq-mean-token-mean": "sequence_mean",
    "seq-mean-token-sum": "sequence_sum",
    "seq-mean-token-sum-norm": "constant",
}
_VERL_KL = {
    **dict.fromkeys(("kl", "k1"), "k1"),
    **dict.fromkeys(("kl+", "k1+"), "k1+"),
    "abs": "abs",
    "abs+": "abs+",
    **dict.fromkeys(("mse", "k2", "mse+", "k2+"), "k2"),
    **dict.fromkeys(("low_var_kl", "k3"), "k3"),
    **dict.fromkeys(("low_var_kl+", "k3+"), "k3+"),
}
# (with norm_adv_by_std_in_grpo, without)
_VERL_ADVANTAGES: dict[str | None, tuple[str, str | None]] = {
    None: ("external", "external"),
    **dict.fromkeys(("grpo", "grpo_vectorized"), ("group_std", "unscaled")),
    "grpo_passk": ("pass_at_k", "pass_at_k_unscaled"),
    **dict.fromkeys(("rloo", "rloo_vectorized"), ("leave_one_out", "leave_one_out")),
    "gpg": ("gpg", "gpg"),
    "opo": ("length_baseline", "length_baseline"),
    "reinforce_plus_plus_baseline": ("token_whitened", "token_whitened"),
    "gdpo": ("gdpo_token_whitened", None),
}


def trl_settings(options: Mapping[str, Any]) -> dict[str, Any]:
    o = _Options("TRL", TRL_DEFAULTS, options)
    surrogate, aggregation = o.choose("loss_type", _TRL_LOSSES)
    level = o.choose("importance_sampling_level", _same("token", "sequence"))
    advantage = o.choose(
        "multi_objective_aggregation",
        {
            "sum_then_normalize": o.choose("scale_rewards", _TRL_SCALES),
            "normalize_then_sum": "gdpo",
        },
    )
    correction = o.choose("vllm_importance_sampling_mode", _same(*_TRL_CORRECTIONS))
    corrects = o.flag("use_vllm") & o.flag("vllm_importance_sampling_correction")
    clip_low = o.read("epsilon", "clip_low")
    clip_high = o.read("epsilon_high", "clip_high", otherwise=clip_low)
    max_ratio = o.read("delta", "max_ratio", otherwise=math.inf)
    if surrogate == "cispo":  # there, epsilon_high is the bound itself
        max_ratio = o.read("epsilon_high", "max_ratio", otherwise=5.0)
    elif max_ratio <= 1:
        raise ValueError(f"delta is {max_ratio}; it must be above 1")
    elif max_ratio < 1 + clip_high:
        clip_high, max_ratio = max_ratio - 1, 1 + clip_high
    return {
        "advantage": advantage,
        "std_ddof": 1,
        "std_eps": 1e-4,
        "reward_weights": o.read("reward_weights", "reward_weights", otherwise=()),
        "level": "token" if surrogate == "vespo" else level,
        "surrogate": surrogate,
        "clip_low": clip_low,
        "clip_high": clip_high,
        "max_ratio": max_ratio,
        "tau_pos": o.read("sapo_temperature_pos", "tau_pos"),
        "tau_neg": o.read("sapo_temperature_neg", "tau_neg"),
        "kappa_pos": o.read("vespo_k_pos", "kappa_pos"),
        "lambda_pos": o.read("vespo_lambda_pos", "lambda_pos"),
        "kappa_neg": o.read("vespo_k_neg", "kappa_neg"),
        "lambda_neg": o.read("vespo_lambda_neg", "lambda_neg"),
        "kl": "k3_weighted" if o.flag("use_bias_correction_kl") else "k3",
        "beta": o.read("beta", "beta"),
        "aggregation": aggregation,
        "length_constant": o.read("max_completion_length", "length_constant"),
        "mask_truncated": o.flag("mask_truncated_completions"),
        "entropy_quantile": o.read("top_entropy_quantile", "entropy_quantile"),
        "off_policy_threshold": o.read(
            "off_policy_mask_threshold", "off_policy_threshold", otherwise=math.inf
        ),
        "correction": correction if corrects else "none",
        "correction_min": o.read("vllm_importance_sampling_clip_min", "correction_min", 0.0),
        "correction_max": o.read("vllm_importance_sampling_clip_max", "correction_max", math.inf),
        "entropy_coef": (entropy_coef := o.read("entropy_coef", "entropy_coef")),
        "entropy_aggregation": "kept_token_mean" if entropy_coef else "same",
    }


def verl_settings(options: Mapping[str, Any]) -> dict[str, Any]:
    for name, off in _VERL_OFF.items():
        if options.get(name, off) != off:
            raise ValueError(f"{name} is {options[name]!r}, which is not supported. Use {off!r}")
    others = _VERL_IDLE | _VERL_OFF.keys()
    o = _Options("verl", VERL_DEFAULTS, {k: v for k, v in options.items() if k not in others})
    surrogate, level = o.choose("loss_mode", _VERL_LOSSES)
    aggregation = o.choose("loss_agg_mode", _VERL_AGGREGATIONS)
    # These two always take the sequence mean, and leave loss_agg_mode to the other terms.
    own_mean = o.values["loss_mode"] in ("sapo", "geo_mean") and aggregation != "sequence_mean"
    advantage = o.choose("adv_estimator", _VERL_ADVANTAGES)[not o.flag("norm_adv_by_std_in_grpo")]
    if advantage is None:
        raise ValueError("norm_adv_by_std_in_grpo=False is not supported with adv_estimator gdpo")
    clip = o.read("clip_ratio", "clip_low")
    clip_low = o.read("clip_ratio_low", "clip_low", otherwise=clip)
    clip_high = o.read("clip_ratio_high", "clip_high", otherwise=clip)
    max_ratio = math.inf if level == "sequence_token" else o.read("clip_ratio_c", "max_ratio")
    if surrogate == "clip" and max_ratio <= 1:
        raise ValueError(f"clip_ratio_c is {max_ratio}; it must be above 1")
    weights = o.read("gdpo_reward_weights", "reward_weights", otherwise=())
    beta = o.read("kl_loss_coef", "beta")
    by_token = "geometric_truncate" if level == "geometric" else "token_truncate"
    corrections = {None: "none", "token": by_token, "sequence": "sequence_truncate"}
    return {
        "advantage": advantage,
        "std_ddof": 1,
        "std_eps": 1e-6,
        "reward_weights": weights if advantage == "gdpo_token_whitened" else (),
        "level": level,
        "surrogate": surrogate,
        "clip_low": clip_low,
        "clip_high": clip_high,
        "min_ratio": max(1 - clip_low, 0.0),
        "max_ratio": 1 + clip_high if surrogate == "cispo" else max_ratio,
        "tau_pos": o.read("tau_pos", "tau_pos"),
        "tau_neg": o.read("tau_neg", "tau_neg"),
        "eta": o.read("dro_beta", "eta", otherwise=None if surrogate == "dro" else 0.0),
        "kl": o.choose("kl_loss_type", _VERL_KL),
        "beta": beta if o.flag("use_kl_loss") else 0.0,
        "aggregation": "sequence_mean" if own_mean else aggregation,
        "kl_aggregation": aggregation if own_mean else "same",
        "entropy_aggregation": aggregation if own_mean else "same",
        "length_constant": o.read("loss_scale_factor", "length_constant"),
        "correction": o.choose("rollout_is", corrections),
        "correction_max": o.read("rollout_is_threshold", "correction_max"),
        "entropy_coef": o.read("entropy_coeff", "entropy_coef"),
    }


class _Options:
    """Reads a peer's options. Errors name the option as the peer does."""

    def __init__(self, peer: str, defaults: Mapping[str, Any], given: Mapping[str, Any]) -> None:
        if unknown := [name for name in given if name not in defaults]:
            raise ValueError(
                f"{', '.join(unknown)}: not a supported option of {peer}'s objective. "
                f"The supported ones are: {', '.join(defaults)}"
            )
        self.values = {**defaults, **given}

    def choose(self, option: str, table: Mapping[Any, T]) -> T:
        value = self.values[option]
        if is_number(value) or not any(value == key for key in table):
            choices = ", ".join(repr(key) for key in table)
            raise ValueError(f"{option} is {value!r}, which is not supported. Use one of {choices}")
        return table[value]

    def flag(self, option: str) -> bool:
        return self.choose(option, {True: True, False: False})

    def read(self, option: str, setting: str, otherwise: Any = None) -> Any:
        """The option's value, or `otherwise` if it is None, validated as our `setting`."""
        value = self.values[option]
        try:
            return validated(setting, otherwise if value is None else value)
        except ValueError as error:
            raise ValueError(str(error).replace(setting, option, 1)) from None


def _same(*names: str) -> dict[str, str]:
    return {name: name for name in names}
