"""Say which member of the GRPO family a loss function is, or what is wrong with it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from grpo.check import laws
from grpo.check.batches import LossInputs
from grpo.check.findings import Evidence, Finding, close, search
from grpo.check.fit import (
    Member,
    TokenFit,
    fit_token,
    is_stop_gradient_form,
    match,
    nearest,
    policy_term,
    probes,
)
from grpo.check.subject import Raised, Subject, make_subject
from grpo.check.verdict import CheckResult, describe_member, verdict
from grpo.core.objective import Objective
from grpo.errors import UserError

USUAL_DRIFT = 1.9  # a ratio from 0.15 to 6.7. A departure beyond it is a guard, and only a warning.


class LossFault(AssertionError):
    """The audited loss is wrong. The message is the report."""


def check_loss(function: Callable[..., Any], library: str = "torch") -> CheckResult:
    """Audit `function(logp, old_logp, ref_logp, advantages, mask)`, as `grpo check` does.

    A fault raises AssertionError with the report, so a bare call is a test. `library` is
    "torch", "numpy" or "jax"; a function written for another of them is called with that.
    """
    __tracebackhide__ = True  # pytest then shows the user's test and the report
    owner = getattr(function, "__self__", None)
    if isinstance(owner, Objective) and owner.aggregation == "prompt_mean":
        function = partial(function, group_size=2)
    try:
        with np.errstate(all="ignore"):  # the extreme probes overflow
            subject = make_subject(function, library)
            outcome = _audit(subject)
    except Raised as error:
        message = f"The function ran on whole batches, but on a probe raised {error}"
        raise UserError(message) from None
    if isinstance(outcome, Finding):
        raise LossFault(outcome.report(subject))
    if subject.library != library:
        outcome = replace(outcome, summary=f"{outcome.summary} It takes {subject.library} arrays.")
    return outcome


def _audit(subject: Subject) -> CheckResult | Finding:
    # Every known loss obeys the laws, so they are only run to explain one that matches none.
    if unusable := laws.unusable(subject):
        return unusable
    found = fit_token(subject, "value")
    by_value = match(subject, found, "value")
    if by_value and not any(by_value.differs(subject, batch) for batch in probes(subject)):
        return _accept_if_unscaled(subject, by_value, same_value=True)
    if fault := next(laws.batch_faults(subject), None):
        return fault

    by_gradient = None
    if subject.differentiable:
        from_gradient = fit_token(subject, "gradient")
        by_gradient = match(subject, from_gradient, "gradient")
        if by_gradient and is_stop_gradient_form(subject, from_gradient, by_gradient):
            return _accept_if_unscaled(subject, by_gradient, same_value=False)
    fault = next(laws.policy_faults(subject, values_fit=found.policy_matches), None)
    if not fault and found.policy_matches and not found.kl_matches:
        fault = next(laws.kl_faults(subject, 1 if found.scale > 0 else -1), None)
    if fault:
        return fault
    if subject.max_drift > USUAL_DRIFT and (by_value or not found.policy_matches):
        subject.max_drift = USUAL_DRIFT
        return _audit(subject)
    if by_value:
        message = (
            f"its value is that of {describe_member(by_value)}, but its gradient is not. "
            "A part is detached that should not be, or a stop-gradient is missing."
        )
        return _first_difference(subject, by_value, message)
    if by_gradient:
        message = f"its gradient is that of {describe_member(by_gradient)}, but its value is not."
        return _first_difference(subject, by_gradient, message)
    return _explain_mismatch(subject, found)


def _accept_if_unscaled(
    subject: Subject, member: Member, same_value: bool
) -> CheckResult | Finding:
    if abs(member.scale) != 1:
        unscaled = replace(member, scale=member.scale / abs(member.scale))
        message = f"it is {abs(member.scale):g} times {describe_member(member)}."
        return _first_difference(subject, unscaled, message)
    return verdict(subject, member, same_value)


def _explain_mismatch(subject: Subject, found: TokenFit) -> Finding:
    """For a loss that matches no member and breaks no law: how it differs from the nearest."""
    member, batches = nearest(subject, found), probes(subject)

    def policy_differs(batch: LossInputs) -> bool:
        size = abs(policy_term(member, batch.with_advantages(abs(batch.advantages))))
        return not close(policy_term(subject, batch), policy_term(member, batch), size)

    if not found.policy_matches:
        part = "its policy term differs, even on one token"
    elif not found.kl_matches:
        part = "its KL term differs, even on one token"
    elif counted := laws.counted_padding(subject):
        return counted
    elif any(policy_differs(replace(batch, old_logp=batch.logp)) for batch in batches):
        part = "it weights tokens or answers differently"
    elif any(map(policy_differs, batches)):
        part = "its ratio combines an answer's tokens differently"
    else:
        part = "it weights the KL's tokens differently from the policy term's"
    message = f"it matches no known loss. The nearest is {describe_member(member)}, but {part}."
    return _first_difference(subject, member, message)


def _first_difference(subject: Subject, member: Member, message: str) -> Finding:
    def test(batch: LossInputs) -> Evidence:
        return None if len(batch.mask) % subject.group else member.differs(subject, batch)

    batches = sorted(probes(subject), key=lambda batch: batch.mask.size)
    return search(message, test, batches) or Finding(message, batches[0], "a known loss", "none")
