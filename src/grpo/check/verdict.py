"""The verdict on a correct loss: its name, and warnings of odd variants and weak numerics."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from grpo.check.batches import LossInputs, token
from grpo.check.findings import close, shown
from grpo.check.fit import POLICY_PROBES, Member
from grpo.check.subject import Raised, Reading, Subject
from grpo.core.objective import Objective

BY_SURROGATE = {"cispo": "CISPO", "sapo": "SAPO", "vespo": "VESPO", "dro": "DRO"}
BY_SURROGATE |= {"dppo_tv": "DPPO-TV", "dppo_kl": "DPPO-KL"}
BY_PRESET = {"grpo": "GRPO", "dr_grpo": "Dr. GRPO", "dapo": "DAPO", "gspo": "GSPO"}
BY_PRESET |= {"luspo": "LUSPO", "gmpo": "GMPO", "rloo": "RLOO"}
UNNAMED = {"clip": "a variant of GRPO", "unclipped": "the importance-weighted loss"}
FINITE = math.inf  # the tolerance where a cap is needed, and any cap will do


@dataclass(frozen=True)
class CheckResult:
    """The result for a correct loss. `objective` has its gradient, negated if `maximised`."""

    summary: str
    warnings: tuple[str, ...]
    objective: Objective
    maximised: bool

    def __str__(self) -> str:
        lines = [self.summary, f"Its settings: grpo.{self.objective!r}"]
        return "\n".join(lines + [f"Warning: {warning}" for warning in self.warnings])


def verdict(subject: Subject, member: Member, same_value: bool) -> CheckResult:
    """The result for a loss with `member`'s gradient, and with its value if `same_value`."""
    warnings = list(_variant_warnings(member.objective))
    if not subject.differentiable:
        if member.objective.surrogate in ("cispo", "vespo", "dppo_tv", "dppo_kl"):
            warnings.append(
                "only values were compared. This loss also needs a stop-gradient on its weight, "
                "which values cannot show."
            )
        elif subject.library != "numpy":
            warnings.append(
                "it returns a plain number, so only values were compared. That has no gradient."
            )
    if not same_value:
        warnings.append("it has this loss's gradient but another value, so logs will not compare.")
    warnings += _numerical_warnings(subject, member, same_value)
    summary = f"This is {describe_member(member)}."
    return CheckResult(summary, tuple(warnings), member.objective, maximised=member.scale < 0)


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


def _variant_warnings(o: Objective) -> Iterator[str]:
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


@dataclass(frozen=True)
class Case:
    """An extreme input, which a healthy run rarely meets."""

    label: str
    batch: LossInputs
    tolerance: float = 3e-4


def _numerical_warnings(subject: Subject, member: Member, same_value: bool) -> Iterator[str]:
    """At most one warning for each kind of input. Without `same_value`, only gradients compare."""

    def weakness(case: Case) -> str | None:
        try:
            got = subject.read(case.batch)
        except Raised as error:
            return f"with {case.label}, it raises {error}"
        if not got.finite:
            return f"with {case.label}, it gives {shown(got)}"
        expected = member.read(case.batch)
        value = expected.value if same_value else got.value
        expected = Reading(value, None if got.gradient is None else expected.gradient)
        if case.tolerance == FINITE or _agree(got, expected, case.tolerance):
            return None
        return f"with {case.label}, it gives {shown(got)} in place of {shown(expected)}"

    far = [probe for probe in POLICY_PROBES if abs(probe[1]) > subject.max_drift]
    for probe in sorted(far, key=lambda probe: abs(probe[1])):
        if evidence := member.differs(subject, subject.shaped(token(*probe)), value=same_value):
            yield (
                f"with logp - old_logp = {probe[1]} and advantage {probe[0]}, it gives "
                f"{evidence[1]} in place of {evidence[0]}. Loosen any clamp or eps on the ratio."
            )
            break
    for advice, cases in _edge_cases(subject, has_kl=member.objective.beta > 0):
        if found := next(filter(None, map(weakness, cases)), None):
            yield f"{found}. {advice}"


def _agree(got: Reading, expected: Reading, tolerance: float) -> bool:
    if got.gradient is not None and expected.gradient is not None:
        size = abs(expected.gradient).max()
        if not close(got.gradient, expected.gradient, size, max(tolerance, 0.01)):
            return False  # by more than a gradient's own rounding to bfloat16
    return abs(got.value - expected.value) <= tolerance * abs(expected.value)


def _edge_cases(subject: Subject, has_kl: bool) -> Iterator[tuple[str, list[Case]]]:
    def cast(*probe: float, dtype: str = "float32") -> LossInputs:
        return replace(subject.shaped(token(*probe)), dtype=dtype)

    one = cast(1, 0, -0.5)
    padded = one.widened()
    cases = [Case(f"{x} in the padding", padded.with_padding(x)) for x in (np.nan, -np.inf)]
    far = replace(padded, old_logp=np.where(padded.mask, padded.old_logp, -1e4))
    cases.append(Case("old_logp -1e4 in the padding", far))
    yield "Replace masked inputs by where() before any arithmetic.", cases

    cases = [
        Case(f"logp - old_logp = {drift} and advantage {a} in float32", cast(a, drift), FINITE)
        for a, drift in ((1, 100), (0, 100), (-1, 100), (-1, -100), (1, -100))
    ]
    yield "Bound the log-ratio before exp().", cases

    two = one.rows([0] * 2 * subject.group)
    first_empty = replace(two, mask=two.mask * (np.arange(len(two.mask)) > 0)[:, None])
    cases = [Case("an all-masked row", first_empty)]
    cases.append(Case("every token masked", replace(two, mask=0 * two.mask)))
    yield "If you mask truncated answers, such a row should add 0 and count in N.", cases

    if has_kl:
        cases = [Case("ref_logp - logp = 100 in float32", cast(0, 0, 100), FINITE)]
        cases.append(Case("ref_logp - logp = -100", cast(0, 0, -100)))
        yield "Cap only the gap that enters exp(), and keep its gradient.", cases
        tiny = Case("ref_logp - logp = 1.5e-5 in float32", cast(0, 0, 2.0**-16), 0.05)
        yield "Compute k3 as expm1(d) - d.", [tiny]

    if subject.library != "numpy":  # which has no bfloat16
        ratio = cast(1, 2.0**-9, 0, -0.25, dtype="bfloat16")
        kl = cast(0, 0, 2.0**-5, -1, dtype="bfloat16")
        cases = [Case("logp - old_logp = 0.00195 in bfloat16", ratio)]
        cases.append(Case("ref_logp - logp = 0.031 in bfloat16", kl, 0.01))
        yield "Upcast the log-probabilities to float32 first.", cases
