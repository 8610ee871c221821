"""Describe a known loss in words, and warn of variants that are often unintended."""

import math
from collections.abc import Iterator

from grpo.check.members import Member
from grpo.core.objective import Objective

BY_SURROGATE = {"cispo": "CISPO", "sapo": "SAPO", "vespo": "VESPO", "dro": "DRO"}
BY_SURROGATE |= {"dppo_tv": "DPPO-TV", "dppo_kl": "DPPO-KL"}
BY_PRESET = {"grpo": "GRPO", "dr_grpo": "Dr. GRPO", "dapo": "DAPO", "gspo": "GSPO"}
BY_PRESET |= {"luspo": "LUSPO", "gmpo": "GMPO", "rloo": "RLOO"}
UNNAMED = {"clip": "a variant of GRPO", "unclipped": "the importance-weighted loss"}


def describe_member(member: Member) -> str:
    """As in: DAPO's loss with clip 0.2/0.28, minimised (token mean, no KL)."""
    o = member.objective
    axes = [] if o.level == "token" else [f"{o.level}-level ratio"]
    axes.append(_aggregation(o, o.aggregation))
    if o.beta:
        estimator = "ratio-weighted k3" if o.kl == "k3_weighted" else o.kl.removesuffix("+")
        estimator = f"straight-through {estimator}" if o.kl.endswith("+") else estimator
        axes.append(f"{estimator} KL with beta {o.beta:g}")
    else:
        axes.append("no KL")
    settings = " and ".join(_settings(o))
    sense = "minimised" if member.scale > 0 else "maximised"
    return f"{_name(o)}{settings and ' with '}{settings}, {sense} ({', '.join(axes)})"


def cautions(o: Objective) -> Iterator[str]:
    """Warnings for valid variants that are also easy to write by accident."""
    if o.aggregation == "constant" and o.length_constant is None:
        yield (
            "it divides by the padded width, so padding is counted. That is Dr. GRPO only if "
            "every batch is padded to one width. Otherwise divide by a constant, or by counts "
            "from mask."
        )
    if o.surrogate == "unclipped" and o.level != "geometric":
        yield "no clip acts, so nothing bounds an off-policy update."
    elif o.surrogate == "clip" and (o.clip_low >= 1 or o.clip_high == math.inf):
        side = "negative" if o.clip_low >= 1 else "positive"
        yield f"no clip acts where the advantage is {side}."
    if o.surrogate == "reinforce":
        yield "old_logp has no effect, so it is right only for the first update on a batch."
    if o.beta and o.kl == "k1":
        yield "k1's gradient is a constant, so as a loss it does not pull towards the reference."
    if o.beta and o.kl_aggregation != "same":
        yield (
            f"the KL takes the {_aggregation(o, o.kl_aggregation)} and the policy term does not, "
            "so their balance changes with the answers' lengths."
        )


def _name(o: Objective) -> str:
    def axes(o: Objective) -> tuple[str, ...]:
        return o.surrogate, o.level, o.aggregation

    named = (name for key, name in BY_PRESET.items() if axes(Objective.preset(key)) == axes(o))
    name = BY_SURROGATE.get(o.surrogate) or next(named, None)
    if name and (name != "DAPO" or o.clip_high > o.clip_low):
        return f"{name}'s loss"
    return UNNAMED.get(o.surrogate, "the REINFORCE loss")


def _settings(o: Objective) -> Iterator[str]:
    def pair(first: float, second: float) -> str:
        return f"{first:g}" if first == second else f"{first:g}/{second:g}"

    if o.level == "geometric":
        yield f"clip {pair(o.clip_low, o.clip_high)} in log space"
    elif o.surrogate in ("clip", "dppo_tv", "dppo_kl"):
        yield f"{'clip' if o.surrogate == 'clip' else 'limits'} {pair(o.clip_low, o.clip_high)}"
    elif o.surrogate == "unclipped":
        yield "no clip"
    elif o.surrogate == "sapo":
        yield f"tau {pair(o.tau_pos, o.tau_neg)}"
    elif o.surrogate == "vespo":
        yield f"kappa {pair(o.kappa_pos, o.kappa_neg)}, lambda {pair(o.lambda_pos, o.lambda_neg)}"
    elif o.surrogate == "dro":
        yield f"eta {o.eta:g}"
    if o.min_ratio:
        yield f"a ratio of at least {o.min_ratio:g}"
    if o.max_ratio < math.inf:
        yield f"{'dual clip' if o.surrogate == 'clip' else 'a ratio of at most'} {o.max_ratio:g}"
    if o.off_policy_threshold < math.inf:
        yield f"an off-policy sequence mask at {o.off_policy_threshold:g}"


def _aggregation(o: Objective, name: str) -> str:
    if name != "constant":
        return name.replace("_", " ")
    return "sequence sum over " + (f"{o.length_constant:g}" if o.length_constant else "the width")
