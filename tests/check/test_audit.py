import dataclasses
import math

import numpy as np
import pytest
import torch
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

from check import planted, zoo
from grpo import grpo_objective
from grpo.check.audit import check_loss
from grpo.core.objective import Objective
from grpo.core.settings import PRESETS
from grpo.errors import UserError

ARGUMENTS = ("logp", "old_logp", "ref_logp", "advantages", "mask")


def report_of(function, library="torch"):
    with pytest.raises(AssertionError) as fault:
        check_loss(function, library)
    return str(fault.value)


@pytest.mark.parametrize("name", zoo.CORRECT)
def test_a_correct_loss_is_named(name, capsys):
    function, library, words = zoo.CORRECT[name]
    summary = check_loss(function, library).summary
    assert [word for word in words if word not in summary] == []
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize("name", PRESETS)
def test_every_preset_is_recognised_with_no_weakness(name):
    preset = Objective.preset(name)
    result = check_loss(preset.loss, "torch" if name in ("grpo", "cispo") else "numpy")
    for axis in ("level", "surrogate", "clip_low", "clip_high", "max_ratio", "aggregation", "beta"):
        assert getattr(result.objective, axis) == getattr(preset, axis)
    assert not [warning for warning in result.warnings if warning.startswith("with ")]


def test_the_numpy_objective_passes_without_naming_its_library():
    result = check_loss(grpo_objective)
    assert (result.objective, result.maximised) == (Objective(), True)
    assert "numpy" in result.summary
    assert ["all-masked row, it raises" in warning for warning in result.warnings] == [True]


def test_a_jax_loss_keeps_its_gradient_check_without_naming_its_library():
    assert "KL has no gradient" in report_of(planted.plant("kl_detached", "jax")[0])


def decimals(low, high):
    return st.floats(math.log(low), math.log(high)).map(lambda x: float(f"{math.exp(x):.3g}"))


def surrogate(name, levels=("token",), **ranges):
    fixed = {"surrogate": st.just(name), "level": st.sampled_from(levels)}
    return st.fixed_dictionaries(fixed | ranges)


CLIPS = {"clip_low": decimals(1e-4, 0.9), "clip_high": decimals(1e-4, 1)}
LIMITS = {"clip_low": decimals(0.02, 0.5), "clip_high": decimals(0.02, 0.5)}
BOUND, BOTH, SOFT = st.just(math.inf) | decimals(2, 50), ("token", "sequence"), decimals(0.5, 5)
SURROGATES = st.one_of(
    surrogate("clip", BOTH, max_ratio=BOUND, **CLIPS),
    surrogate("unclipped", ("geometric",), **CLIPS),
    surrogate("cispo", BOTH, min_ratio=st.just(0) | decimals(0.1, 0.9), max_ratio=decimals(1.1, 9)),
    surrogate("sapo", BOTH, tau_pos=SOFT, tau_neg=SOFT),
    surrogate("vespo", kappa_pos=SOFT, lambda_pos=SOFT, kappa_neg=SOFT, lambda_neg=SOFT),
    surrogate("dppo_tv", max_ratio=BOUND, **LIMITS),
    surrogate("dppo_kl", max_ratio=BOUND, **LIMITS),
    surrogate("dro", eta=decimals(0.001, 1)),
)
AGGREGATIONS = st.one_of(
    st.fixed_dictionaries({"aggregation": st.sampled_from(["sequence_mean", "token_mean"])}),
    st.fixed_dictionaries({"aggregation": st.sampled_from(["sequence_sum", "token_sum"])}),
    st.fixed_dictionaries(
        {"aggregation": st.just("constant"), "length_constant": st.integers(2, 100_000)}
    ),
)
KLS = st.sampled_from(["k1", "abs", "k2", "k3", "k3_weighted", "k3+"])


@example({"surrogate": "dppo_kl", "clip_low": 0.368, "clip_high": 0.368}, {}, "k1", 1.0, 1)
@example({"surrogate": "dro", "eta": 1.0}, {}, "k3+", 4.5e-5, -1)
@settings(max_examples=8, phases=[Phase.explicit, Phase.generate])  # shrinking takes minutes
@given(SURROGATES, AGGREGATIONS, KLS, decimals(1e-5, 1), st.sampled_from([1, -1]))
def test_any_settings_are_read_back(policy, aggregation, kl, beta, sign):
    objective = Objective(**policy, **aggregation, kl=kl, beta=beta)
    result = check_loss(lambda *arrays: sign * objective.loss(*arrays))
    assert (result.objective, result.maximised) == (objective, sign < 0)


@pytest.mark.parametrize(
    ("name", "library"),
    [(name, "numpy") for name in planted.FAULTS]
    + [(name, "torch") for name in (*planted.GRADIENT_FAULTS, "unmasked", "maximum", "inverted")],
)
def test_a_planted_fault_is_named(name, library):
    function, words = planted.plant(name, library)
    assert words in report_of(function, library).splitlines()[0]


def test_the_printed_input_is_small_runs_and_shows_the_fault():
    function, _ = planted.plant("root_length", "torch")
    code = [line.strip() for line in report_of(function).splitlines()[1:]]
    names = {}
    exec("\n".join(code), names)
    arrays = [names[name] for name in ARGUMENTS]
    expected, got = (float(line.split()[-1]) for line in code[-2:])
    assert arrays[0].shape == (1, 2)
    assert function(*arrays).item() == pytest.approx(got, rel=1e-5)
    assert Objective().loss(*arrays).item() == pytest.approx(expected, rel=1e-5) != got


def wrongly_passed(source):
    """None if it is refused. Else whether it differs, on new input, from what it passed as."""
    function = planted.build(source, "torch")
    try:
        result = check_loss(function)
    except (AssertionError, UserError):
        return None
    random, sign = np.random.default_rng(5), -1 if result.maximised else 1
    for spread in (0.001, 0.1, 0.7):
        logps = random.uniform(-5, -3, (9, 13)) + random.normal(0, spread, (3, 9, 13))
        arrays = [*logps, random.normal(size=9), 1.0 * (random.random((9, 13)) < 0.7)]
        tensors = [torch.tensor(array) for array in arrays]
        function(tensors[0].requires_grad_(), *tensors[1:]).backward()
        expected = sign * result.objective.loss_and_grad(*arrays)[1]
        if not np.allclose(tensors[0].grad, expected, rtol=1e-3, atol=1e-9):
            return True
    return False


@pytest.mark.parametrize("source", ["GRPO", "GSPO", "CISPO"])
def test_a_mechanical_mutant_passes_only_if_it_is_the_variant_named(source):
    mutants = list(planted.mutants(getattr(planted, source)))
    outcomes = [wrongly_passed(mutant) for mutant in mutants[:: planted.STRIDE]]
    print(f"{source}: {len(outcomes)} mutants, {outcomes.count(None)} refused")
    assert True not in outcomes
    assert None in outcomes


@pytest.mark.parametrize(
    ("text", "replacement", "words"),
    [
        ("0.8, 1.2", "0, 1.2", "no clip acts where the advantage is negative"),
        (planted.SURROGATE, "-ratio * a", "no clip acts"),
        (planted.MEAN, "(terms * mask).mean()", "padded width"),
        (
            planted.MEAN,
            planted.MEAN.replace("terms", "policy") + " + (kl * mask).sum() / mask.sum()",
            "the KL takes the token mean",
        ),
    ],
)
def test_a_variant_that_is_often_an_accident_gets_a_warning(text, replacement, words):
    function = planted.build(planted.GRPO.replace(text, replacement), "numpy")
    assert words in check_loss(function, "numpy").warnings[0]


@pytest.mark.parametrize(
    ("source", "text", "replacement"),
    [
        (planted.GRPO, "mask.sum(1)", "(mask.sum(1) + 1e-3)"),
        (planted.GSPO, "mask.sum(1)", "(mask.sum(1) + 1e-4)"),
        (planted.GRPO, "- gap - 1", "- xp.log(xp.exp(gap) + 1e-8) - 1"),
        (planted.GRPO, "xp.exp(logp - old_logp)", "xp.exp(logp) / (xp.exp(old_logp) + 1e-6)"),
        (planted.GRPO, "0.04 * kl", "0.04 * xp.clip(kl, 0, 5)"),
    ],
    ids=["length", "sequence_length", "log", "quotient", "kl_cap"],
)
def test_an_eps_or_a_cap_is_no_fault(source, text, replacement):
    assert text in source
    guarded, plain = (
        check_loss(planted.build(code, "torch")).objective
        for code in (source.replace(text, replacement), source)
    )
    close = {name: getattr(plain, name) for name in ("beta", "clip_low", "clip_high")}
    assert {name: getattr(guarded, name) for name in close} == pytest.approx(close, rel=2e-3)
    assert dataclasses.replace(guarded, **close) == plain


def test_a_departure_at_far_ratios_is_only_a_warning():
    result = check_loss(planted.build(planted.GUARDED, "torch"))
    assert result.objective == Objective()
    assert "2.11 and advantage" in result.warnings[0]


@pytest.mark.parametrize("library", ["torch", "jax"])
def test_a_ratio_of_1_is_the_on_policy_loss_unless_it_is_clipped(library):
    clipped = planted.GRPO.replace("logp - old_logp", "logp - stop(logp)")
    assert "old_logp is ignored" in report_of(planted.build(clipped, library), library)
    plain = planted.build(clipped.replace(planted.SURROGATE, "-ratio * a"), library)
    result = check_loss(plain, library)
    assert result.objective == Objective(surrogate="reinforce")
    assert "only for the first update" in result.warnings[0]


def test_a_large_kl_does_not_hide_the_policy_term():
    source = planted.GRPO.replace("0.04", "5000").replace("minimum", "maximum")
    assert "Fault" in report_of(planted.build(source, "torch"))


def test_a_jax_loss_that_returns_a_float_is_told_it_has_no_gradient():
    source = planted.GSPO.replace(".mean()", ".mean().item()")
    assert "no gradient" in check_loss(planted.build(source, "jax"), "jax").warnings[0]


def test_weakness_at_extremes_is_only_a_warning():
    warnings = check_loss(zoo.textbook).warnings
    kinds = ("nan in the padding", "old_logp = 100", "all-masked", "logp = 100", "1.5e-5", "bfloat")
    assert all(kind in warning for kind, warning in zip(kinds, warnings, strict=True))


def test_values_alone_do_not_vouch_for_a_stop_gradient():
    assert "stop-gradient" in check_loss(zoo.numpy_cispo, "numpy").warnings[0]


def test_it_differentiates_inside_inference_mode():
    with torch.inference_mode():
        assert check_loss(zoo.textbook).objective == Objective()
