"""Validation of the settings, one by one and in combination."""

import math
from collections.abc import Callable, Iterable
from numbers import Integral, Real
from typing import Any

from grpo.core.advantages import ADVANTAGES, STANDARDISED
from grpo.core.loss import CORRECTIONS, ESTIMATORS, LEVELS, SURROGATES
from grpo.core.settings import DEFAULTS, Settings

AGGREGATIONS = (
    *("sequence_mean", "token_mean", "constant"),
    *("sequence_sum", "token_sum", "prompt_mean"),
)
MAX_RESAMPLE_ROUNDS = 1000

CHOICES: dict[str, Iterable[str]] = {
    "advantage": (*ADVANTAGES, "external"),
    "level": LEVELS,
    "surrogate": SURROGATES,
    "kl": (*ESTIMATORS, "reward"),
    "aggregation": AGGREGATIONS,
    "kl_aggregation": ("same", *AGGREGATIONS),
    "entropy_aggregation": ("same", *AGGREGATIONS, "kept_token_mean"),
    "correction": CORRECTIONS,
}

Range = tuple[str, Callable[[float], bool]]
_AT_LEAST_0: Range = "a finite number, 0 or more", lambda x: 0 <= x < math.inf
_ABOVE_0: Range = "a finite number above 0", lambda x: 0 < x < math.inf
_BOUND: Range = "a number above 0, or inf", lambda x: x > 0
_SHARE: Range = "from 0 to 1", lambda x: 0 <= x <= 1
_RANGES: dict[str, Range] = {  # any other number is _AT_LEAST_0
    "std_ddof": ("0 or 1", lambda x: x in (0, 1)),
    "clip_low": ("a number, 0 or more", lambda x: x >= 0),
    "clip_high": ("a number, 0 or more", lambda x: x >= 0),
    "max_ratio": _BOUND,
    "tau_pos": _ABOVE_0,
    "tau_neg": _ABOVE_0,
    "length_constant": _ABOVE_0,
    "entropy_quantile": _SHARE,
    "off_policy_threshold": ("a number, 0 or more, or inf", lambda x: x >= 0),
    "correction_max": _BOUND,
    "entropy_coef": ("a finite number", math.isfinite),
    "soft_length_share": _SHARE,
    "resample_rounds": (
        f"a whole number from 0 to {MAX_RESAMPLE_ROUNDS}",
        lambda x: isinstance(x, Integral) and 0 <= x <= MAX_RESAMPLE_ROUNDS,
    ),
}


def validated(name: str, value: Any) -> Any:
    """`value` as a plain Python type. Raises ValueError if the setting `name` cannot take it."""
    if name not in DEFAULTS:
        raise ValueError(f"{name} is no setting. Use: {', '.join(DEFAULTS)}")
    if name in CHOICES:
        if isinstance(value, str) and value in CHOICES[name]:
            return value
        expected = f"one of {', '.join(CHOICES[name])}"
    elif name == "reward_weights":
        values = value.tolist() if hasattr(value, "tolist") else value
        if isinstance(values, list | tuple) and all(
            is_number(v) and abs(v) < math.inf for v in values
        ):
            return tuple(map(float, values))
        expected = "a list of finite numbers"
    elif isinstance(DEFAULTS[name], bool):
        if isinstance(value, bool):
            return value
        expected = "True or False"
    elif value is None and DEFAULTS[name] is None:
        return None
    else:
        expected, allows = _RANGES.get(name, _AT_LEAST_0)
        if is_number(value) and allows(value):
            return int(value) if isinstance(DEFAULTS[name], int) else float(value)
    raise ValueError(f"{name} is {value!r}; it must be {expected}")


def is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def unused_settings(s: Settings) -> dict[str, str]:
    """The settings that would have no effect, each with the reason."""
    reads = SURROGATES[s.surrogate].reads
    reads += ("clip_low", "clip_high") if s.level == "geometric" else ()
    of_surrogates = {name for entry in SURROGATES.values() for name in entry.reads}
    reasons = dict.fromkeys(of_surrogates - set(reads), f"surrogate is {s.surrogate!r}")
    if s.advantage not in STANDARDISED:
        reasons["std_ddof"] = reasons["std_eps"] = f"advantage is {s.advantage!r}"
    if s.advantage == "external":
        reasons["reward_weights"] = reasons["soft_length_share"] = "advantage is 'external'"
    kl_aggregation = "same" if s.kl == "reward" else s.kl_aggregation
    if "constant" not in (s.aggregation, kl_aggregation, s.entropy_aggregation):
        reasons["length_constant"] = f"aggregation is {s.aggregation!r}"
    if s.correction == "none":
        reasons["correction_min"] = reasons["correction_max"] = "correction is 'none'"
    if s.kl == "reward":
        reasons["kl_aggregation"] = "kl is 'reward'"
    return reasons


def require_consistent(s: Settings) -> None:
    """Raise ValueError if settings that are each valid do not work together."""
    levels = SURROGATES[s.surrogate].levels
    if s.level not in levels:
        fitting = [name for name, entry in SURROGATES.items() if s.level in entry.levels]
        raise ValueError(
            f"surrogate {s.surrogate!r} has no meaning at level {s.level!r}. "
            f"Use level {' or '.join(levels)}, or surrogate {' or '.join(fitting)}",
        )
    reasons = unused_settings(s)
    for name, default in DEFAULTS.items():
        if name in reasons and getattr(s, name) != default:
            raise ValueError(f"{name} has no effect, since {reasons[name]}. Leave it out")
    if s.surrogate == "clip" and s.max_ratio <= 1:
        raise ValueError(f"max_ratio is {s.max_ratio}; a dual clip must be above 1")
    for low, high in (("min_ratio", "max_ratio"), ("correction_min", "correction_max")):
        if getattr(s, low) > getattr(s, high):
            raise ValueError(f"{low} is above {high}. Swap them")
    if s.advantage == "external" and s.kl == "reward":
        raise ValueError("kl 'reward' needs an advantage other than 'external'")
    if s.kl == "reward" and s.beta > 0 and s.advantage.startswith("gdpo"):
        raise ValueError(
            f"kl 'reward' has no meaning with advantage {s.advantage!r}, which would standardise "
            "beta away. Use a kl in the loss, such as 'k3'"
        )
