"""Find the known loss (a "member" of the GRPO family) that a loss equals, or the nearest."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from grpo.check.batches import LossInputs, ordinary, token
from grpo.check.curves import (
    KL_PROBES,
    POLICY_PROBES,
    Kwargs,
    Signal,
    TokenFit,
    curve_of,
    member_curve,
    policy_probes,
    tidy,
)
from grpo.check.findings import Evidence, close, compare
from grpo.check.subject import Reading, Subject
from grpo.core.arrays import Floats
from grpo.core.objective import Objective

MEANS = ("sequence_mean", "token_mean", "prompt_mean")
RARITY = {"token": 1, "sequence": 1.5, "geometric": 3}  # near misses go to the commoner level
SUMS = ("sequence_sum", "token_sum", "constant")


@dataclass(frozen=True)
class Member:
    objective: Objective
    scale: float  # 1 if minimised and -1 if maximised; any other is a fault
    group: int

    def read(self, batch: LossInputs) -> Reading:
        value, gradient = self.objective.loss_and_grad(*batch.arrays, group_size=self.group)
        return Reading(self.scale * float(value), self.scale * gradient)

    def differs(
        self, subject: Subject, batch: LossInputs, value: bool = True, gradient: bool = True
    ) -> Evidence:
        got, expected = subject.read(batch), self.read(batch)
        if not compare(got, expected, value, gradient):
            return None
        # An eps inside the KL leaves a trace even where logp equals ref_logp.
        near = replace(batch, old_logp=batch.logp, ref_logp=batch.logp + 0.1)
        kl = self.read(near.with_advantages(0))
        return compare(got, expected, value, gradient, abs(kl.value))


def match(subject: Subject, found: TokenFit, signal: Signal) -> Member | None:
    """The member that agrees with the loss in `signal` on every probe."""
    only = {"value": signal == "value", "gradient": signal == "gradient"}
    batches = probes(subject)
    for mixed in (False, True) if found.policy_matches else ():
        for member in _candidates(subject, found, signal, mixed):
            if not any(member.differs(subject, batch, **only) for batch in batches):
                return member
    return None


def nearest(subject: Subject, found: TokenFit) -> Member:
    """The member whose policy term is closest in value: by ratio level, then by aggregation."""
    batches = probes(subject)[:8]
    full = [replace(batch, mask=np.ones(batch.mask.shape)) for batch in batches]
    full = [batch.with_advantages(abs(batch.advantages)) for batch in full]

    def policy(loss: Subject | Member, batches: list[LossInputs]) -> Floats:
        return np.array([policy_term(loss, batch) for batch in batches])

    def distance(member: Member) -> tuple[float, float]:
        # With equal lengths the aggregation is only a scale, which the on-policy full[1] gives.
        got, own = policy(subject, full), policy(member, full)
        level = abs(got / (got[1] or 1) - own / own[1]).sum()
        rarity = RARITY[member.objective.level]
        level = level * rarity if found.policy_matches else rarity
        return round(level, 4), abs(policy(subject, batches) - policy(member, batches)).sum()

    return min(_candidates(subject, found, "value", mixed=False), key=distance)


def policy_term(loss: Subject | Member, batch: LossInputs) -> float:
    return loss.read(batch).value - loss.read(batch.with_advantages(0)).value


def probes(subject: Subject) -> list[LossInputs]:
    """Every input on which a loss is compared with a member, with the single tokens last."""
    tokens = [subject.shaped(token(*probe)) for probe in (*POLICY_PROBES[::-1], *KL_PROBES)]
    return [batch for batch in ordinary(subject.group) + tokens if batch.drift <= subject.max_drift]


def is_stop_gradient_form(subject: Subject, found: TokenFit, member: Member) -> bool:
    """Whether the loss is a usual stop-gradient way to get the member's gradient g.

    Those are stop_gradient(g) times logp, times logp - old_logp, or times a ratio that is 1.
    """
    value, gradient = curve_of(subject, "value"), curve_of(subject, "gradient")
    expected = member_curve(found.policy, "value")
    points = policy_probes(subject)
    drift, logp = np.transpose(points)[[1, 3]]
    got, slope, own = (
        np.array([curve.policy(*probe) for probe in points])
        for curve in (value, gradient, expected)
    )
    usual = close(got, found.scale * own, abs(got).max(), 3e-5)
    forms = [logp, drift, 1]
    if member.objective.surrogate == "reinforce":
        # Here drift is a forgotten exp(). A ratio of 1 is on-policy GRPO, unless the loss clips it.
        forms = [] if subject.clips(subject.shaped(token(1))) else [1]
    if not usual and not any(close(got, slope * form, abs(got).max()) for form in forms):
        return False
    if found.kl_matches:
        return not usual
    got, slope = (np.array([curve.at(*p) for p in KL_PROBES]) for curve in (value, gradient))
    return member.objective.kl != "k1" and close(got, slope * KL_PROBES[0][3], abs(got).max())


def _candidates(subject: Subject, found: TokenFit, signal: Signal, mixed: bool) -> Iterator[Member]:
    """The members that fit `found` on one token. If `mixed`, the KL has its own aggregation."""
    if mixed and not found.kl:
        return
    sign, size = math.copysign(1, found.scale), abs(found.scale)
    constant = round(1 / size) if close(round(1 / size), 1 / size, 1 / size) else 1 / size
    aggregations: list[tuple[Kwargs, float]] = [
        *(({"aggregation": name}, sign) for name in MEANS + SUMS),
        ({"aggregation": "constant", "length_constant": constant}, sign),
        *(({"aggregation": name}, sign * tidy(size, 1e-4 * min(1, size))) for name in MEANS),
    ]
    for policy in _levels(found.policy):
        # verl's SAPO and GMPO keep their sequence mean while the KL follows any aggregation.
        free = policy["surrogate"] == "sapo" or policy.get("level") == "geometric"
        for aggregation, scale in aggregations:
            for kl_aggregation in (MEANS + SUMS * free) if mixed else ("same",):
                settings: Kwargs = {"kl_aggregation": kl_aggregation, "beta": 0.0}
                settings |= policy | aggregation
                with contextlib.suppress(ValueError):  # this surrogate has no such level
                    member = Member(Objective(**settings), scale, subject.group)
                    yield _with_kl(subject, member, found.kl, signal) if found.kl else member


def _levels(policy: Kwargs) -> Iterator[Kwargs]:
    yield policy
    yield policy | {"level": "sequence"}
    if policy["surrogate"] == "clip" and policy.get("max_ratio") == math.inf:
        low = -math.log1p(-policy["clip_low"]) if policy["clip_low"] < 1 else math.inf
        high = math.log1p(max(policy["clip_high"], 0))
        limits = {"clip_low": tidy(low, 5e-6), "clip_high": tidy(high, 5e-6)}
        yield policy | limits | {"level": "geometric", "surrogate": "unclipped"}


def _with_kl(subject: Subject, member: Member, kl: str, signal: Signal) -> Member:
    def with_beta(beta: float) -> Member:
        return replace(member, objective=replace(member.objective, kl=kl, beta=beta))

    probe = subject.shaped(token(*KL_PROBES[0]))
    got, unit = (np.sum(getattr(s.read(probe), signal)) for s in (subject, with_beta(1)))
    beta = abs(float(got / unit))
    return with_beta(tidy(beta, 1.5e-4 * min(1, beta)))
