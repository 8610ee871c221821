"""peers.json holds values that TRL 1.20.0 and verl 0.9.1 computed. See make_peers.py."""

import json
import math
from pathlib import Path

import numpy as np
import pytest

from grpo import Objective
from libraries import LIBRARIES, array, call, losses_and_grads

RECORDS = json.loads(Path(__file__).with_name("peers.json").read_text())


def objective_of(record):
    return getattr(Objective, f"from_{record['peer']}")(**record["settings"])


def assert_recorded(found, record, key):
    label = str(record["settings"])
    np.testing.assert_allclose(found, record[key], rtol=1e-6, atol=1e-9, err_msg=label)


@pytest.mark.parametrize("library", LIBRARIES)
def test_losses_and_gradients_are_the_peers(library):
    assert len(RECORDS["losses"]) == 100
    assert {record["batch"] for record in RECORDS["losses"]} == set(RECORDS["batches"])
    for name, batch in RECORDS["batches"].items():
        records = [record for record in RECORDS["losses"] if record["batch"] == name]
        found = losses_and_grads(library, list(map(objective_of, records)), batch)
        for record, (loss, grad) in zip(records, found, strict=True):
            assert_recorded(loss, record, "loss")
            assert_recorded(grad, record, "grad")


@pytest.mark.parametrize("library", LIBRARIES)
def test_advantages_are_the_peers(library):
    records = RECORDS["advantages"]
    assert len(records) == 30
    rewards = [array(library, record["rewards"]) for record in records]

    def advantages(rewards):
        return [objective_of(r).advantages(x) for r, x in zip(records, rewards, strict=True)]

    for record, found in zip(records, call(library, advantages, rewards), strict=True):
        assert type(found) is type(rewards[0])
        assert_recorded(found, record, "advantages")


def test_options_without_a_recorded_value_reach_their_settings():
    trl = Objective.from_trl(
        use_vllm=True,
        vllm_importance_sampling_clip_min=0.5,
        top_entropy_quantile=0.2,
        entropy_coef=0.01,
        mask_truncated_completions=True,
        reward_weights=[1, 2],
    )
    assert (trl.correction, trl.correction_min, trl.correction_max) == ("sequence_mask", 0.5, 3)
    assert (trl.entropy_quantile, trl.entropy_coef, trl.mask_truncated) == (0.2, 0.01, True)
    assert trl.reward_weights == (1, 2)
    assert Objective.from_trl().correction == "none"

    verl = Objective.from_verl(loss_mode="sapo", rollout_is="token", adv_estimator="opo")
    assert (verl.correction, verl.correction_max) == ("token_truncate", 2)
    assert (verl.aggregation, verl.kl_aggregation) == ("sequence_mean", "token_mean")
    assert verl.advantage == "length_baseline"
    assert Objective.from_verl(loss_mode="gspo").max_ratio == math.inf


def test_verls_geo_mean_takes_the_geometric_mean_of_the_token_corrections():
    objective = Objective.from_verl(loss_mode="geo_mean", rollout_is="token")
    logp = np.log([[0.8, 0.125, 1]])
    sampler_logp = np.log([[0.1, 1, 1]])  # factors of 8, cut to 2, and 1/8
    loss = objective.loss(logp, logp, None, [1], [[1, 1, 0]], sampler_logp=sampler_logp)
    assert loss == pytest.approx(-0.5)


def test_a_delta_inside_the_clip_range_bounds_good_answers_first():
    objective, logp = Objective.from_trl(delta=1.1, epsilon_high=0.3), np.log([[2.0]])
    losses = [objective.loss(logp, [[0]], None, [sign], [[1]]) for sign in (1, -1)]
    assert losses == pytest.approx([-1.1, 1.3])


@pytest.mark.parametrize(
    ("peer", "options", "words"),
    [
        ("trl", {"epsilon_low": 0.1}, "epsilon_low: not a supported option"),
        ("trl", {"loss_type": "ppo"}, "loss_type is 'ppo'"),
        ("trl", {"scale_rewards": 1}, "scale_rewards is 1"),
        ("trl", {"epsilon": -1}, "epsilon is -1"),
        ("trl", {"delta": 0.5}, "delta is 0.5"),
        ("trl", {"use_bias_correction_kl": "false"}, "use_bias_correction_kl is 'false'"),
        ("trl", {"use_adaptive_entropy": True}, "use_adaptive_entropy: not a supported option"),
        ("trl", {"reward_weights": ["1"]}, "reward_weights is"),
        ("trl", {"vllm_importance_sampling_mode": "none"}, "vllm_importance_sampling_mode is"),
        ("verl", {"epsilon": 0.2}, "epsilon: not a supported option of verl"),
        ("verl", {"kl_loss_type": "full"}, "kl_loss_type is 'full'"),
        ("verl", {"loss_agg_mode": "token_mean"}, "loss_agg_mode is 'token_mean'"),
        ("verl", {"loss_mode": "kl_cov"}, "loss_mode is 'kl_cov'"),
        ("verl", {"loss_mode": "clip_cov"}, "loss_mode is 'clip_cov'"),
        ("verl", {"loss_mode": "bypass_mode"}, "loss_mode is 'bypass_mode'"),
        ("verl", {"loss_mode": "dro"}, "dro_beta is None"),
        ("verl", {"adv_estimator": "gae"}, "adv_estimator is 'gae'"),
        ("verl", {"clip_ratio_c": 1}, "clip_ratio_c is 1"),
        ("verl", {"adv_estimator": "gdpo", "norm_adv_by_std_in_grpo": False}, "norm_adv_by_std"),
    ],
)
def test_an_unsupported_option_is_refused_by_its_own_name(peer, options, words):
    with pytest.raises(ValueError, match=words):
        getattr(Objective, f"from_{peer}")(**options)


def test_verls_default_advantage_is_not_quietly_replaced():
    with pytest.raises(ValueError, match="adv_estimator"):
        Objective.from_verl().advantages([[0, 1]])
