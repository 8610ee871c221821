"""Find the known loss (a "member" of the GRPO family) that a loss equals, or the nearest.

`fit_token` reads the surrogate and the KL from the loss of a single token, where the aggregation
is only a scale and the ratio's levels coincide. `match` then finds those two on whole batches.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from itertools import islice
from typing import Any, Literal

import numpy as np

from grpo.check.batches import LossInputs, ordinary, token
from grpo.check.findings import Evidence, close, compare
from grpo.check.subject import Reading, Subject
from grpo.core.arrays import Floats
from grpo.core.loss import ESTIMATORS
from grpo.core.objective import Objective

Signal = Literal["value", "gradient"]
Kwargs = dict[str, Any]  # keyword arguments for Objective

LOGP = -3.5
LOWEST, HIGHEST = -3.0, 4.5  # of logp - old_logp. A bound further out is a guard, not a setting.
# None is a round number, so that no probe lands on a clip's corner.
DRIFTS = (0.00017, 0.0013, 0.031, 0.131, 0.233, 0.317, 0.571, 1.13, 2.11, 2.93)
POLICY_PROBES = [
    (advantage, *rest)
    for advantage in (1, -1)
    for rest in (
        *((sign * drift, 0, LOGP) for drift in reversed(DRIFTS) for sign in (1, -1)),
        *((0, 0, -1), (0.131, 0.7, -2), (4.4, 0, LOGP), (0.571, 0, -0.1), (-0.571, 0, -0.6)),
    )
]
KL_PROBES = [
    (0, drift, gap, -2.5) for drift in (0, 0.571, -0.317) for gap in (1, -1, 0.3, -0.3, 2, -2)
]
MEANS = ("sequence_mean", "token_mean", "prompt_mean")
SUMS = ("sequence_sum", "token_sum", "constant")
RARITY = {"token": 1, "sequence": 1.5, "geometric": 3}  # near misses go to the commoner level


@dataclass(frozen=True)
class Member:
    """A known loss: `scale` times an objective."""

    objective: Objective
    scale: float  # 1 if minimised and -1 if maximised; any other is a fault
    group: int  # the group size, for prompt_mean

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


class Curve:
    """A loss's value or gradient on one token. `at` takes the arguments of `token`."""

    def __init__(self, read: Callable[[LossInputs], Reading], signal: Signal) -> None:
        @cache
        def at(*probe: float) -> float:
            return float(np.sum(getattr(read(token(*probe)), signal)))

        self.at = at

    def policy(self, advantage: float, drift: float, gap: float = 0, logp: float = LOGP) -> float:
        return self.at(advantage, drift, gap, logp) - self.at(0, drift, gap, logp)

    def weight(self, advantage: float, drift: float, gap: float = 0, logp: float = LOGP) -> float:
        """The policy term, as a multiple of its size where logp equals old_logp."""
        unit = self.policy(advantage, 0)
        return self.policy(advantage, drift, gap, logp) / unit if unit else math.nan


@dataclass(frozen=True)
class TokenFit:
    """The surrogate and KL that best fit a loss on one token. The loss is `scale` times them."""

    policy: Kwargs
    kl: str | None
    scale: float
    policy_matches: bool
    kl_matches: bool


def _subject_curve(subject: Subject, signal: Signal) -> Curve:
    return Curve(lambda batch: subject.read(subject.shaped(batch)), signal)


def _member_curve(settings: Kwargs, signal: Signal) -> Curve:
    return _cached_curve(Objective(**{"beta": 0.0, **settings}), signal)


@lru_cache(maxsize=256)
def _cached_curve(objective: Objective, signal: Signal) -> Curve:
    return Curve(Member(objective, scale=1, group=1).read, signal)


def _policy_probes(subject: Subject) -> list[tuple[float, ...]]:
    return [probe for probe in POLICY_PROBES if abs(probe[1]) <= subject.max_drift]


def fit_token(subject: Subject, signal: Signal) -> TokenFit:
    curve, points = _subject_curve(subject, signal), _policy_probes(subject)
    scored: list[tuple[int, Kwargs, float]] = []
    for settings in _surrogates(curve, signal, subject.max_drift):
        with contextlib.suppress(ValueError):  # what was read is no setting of this surrogate
            member = _member_curve(settings, signal)
            missed = (p for p in points if not _alike(curve.weight(*p), member.weight(*p)))
            misses = len(list(islice(missed, min((entry[0] for entry in scored), default=None))))
            scale, other = (curve.policy(sign, 0) / member.policy(sign, 0) for sign in (1, -1))
            misses += not close(other, scale, abs(scale))
            # A near miss is reported against a common surrogate, in the same form: ratio or logp.
            rare = settings["surrogate"] in ("vespo", "dppo_tv", "dppo_kl")
            same_form = _alike(curve.weight(1, 0, 0, -1), member.weight(1, 0, 0, -1))
            if misses and (rare or not same_form):
                misses += len(points)
            scored.append((misses, settings, scale))
            if not misses:
                break
    misses, policy, scale = min(scored, key=lambda entry: entry[0])

    if policy["surrogate"] == "reinforce" and scale:  # DRO adds a term that needs no advantage
        dro = _member_curve({"surrogate": "dro", "eta": 1.0}, signal)
        eta = (curve.at(0, 1, 0, LOGP) - curve.at(0, 0, 0, LOGP)) / scale / dro.at(0, 1, 0, LOGP)
        policy = policy | {"surrogate": "dro", "eta": _tidy(eta)} if eta > 1e-6 else policy
    kl, kl_matches = _fit_kl(subject, policy, scale or 1, signal)
    return TokenFit(policy, kl, scale or 1, not misses, kl_matches)


def _tidy(number: float, error: float = 2e-6) -> float:
    """The shortest decimal within `error`, which is relative above 1."""
    for digits in range(7 * math.isfinite(number)):
        if abs((short := float(f"{number:.{digits}e}")) - number) <= error * max(1, abs(number)):
            return short
    return number


def _fit_kl(
    subject: Subject, policy: Kwargs, scale: float, signal: Signal
) -> tuple[str | None, bool]:
    """The nearest estimator, if any, and whether it matches in both value and gradient."""
    signals: list[Signal] = ["value", "gradient"] if subject.differentiable else ["value"]

    def readings(curve: Curve) -> Any:
        return np.array([curve.at(*probe) for probe in KL_PROBES])

    base = {s: readings(_member_curve(policy, s)) for s in signals}
    got = {s: readings(_subject_curve(subject, s)) / scale - base[s] for s in signals}
    if all(
        close(x, 0, abs(size)) for s in signals for x, size in zip(got[s], base[s], strict=True)
    ):
        return None, True
    scored = []
    for name in ESTIMATORS:
        unit = {s: readings(_member_curve({"kl": name, "beta": 1.0}, s)) for s in signals}
        beta = got[signal][0] / unit[signal][0]
        errors = {s: abs(got[s] - abs(beta) * unit[s]) for s in signals}
        if all(close(errors[s], 0, abs(beta)) for s in signals):
            return name, True
        scored.append((float(errors[signal].sum().round(7)), name))
    return min(scored, key=lambda entry: entry[0])[1], False


def _surrogates(curve: Curve, signal: Signal, max_drift: float) -> Iterator[Kwargs]:
    """The candidate surrogates, each with the settings that would best give this curve."""
    weight, common = curve.weight, {}
    bottom, top = max(LOWEST, -max_drift), min(HIGHEST, max_drift)
    lowest = bottom

    def edge(advantage: float, end: float) -> float:
        """The drift at which the weight falls to 0."""
        if abs(weight(advantage, end)) > 1e-6:
            return math.copysign(math.inf, end)
        return _bisect(lambda drift: abs(weight(advantage, drift)) <= 1e-6, 0, end)

    def plateau(advantage: float, drift: float) -> float:
        """The bound on the ratio that acts at `drift`. Without one: inf above 1, and 0 below."""
        height = weight(advantage, drift)
        if (math.exp(drift) - height) * math.copysign(1, drift) > 1e-3 * math.exp(drift):
            return height
        return math.inf if drift > 0 else 0

    if signal == "value" and (threshold := -edge(-1, bottom)) < math.inf:
        common, lowest = {"off_policy_threshold": _tidy(threshold)}, -0.99 * threshold
    if signal == "value":  # past a clip the value is flat, and the gradient is 0
        high, low, dual = plateau(1, top), plateau(-1, lowest), plateau(-1, top)
    else:
        high, low, dual = (
            math.exp(edge(1, top)),
            math.exp(edge(-1, lowest)),
            math.exp(edge(-1, top)),
        )
    clip = {"clip_low": _tidy(1 - low), "clip_high": _tidy(high - 1), "max_ratio": _tidy(dual)}
    if common and not low:  # the threshold hides the lower clip
        clip["clip_low"] = min(clip["clip_high"], 0.2)
    if (high, low, dual) == (math.inf, 0, math.inf):
        yield common | {"surrogate": "unclipped"}
    elif low or dual > high * 1.001:  # else one ceiling serves both signs: the wrong side for A < 0
        yield common | {"surrogate": "clip"} | clip
    yield common | {"surrogate": "reinforce"}

    bounds = {"min_ratio": _tidy(plateau(1, bottom)), "max_ratio": _tidy(plateau(1, top))}
    yield common | {"surrogate": "cispo"} | bounds

    def tau(advantage: float) -> float:
        def too_high(tau: float) -> bool:
            member = _member_curve({"surrogate": "sapo", "tau_pos": tau, "tau_neg": tau}, signal)
            return member.weight(advantage, -0.125) < weight(advantage, -0.125)

        return _tidy(_bisect(too_high, 0.01, 50), 2e-5)

    if signal == "value":  # SAPO has no form with a stop-gradient
        yield common | {"surrogate": "sapo", "tau_pos": tau(1), "tau_neg": tau(-1)}

    vespo: Kwargs = {"surrogate": "vespo"}
    drifts = np.array([-0.25, 0.5])
    with contextlib.suppress(ValueError):  # a weight of 0 has no logarithm
        for advantage, side in ((1, "pos"), (-1, "neg")):  # which is linear in the two settings
            logs = [math.log(weight(advantage, drift)) for drift in drifts]
            pair = np.linalg.solve(np.stack([drifts, -np.expm1(drifts)], axis=1), logs)
            vespo |= {f"kappa_{side}": _tidy(pair[0], 2e-5), f"lambda_{side}": _tidy(pair[1], 2e-5)}
        yield common | vespo

    # Either divergence fits one edge. The right one gives the same limit from another old_logp.
    tv_fits = _alike(_dppo_limit(curve, "dppo_tv", 1, -3), _dppo_limit(curve, "dppo_tv", 1, -5))
    for name in ("dppo_tv", "dppo_kl")[:: 1 if tv_fits else -1]:
        limits = {
            "clip_high": _dppo_limit(curve, name, 1, -3),
            "clip_low": _dppo_limit(curve, name, -1, -0.05),
        }
        yield {"surrogate": name, "max_ratio": _tidy(plateau(-1, top))} | limits
    yield {"surrogate": "clip"}  # the usual intent, for a curve that gave no usable settings


def _dppo_limit(curve: Curve, surrogate: str, advantage: float, old_logp: float) -> float:
    """The DPPO limit that drops a token just where `curve` does."""
    far = -1e-3 if advantage > 0 else -6.0

    def drops(curve: Curve, logp: float) -> bool:
        return abs(curve.weight(advantage, logp - old_logp, 0, logp)) <= 1e-6

    def keeps_at_edge(limit: float) -> bool:
        settings = {"surrogate": surrogate, "clip_low": limit, "clip_high": limit}
        return not drops(_member_curve(settings, "gradient"), edge)

    if not drops(curve, far):
        return math.inf
    edge = _bisect(partial(drops, curve), old_logp, far)
    return _tidy(_bisect(keeps_at_edge, 0, 8))


def _bisect(holds: Callable[[float], bool], false_end: float, true_end: float) -> float:
    for _ in range(25):
        middle = (false_end + true_end) / 2
        false_end, true_end = (false_end, middle) if holds(middle) else (middle, true_end)
    return true_end


def _alike(got: float, expected: float) -> bool:
    return close(got, expected, max(1, abs(expected)))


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
    """The loss, minus the loss at advantage 0."""
    return loss.read(batch).value - loss.read(batch.with_advantages(0)).value


def probes(subject: Subject) -> list[LossInputs]:
    """Every input on which a loss is compared with a member, with the single tokens last."""
    tokens = [subject.shaped(token(*probe)) for probe in (*POLICY_PROBES[::-1], *KL_PROBES)]
    return [batch for batch in ordinary(subject.group) + tokens if batch.drift <= subject.max_drift]


def is_stop_gradient_form(subject: Subject, found: TokenFit, member: Member) -> bool:
    """Whether the loss is a usual stop-gradient way to get the member's gradient g.

    Those are stop_gradient(g) times logp, times logp - old_logp, or times a ratio that is 1.
    """
    value, gradient = _subject_curve(subject, "value"), _subject_curve(subject, "gradient")
    expected = _member_curve(found.policy, "value")
    points = _policy_probes(subject)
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
        *(({"aggregation": name}, sign * _tidy(size, 1e-4 * min(1, size))) for name in MEANS),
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
        limits = {"clip_low": _tidy(low, 5e-6), "clip_high": _tidy(high, 5e-6)}
        yield policy | limits | {"level": "geometric", "surrogate": "unclipped"}


def _with_kl(subject: Subject, member: Member, kl: str, signal: Signal) -> Member:
    def with_beta(beta: float) -> Member:
        return replace(member, objective=replace(member.objective, kl=kl, beta=beta))

    probe = subject.shaped(token(*KL_PROBES[0]))
    got, unit = (np.sum(getattr(s.read(probe), signal)) for s in (subject, with_beta(1)))
    beta = abs(float(got / unit))
    return with_beta(_tidy(beta, 1.5e-4 * min(1, beta)))
