"""Presets, refusals, diagnostics, types and compilers."""

import dataclasses
import math
import pickle
import re
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from core.samples import EVERY_CHOICE, random_batch
from grpo import Objective
from grpo.core import peers, rules
from grpo.core.advantages import ADVANTAGES
from grpo.core.settings import DEFAULTS, PRESETS
from libraries import ARGUMENTS, LIBRARIES, array, call

PAGE = (Path(__file__).parents[2] / "docs/methods.md").read_text(encoding="utf-8")


def test_the_presets_are_those_of_the_manual():
    section = PAGE.split("\n## Methods")[1].split("\n## ")[0]
    rows = re.findall(r"^\| `(\w+)` \|[^|]*\|([^|]*)\|", section, re.MULTILINE)
    assert [name for name, _ in rows] == list(PRESETS)
    for name, cell in rows:
        assert Objective.preset(name) == eval(f"Objective({', '.join(cell.split('`')[1::2])})")


def test_the_manual_names_every_setting_choice_and_option():
    choices = [choice for values in rules.CHOICES.values() for choice in values]
    for name in [*DEFAULTS, *choices, *peers.TRL_DEFAULTS, *peers.VERL_DEFAULTS]:
        assert re.search(rf'[`"]{re.escape(name)}[`"=]', PAGE), name


def test_an_objective_is_a_plain_frozen_value():
    objective = Objective.preset("dapo", reward_weights=np.array([1, 2]), beta=np.float32(0.5))
    assert {eval(repr(objective)), pickle.loads(pickle.dumps(objective))} == {objective}
    assert Objective(**dataclasses.asdict(objective)) == objective
    with pytest.raises(dataclasses.FrozenInstanceError):
        objective.beta = 0


def test_changing_an_axis_of_a_preset_drops_what_the_old_choice_read():
    changed = Objective.preset("dapo", surrogate="sapo")
    assert (changed.clip_high, changed.aggregation) == (Objective().clip_high, "token_mean")


@pytest.mark.parametrize(
    ("chosen", "words"),
    [
        ({"surrogate": "ppo"}, "^surrogate is 'ppo'; it must be one of clip"),
        ({"level": None}, "^level is None"),
        ({"beta": -1}, "^beta is -1"),
        ({"beta": math.nan}, "^beta is nan"),
        ({"beta": True}, "^beta is True"),
        ({"clip_low": "0.2"}, "^clip_low is '0.2'"),
        ({"std_ddof": 2}, "^std_ddof is 2"),
        ({"mask_truncated": "false"}, "^mask_truncated is 'false'"),
        ({"entropy_quantile": 1.5}, "^entropy_quantile is 1.5"),
        ({"resample_rounds": 1.5}, "^resample_rounds is 1.5"),
        ({"reward_weights": [1, math.nan]}, "^reward_weights is"),
        ({"max_ratio": 1}, "^max_ratio is 1.0; a dual clip"),
        ({"surrogate": "cispo", "min_ratio": 2, "max_ratio": 1}, "^min_ratio is above"),
        ({"correction": "token_mask", "correction_min": 2, "correction_max": 1}, "^correction_min"),
        ({"level": "geometric"}, "^surrogate 'clip' has no meaning at level 'geometric'"),
        ({"surrogate": "reinforce", "level": "sequence"}, "has no meaning at level"),
        ({"surrogate": "sapo", "clip_high": 0.28}, "^clip_high has no effect"),
        ({"tau_pos": 2}, "^tau_pos has no effect"),
        ({"advantage": "unscaled", "std_eps": 1e-4}, "^std_eps has no effect"),
        ({"length_constant": 100}, "^length_constant has no effect"),
        ({"correction_max": 2}, "^correction_max has no effect"),
        ({"kl": "reward", "kl_aggregation": "token_mean"}, "^kl_aggregation has no effect"),
        ({"kl": "reward", "advantage": "external"}, "^kl 'reward' needs"),
        ({"kl": "reward", "advantage": "gdpo"}, "would standardise beta away"),
    ],
)
def test_a_meaningless_setting_is_refused(chosen, words):
    with pytest.raises(ValueError, match=words):
        Objective(**chosen)
    with pytest.raises(ValueError, match=words):
        Objective.preset("grpo", **chosen)


def test_an_unknown_name_is_refused_with_the_known_ones():
    with pytest.raises(ValueError, match=r"'DAPO' is no preset. Use one of grpo, dr_grpo"):
        Objective.preset("DAPO")
    with pytest.raises(ValueError, match=r"epsilon is no setting. Use: .*clip_low"):
        Objective.preset("dapo", epsilon=0.1)


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize(
    ("chosen", "changes", "words"),
    [
        ({}, {"logp": np.ones(6)}, "^logp has shape"),
        ({}, {"old_logp": np.ones((8, 1))}, "^old_logp has shape"),
        ({}, {"ref_logp": None}, "^ref_logp is missing"),
        ({}, {"advantages": np.ones(6)}, "^advantages has shape"),
        ({}, {"advantages": np.ones((4, 2))}, "^advantages has shape"),
        ({}, {"mask": np.ones((1, 6))}, "^mask has shape"),
        ({}, {"weights": np.ones((8, 6))}, "^weights has shape"),
        ({}, {"sampler_logp": np.ones(8)}, "^sampler_logp has shape"),
        ({"mask_truncated": True}, {"truncated": np.ones(6)}, "^truncated has shape"),
        ({"entropy_quantile": 0.2}, {}, "^entropy is missing"),
        ({"entropy_coef": 0.2}, {}, "^entropy is missing"),
        ({"aggregation": "prompt_mean"}, {}, "^group_size is None"),
        ({"aggregation": "prompt_mean"}, {"group_size": 3}, "^group_size is 3"),
        ({"aggregation": "prompt_mean"}, {"group_size": 2.0}, "^group_size is 2.0"),
    ],
)
def test_a_bad_argument_is_named(library, chosen, changes, words):
    batch = random_batch(0)[0] | changes
    logp = array(library, batch.pop("logp"))
    with pytest.raises(ValueError, match=words):
        call(library, lambda logp: Objective(**chosen).loss(logp, **batch), logp)


def test_a_mask_of_weights_is_refused():
    with pytest.raises(ValueError, match=r"^mask must hold only"):
        Objective().loss([[0]], [[0]], [[0]], [1], [[0.5]])


def test_inputs_are_never_written():
    batch, extras = random_batch(0)
    for values in (batch | extras).values():
        np.asarray(values).flags.writeable = False
    for objective in EVERY_CHOICE:
        objective.loss_and_grad(**batch, **extras)
        objective.diagnostics(**batch, rewards=batch["logp"])


@pytest.mark.parametrize("library", LIBRARIES)
def test_diagnostics_by_hand(library):
    ratios = np.array([[1.5, 1, 0.5, 99], [4, 1.5, 0.5, 0.7], [9, 0.1, 1e-3, 1e-3]])
    mask = np.arange(4) < np.c_[[3, 4, 2]]

    def diagnose(logp):
        arguments = logp, np.full((3, 4), -5), logp + 1, [1, -1, 0], mask
        rewards = [[1, 1, None], [1, 0, 1], [None] * 3, [0.35] * 3]
        return Objective(max_ratio=3).diagnostics(*arguments, rewards=rewards)

    found = call(library, diagnose, array(library, np.log(ratios) - 5))
    assert {name: float(value) for name, value in found.items()} == pytest.approx(
        {
            "clip_fraction": 4 / 9,
            "clip_fraction_high": 2 / 9,
            "clip_fraction_low": 2 / 9,
            "ratio_min": 0.1,
            "ratio_max": 9,
            "kl": math.e - 2,
            "tied_fraction": 3 / 4,
        }
    )


@pytest.mark.parametrize(
    ("objective", "low", "high"),
    [
        (Objective.preset("gspo"), 0, 1 / 2),  # a whole row or none of it
        (Objective.preset("gmpo"), 1 / 4, 1 / 4),
        (Objective.preset("cispo"), 0, 1 / 2),
        (Objective.preset("sapo"), 0, 0),
        (Objective(surrogate="dppo_tv"), 0, 1 / 4),
    ],
)
def test_each_bound_counts_the_tokens_that_it_acts_on(objective, low, high):
    logp = np.log([[0.8, 0.05]] * 2)
    found = objective.diagnostics(logp, np.log([[0.1] * 2] * 2), None, [1, -1], np.ones((2, 2)))
    assert (found["clip_fraction_low"], found["clip_fraction_high"]) == (low, high)
    assert "kl" not in found


def test_diagnostics_are_finite_with_no_scored_token():
    batch = random_batch(0)[0] | {"mask": np.zeros((8, 6))}
    for objective in EVERY_CHOICE:
        found = objective.diagnostics(**batch)
        assert found == dict.fromkeys(found, 0) | {"ratio_min": 1, "ratio_max": 1}


def everything(objectives, extras):
    def compute(*arrays):
        mask, found = arrays[-1], []
        for objective in objectives:
            weights = objective.weights(mask, entropy=extras["entropy"], group_size=2)
            found += [
                *objective.loss_and_grad(*arrays, **extras, weights=weights),
                *objective.diagnostics(*arrays, rewards=arrays[0]).values(),
                objective.advantages(arrays[0], lengths=mask + 1, max_length=2, kl=arrays[1]),
            ]
        return found

    return compute


EVERY_PART = [
    dataclasses.replace(objective, advantage=name, soft_length_share=0.5)
    for objective, name in zip(EVERY_CHOICE, [*ADVANTAGES] + ["unscaled"] * 99, strict=False)
]


def on(library, dtype):
    batch, extras = random_batch(3)
    extras |= {
        name: array(library, extras[name], dtype)
        for name in ("truncated", "entropy", "sampler_logp")
    }
    return [array(library, batch[name], dtype) for name in ARGUMENTS], extras


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_results_are_in_the_library_of_the_input_and_at_least_float32(library, dtype):
    arrays, extras = on(library, dtype)
    compute = everything(EVERY_PART, extras)
    for result in jax.eval_shape(compute, *arrays) if library == "jax" else compute(*arrays):
        assert result.dtype == array(library, 0, dtype.replace("16", "32")).dtype


def test_results_stay_on_the_device_and_no_value_is_read():
    """A meta tensor has no values, and mixes with no other device."""
    (logp, *rest), extras = on("torch", "float32")
    compute = everything(EVERY_PART, extras)
    assert {result.device.type for result in compute(logp.to("meta"), *rest)} == {"meta"}


def test_jit_runs_every_method():
    arrays, extras = on("jax", "float64")
    compute = everything([Objective.preset("dapo", kl="reward", beta=0.1)], extras)
    expected = compute(*map(np.asarray, arrays))
    for found, values in zip(jax.jit(compute)(*arrays), expected, strict=True):
        assert_allclose(found, values, atol=1e-12)


def test_torch_compiles_every_surrogate_and_advantage_into_one_graph():
    arrays, extras = on("torch", "float64")
    every_method = everything([Objective.preset("dapo", kl="reward", beta=0.1)], extras)
    each_surrogate = list({objective.surrogate: objective for objective in EVERY_CHOICE}.values())
    each_advantage = [Objective(advantage=name) for name in ADVANTAGES]

    def compute(*arrays):
        return [
            *every_method(*arrays),
            *(objective.loss(*arrays, **extras) for objective in each_surrogate),
            *(objective.advantages(arrays[0], lengths=arrays[-1]) for objective in each_advantage),
        ]

    found = torch.compile(compute, fullgraph=True, backend="eager")(*arrays)
    for values, expected in zip(found, compute(*arrays), strict=True):
        assert_array_equal(values, expected)


def test_a_compiled_loss_has_the_analytic_gradient():
    (logp, *rest), extras = on("torch", "float64")
    objective = EVERY_CHOICE[4]
    loss = torch.compile(objective.loss, fullgraph=True, backend="aot_eager")
    loss(logp.requires_grad_(), *rest, **extras).backward()
    assert_allclose(logp.grad, objective.loss_and_grad(logp, *rest, **extras)[1], atol=1e-12)
