"""Read a loss's surrogate and KL, with their settings, from its response to a single token.

On one token the aggregation is only a scale, and the ratio's levels coincide.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from itertools import islice
from typing import Any, Literal

import numpy as np

from grpo.check.batches import LossInputs, token
from grpo.check.findings import close
from grpo.check.subject import Reading, Subject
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


@dataclass(frozen=True)
class Curve:
    """A loss's value or gradient on one token, given the arguments of `token`."""

    at: Callable[..., float]

    @classmethod
    def of(cls, read: Callable[[LossInputs], Reading], signal: Signal) -> "Curve":
        @cache
        def at(*probe: float) -> float:
            return float(np.sum(getattr(read(token(*probe)), signal)))

        return cls(at)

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


def _reference(objective: Objective, batch: LossInputs) -> Reading:
    value, gradient = objective.loss_and_grad(*batch.arrays)
    return Reading(float(value), gradient)


def curve_of(subject: Subject, signal: Signal) -> Curve:
    return Curve.of(lambda batch: subject.read(subject.shaped(batch)), signal)


def member_curve(settings: Kwargs, signal: Signal) -> Curve:
    return _member_curve(Objective(**{"beta": 0.0, **settings}), signal)


@lru_cache(maxsize=256)
def _member_curve(objective: Objective, signal: Signal) -> Curve:
    return Curve.of(partial(_reference, objective), signal)


def policy_probes(subject: Subject) -> list[tuple[float, ...]]:
    return [probe for probe in POLICY_PROBES if abs(probe[1]) <= subject.max_drift]


def fit_token(subject: Subject, signal: Signal) -> TokenFit:
    curve, points = curve_of(subject, signal), policy_probes(subject)
    scored: list[tuple[int, Kwargs, float]] = []
    for settings in _surrogates(curve, signal, subject.max_drift):
        with contextlib.suppress(ValueError):  # what was read is no setting of this surrogate
            member = member_curve(settings, signal)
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
        dro = member_curve({"surrogate": "dro", "eta": 1.0}, signal)
        eta = (curve.at(0, 1, 0, LOGP) - curve.at(0, 0, 0, LOGP)) / scale / dro.at(0, 1, 0, LOGP)
        policy = policy | {"surrogate": "dro", "eta": tidy(eta)} if eta > 1e-6 else policy
    kl, kl_matches = _fit_kl(subject, policy, scale or 1, signal)
    return TokenFit(policy, kl, scale or 1, not misses, kl_matches)


def tidy(number: float, error: float = 2e-6) -> float:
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

    base = {s: readings(member_curve(policy, s)) for s in signals}
    got = {s: readings(curve_of(subject, s)) / scale - base[s] for s in signals}
    if all(
        close(x, 0, abs(size)) for s in signals for x, size in zip(got[s], base[s], strict=True)
    ):
        return None, True
    scored = []
    for name in ESTIMATORS:
        unit = {s: readings(member_curve({"kl": name, "beta": 1.0}, s)) for s in signals}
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

    def plateau(advantage: float, drift: float, otherwise: float) -> float:
        height = weight(advantage, drift)
        bounded = (math.exp(drift) - height) * math.copysign(1, drift) > 1e-3 * math.exp(drift)
        return height if bounded else otherwise

    if signal == "value" and (threshold := -edge(-1, bottom)) < math.inf:
        common, lowest = {"off_policy_threshold": tidy(threshold)}, -0.99 * threshold
    ends = ((1, top, math.inf), (-1, lowest, 0), (-1, top, math.inf))
    high, low, dual = (
        plateau(*end) if signal == "value" else math.exp(edge(*end[:2])) for end in ends
    )
    clip = {"clip_low": tidy(1 - low), "clip_high": tidy(high - 1), "max_ratio": tidy(dual)}
    if common and not low:  # the threshold hides the lower clip
        clip["clip_low"] = min(clip["clip_high"], 0.2)
    if (high, low, dual) == (math.inf, 0, math.inf):
        yield common | {"surrogate": "unclipped"}
    elif low or dual > high * 1.001:  # else one ceiling serves both signs: the wrong side for A < 0
        yield common | {"surrogate": "clip"} | clip
    yield common | {"surrogate": "reinforce"}

    bounds = {"min_ratio": tidy(plateau(1, bottom, 0)), "max_ratio": tidy(plateau(*ends[0]))}
    yield common | {"surrogate": "cispo"} | bounds

    def tau(advantage: float) -> float:
        def too_high(tau: float) -> bool:
            member = member_curve({"surrogate": "sapo", "tau_pos": tau, "tau_neg": tau}, signal)
            return member.weight(advantage, -0.125) < weight(advantage, -0.125)

        return tidy(_bisect(too_high, 0.01, 50), 2e-5)

    if signal == "value":  # SAPO has no form with a stop-gradient
        yield common | {"surrogate": "sapo", "tau_pos": tau(1), "tau_neg": tau(-1)}

    vespo: Kwargs = {"surrogate": "vespo"}
    drifts = np.array([-0.25, 0.5])
    with contextlib.suppress(ValueError):  # a weight of 0 has no logarithm
        for advantage, side in ((1, "pos"), (-1, "neg")):  # which is linear in the two settings
            logs = [math.log(weight(advantage, drift)) for drift in drifts]
            pair = np.linalg.solve(np.stack([drifts, -np.expm1(drifts)], axis=1), logs)
            vespo |= {f"kappa_{side}": tidy(pair[0], 2e-5), f"lambda_{side}": tidy(pair[1], 2e-5)}
        yield common | vespo

    # Either divergence fits one edge. The right one gives the same limit from another old_logp.
    tv_fits = _alike(_dppo_limit(curve, "dppo_tv", 1, -3), _dppo_limit(curve, "dppo_tv", 1, -5))
    for name in ("dppo_tv", "dppo_kl")[:: 1 if tv_fits else -1]:
        limits = {
            "clip_high": _dppo_limit(curve, name, 1, -3),
            "clip_low": _dppo_limit(curve, name, -1, -0.05),
        }
        yield {"surrogate": name, "max_ratio": tidy(plateau(*ends[2]))} | limits
    yield {"surrogate": "clip"}  # the usual intent, for a curve that gave no usable settings


def _dppo_limit(curve: Curve, surrogate: str, advantage: float, old_logp: float) -> float:
    """The DPPO limit that drops a token just where `curve` does."""
    far = -1e-3 if advantage > 0 else -6.0

    def drops(curve: Curve, logp: float) -> bool:
        return abs(curve.weight(advantage, logp - old_logp, 0, logp)) <= 1e-6

    def keeps_at_edge(limit: float) -> bool:
        settings = {"surrogate": surrogate, "clip_low": limit, "clip_high": limit}
        return not drops(member_curve(settings, "gradient"), edge)

    if not drops(curve, far):
        return math.inf
    edge = _bisect(partial(drops, curve), old_logp, far)
    return tidy(_bisect(keeps_at_edge, 0, 8))


def _bisect(holds: Callable[[float], bool], false_end: float, true_end: float) -> float:
    for _ in range(25):
        middle = (false_end + true_end) / 2
        false_end, true_end = (false_end, middle) if holds(middle) else (middle, true_end)
    return true_end


def _alike(got: float, expected: float) -> bool:
    return close(got, expected, max(1, abs(expected)))
