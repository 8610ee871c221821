"""Properties ("laws") of every known loss, whatever its settings. A failure names a fault."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from grpo.check.batches import LossInputs, ordinary, ragged, shrink, token
from grpo.check.findings import Evidence, Finding, close, compare, numbers, search, shown
from grpo.check.fit import policy_term
from grpo.check.subject import Raised, Reading, Subject
from grpo.core.formulas import kl_k3

ROUGH = 0.02  # the relative error of finite differences through float32
HOLES = "A 0 may come before a 1, as with left padding or a tool's reply inside an answer."


def unusable(subject: Subject) -> Finding | None:
    """The loss must run on ordinary input, give finite numbers, and give the same ones again."""
    batches = ordinary(subject.group)

    def raises(batch: LossInputs) -> str | None:
        try:
            subject.read(batch)
        except Raised as error:
            return str(error)
        return None

    def is_finite(batch: LossInputs) -> Evidence:
        reading = subject.read(batch)
        return None if reading.finite else ("finite numbers", shown(reading))

    for batch in filter(raises, batches):
        message = "it raises on ordinary input."
        if not raises(ragged(4, 4, 0.1)) and raises(ragged(4, 5, 0.1)):
            message = (
                "it raises unless N equals L, so the advantages are broadcast along the tokens. "
                "They are (N,): use advantages[:, None]."
            )
        batch = shrink(batch, lambda b: len(b.mask) % subject.group == 0 and raises(b))
        return Finding(message, batch, "a number", str(raises(batch)))
    return search("it gives NaN or infinity on ordinary input.", is_finite, batches) or search(
        "it gives two results for one input.",
        lambda batch: compare(subject.read_uncached(batch), subject.read(batch)),
        batches[:1],
    )


def batch_faults(subject: Subject) -> Iterator[Finding]:
    """The faults in how the loss treats padding, rows and advantages."""
    for law, message in BATCH_LAWS:
        if finding := search(message, partial(law, subject), _small_batches(subject)):
            if law is _padding_is_ignored and (np.diff(finding.batch.mask) > 0).any():
                finding = replace(finding, message=f"{message} {HOLES}")
            yield finding


def counted_padding(subject: Subject) -> Finding | None:
    """Test whether the padded width changes the loss. Tried last: Dr. GRPO may divide by it."""

    def width_is_ignored(batch: LossInputs) -> Evidence:
        used, wide = batch.mask.any(axis=0), subject.read(batch)
        wide = Reading(wide.value, None if wide.gradient is None else wide.gradient[:, used])
        return _same(wide, subject.read(batch.columns(used)), "without the padding column")

    message = (
        "padding is counted: the loss changes with the padded width. Divide by counts from mask."
    )
    return search(message, width_is_ignored, _small_batches(subject))


def _small_batches(subject: Subject) -> list[LossInputs]:
    rows = -(-3 // subject.group) * subject.group
    near, far = (ragged(rows, 3, spread, seed=1).widened() for spread in (0.0002, 0.3))
    large = far.with_advantages(-7 * far.advantages)
    return [near, far, large, far.with_advantages(0), ragged(rows, 4, 1, seed=2, holes=True)]


def _padding_is_ignored(subject: Subject, batch: LossInputs) -> Evidence:
    reading = subject.read(batch)
    if reading.gradient is not None and (abs(reading.gradient[batch.mask == 0]) > 0).any():
        return "gradient 0 where mask is 0", f"gradient {numbers(reading.gradient)}"
    return _same(reading, subject.read(batch.with_padding(0)), "with 0 in the padding")


def _rows_are_exchangeable(subject: Subject, batch: LossInputs) -> Evidence:
    backwards = subject.read(batch.rows(np.arange(len(batch.mask))[::-1]))
    gradient = None if backwards.gradient is None else backwards.gradient[::-1]
    return _same(subject.read(batch), Reading(backwards.value, gradient), "with the rows reversed")


def _rows_keep_their_advantage(subject: Subject, batch: LossInputs) -> Evidence:
    if not batch.advantages[1:].any():
        return None
    got = subject.slopes(batch)
    alone = subject.slopes(batch.with_advantages(batch.advantages * (np.arange(len(got)) == 0)))
    if not np.isfinite(alone).all() or close(got[0], alone[0], abs(got).max(), ROUGH):
        return None
    expected = f"gradient {numbers(alone[0])} in row 0, as when the other advantages are 0"
    return expected, f"gradient {numbers(got[0])} in row 0"


def _advantages_scale_it(subject: Subject, batch: LossInputs) -> Evidence:
    none, some, full = (
        subject.read(batch.with_advantages(share * batch.advantages)).value for share in (0, 0.1, 1)
    )
    expected = none + 10 * (some - none)
    if np.isnan(expected) or close(full, expected, max(abs(none), abs(full)), ROUGH):
        return None
    return (
        f"value {expected:.6g}, from its values at 0 and 0.1 of these advantages",
        f"value {full:.6g}",
    )


BATCH_LAWS = (
    (_padding_is_ignored, "padding leaks into the loss: tokens where mask is 0 change it."),
    (_rows_are_exchangeable, "the order of the rows matters, so rows are mismatched or left out."),
    (
        _rows_keep_their_advantage,
        "one answer's advantage acts on another answer. Are the advantages broadcast across "
        "rows or normalised again, or are the rows combined by more than a sum?",
    ),
    (_advantages_scale_it, "the policy term is not proportional to the advantage."),
)


def policy_faults(subject: Subject, values_fit: bool) -> Iterator[Finding]:
    """The faults in the policy term, on one token. Each test assumes that earlier ones passed.

    `values_fit` says that the values match a known loss, so only a gradient can be missing.
    """

    def value(batch: LossInputs) -> float:
        return policy_term(subject, subject.shaped(batch))

    def slope(batch: LossInputs) -> float:
        batch = subject.shaped(batch)
        return float((subject.slopes(batch) - subject.slopes(batch.with_advantages(0))).sum())

    def fault(message: str, batch: LossInputs, expected: str, of_value: bool = False) -> Finding:
        batch = subject.shaped(batch)
        got = f"gradient {numbers(subject.slopes(batch))}"
        return Finding(message, batch, expected, shown(subject.read(batch)) if of_value else got)

    good, bad = token(1, logp=-2), token(-1, logp=-2)
    unit, height = slope(good), value(good)  # negative slope if minimised
    size = max(abs(unit), abs(slope(bad)), abs(height))

    def same(a: float, b: float) -> bool:
        return close(a, b, size, ROUGH)

    moved = token(1, gap=0.5, logp=-2)
    if not same(value(moved), height):
        message = "the policy term reads ref_logp. The ratio is exp(logp - old_logp)."
        expected = f"a policy term of {height:.6g}, as when ref_logp equals logp"
        yield Finding(message, subject.shaped(moved), expected, f"{value(moved):.6g}")
    if same(height, 0) and not same(unit, 0):
        message = "the ratio is 0 where logp equals old_logp. Is exp() missing?"
        yield fault(message, good, f"value {unit:.6g}, from a ratio of 1", of_value=True)
    if dead := [batch for batch in (good, bad) if same(slope(batch), 0)]:
        message = "the policy term has no gradient where logp equals old_logp"
        if len(dead) == 1:
            side = "positive" if dead[0] is good else "negative"
            message += f" and the advantage is {side}, so those answers teach nothing."
        elif values_fit:
            message += ", so nothing is learned. Is logp, the ratio or the result detached?"
        else:
            message += (
                ", so nothing is learned. Is 1 outside the clip range, or is the token dropped?"
            )
        yield fault(message, dead[0], "a gradient in proportion to the advantage")
    if values_fit:
        return
    if not same(slope(bad), -unit):
        message = "opposite advantages do not give opposite gradients where logp equals old_logp."
        yield fault(message, bad, f"a policy gradient of {-unit:.5g}, the opposite of that at +1")
    level = same(value(token(1, logp=-3)), height)  # true of a ratio, false of A * logp
    if level and same(height, -unit):
        message = (
            "the ratio is inverted: it falls as logp rises. It is exp(logp - old_logp), "
            "not exp(old_logp - logp)."
        )
        yield fault(message, good, f"value {height:.6g}, gradient [[{height:.5g}]]", of_value=True)
    if not same(slope(token(1, logp=-3)), unit):
        message = (
            "the gradient depends on logp even where it equals old_logp, so the ratio is not "
            "exp(logp - old_logp)."
        )
        yield fault(message, token(1, logp=-3), f"a policy gradient of {unit:.5g}, as at logp -2")
    stale = token(1, drift=-0.5, logp=-2)
    if level and same(value(stale), height) and same(slope(stale), unit):
        message = (
            "old_logp is ignored, so the ratio is always 1 and no clip acts. That is right only "
            "for the first update on a batch."
        )
        yield fault(message, stale, f"value {height * np.exp(-0.5):.6g}", of_value=True)
    if not level and not subject.differentiable:
        return  # differences of weight * logp include the slope of the weight, which is stopped
    wrong_side = (
        "the clip is on the wrong side: it stops a token that has moved against its advantage. "
        "It must cap the ratio from above where A > 0, and from below where A < 0."
    )
    if same(slope(stale), 0):
        yield fault(wrong_side, stale, f"a gradient with the sign of {unit:.5g}")
    risen = token(-1, drift=0.5, logp=-2)
    if same(slope(risen), 0) and not same(slope(token(-1, drift=-1, logp=-2)), 0):
        yield fault(wrong_side, risen, f"a gradient with the sign of {-unit:.5g}")
    for advantage in (1, -1):
        for drift in (-0.1, 0.1, -0.5, 0.5, -1, 1, -2, 2):
            batch = token(advantage, drift, logp=-3)
            if slope(batch) * advantage / unit < -ROUGH:
                message = "off-policy, the gradient turns against the advantage."
                yield fault(message, batch, f"0, or the sign of {advantage * unit:.5g}")


def kl_faults(subject: Subject, sign: float) -> Iterator[Finding]:
    """The faults in the KL: the loss at advantage 0. `sign` is 1 if minimised, else -1."""
    probes = [token(0, 0, gap, logp=-2) for gap in (0, -0.5, 0.5)] + [token(0, 0.5, logp=-2)]
    centre, above, below, drifted = batches = [subject.shaped(probe) for probe in probes]
    size = max(abs(subject.read(batch).value) for batch in batches)

    def costs(batch: LossInputs) -> bool:
        return not close(subject.read(batch).value, 0, size, ROUGH)

    def fault(message: str, batch: LossInputs, expected: str) -> Finding:
        reading = Reading(subject.read(batch).value, subject.slopes(batch))
        return Finding(message, batch, expected, shown(reading))

    if costs(centre):
        message = "the loss is not 0 where the advantage is 0 and logp equals ref_logp."
        yield fault(message, centre, "value 0")
    if costs(drifted):
        message = "the KL is measured from old_logp. It must compare logp with ref_logp."
        yield fault(message, drifted, "value 0")
    pull_down, pull_up = (sign * subject.slopes(batch).sum() for batch in (above, below))
    if costs(above) and not pull_down and not pull_up:
        message = "the KL has no gradient, so it restrains nothing. Is it detached?"
        yield fault(message, above, "a gradient that moves logp towards ref_logp")
    if pull_down < 0:
        sense, side = ("minimised", "above") if sign > 0 else ("maximised", "below")
        message = (
            f"the KL has the wrong sign: the policy term is {sense}, and then the KL pushes "
            "logp away from ref_logp. Flip the sign of one of the two."
        )
        yield fault(message, above, f"a gradient {side} 0")
    lopsided = float(kl_k3(0, 0.5) / kl_k3(0, -0.5)) * subject.read(below).value
    if size and close(subject.read(above).value, lopsided, size):
        message = "k3's arguments are swapped. It is exp(d) - d - 1 with d = ref_logp - logp."
        yield fault(message, above, f"value {subject.read(below).value:.6g}")
    if pull_up > 0 and not close(pull_up, pull_down, pull_down, ROUGH):  # k1's is constant
        message = "the KL pushes logp away from ref_logp when logp is the lower."
        yield fault(message, below, f"a gradient {'below' if sign > 0 else 'above'} 0")


def _same(got: Reading, expected: Reading, condition: str) -> Evidence:
    evidence = compare(got, expected) if expected.finite else None
    return evidence and (f"{evidence[0]}, as {condition}", evidence[1])
