"""Extreme inputs, which a healthy run rarely meets. Failing on them is only a warning."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from grpo.check.batches import LossInputs, token
from grpo.check.curves import POLICY_PROBES
from grpo.check.findings import close, shown
from grpo.check.members import Member
from grpo.check.subject import Raised, Reading, Subject

FINITE = math.inf  # the tolerance where a cap is needed, and any cap will do


@dataclass(frozen=True)
class Case:
    label: str
    batch: LossInputs
    tolerance: float = 3e-4


def weaknesses(subject: Subject, member: Member, same_value: bool) -> Iterator[str]:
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
    def narrow(*probe: float, dtype: str = "float32") -> LossInputs:
        return replace(subject.shaped(token(*probe)), dtype=dtype)

    one = narrow(1, 0, -0.5)
    padded = one.widened()
    cases = [Case(f"{x} in the padding", padded.with_padding(x)) for x in (np.nan, -np.inf)]
    far = replace(padded, old_logp=np.where(padded.mask, padded.old_logp, -1e4))
    cases.append(Case("old_logp -1e4 in the padding", far))
    yield "Replace masked inputs by where() before any arithmetic.", cases

    cases = [
        Case(f"logp - old_logp = {drift} and advantage {a} in float32", narrow(a, drift), FINITE)
        for a, drift in ((1, 100), (0, 100), (-1, 100), (-1, -100), (1, -100))
    ]
    yield "Bound the log-ratio before exp().", cases

    two = one.rows([0] * 2 * subject.group)
    first_empty = replace(two, mask=two.mask * (np.arange(len(two.mask)) > 0)[:, None])
    cases = [Case("an all-masked row", first_empty)]
    cases.append(Case("every token masked", replace(two, mask=0 * two.mask)))
    yield "If you mask truncated answers, such a row should add 0 and count in N.", cases

    if has_kl:
        cases = [Case("ref_logp - logp = 100 in float32", narrow(0, 0, 100), FINITE)]
        cases.append(Case("ref_logp - logp = -100", narrow(0, 0, -100)))
        yield "Cap only the gap that enters exp(), and keep its gradient.", cases
        tiny = Case("ref_logp - logp = 1.5e-5 in float32", narrow(0, 0, 2.0**-16), 0.05)
        yield "Compute k3 as expm1(d) - d.", [tiny]

    if subject.library != "numpy":  # which has no bfloat16
        ratio = narrow(1, 2.0**-9, 0, -0.25, dtype="bfloat16")
        kl = narrow(0, 0, 2.0**-5, -1, dtype="bfloat16")
        cases = [Case("logp - old_logp = 0.00195 in bfloat16", ratio)]
        cases.append(Case("ref_logp - logp = 0.031 in bfloat16", kl, 0.01))
        yield "Widen the log-probabilities to float32 first.", cases
