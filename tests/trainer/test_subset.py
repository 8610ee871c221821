"""Training on the answers of a group whose rewards differ most."""

from itertools import combinations, groupby
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import grpo
from commands import USUAL, invoke, metrics, outcome, train
from grpo.core.subset import max_variance_subset
from grpo.records import Episode, Turn
from grpo.run.loop import choose_subset
from tiny import episode, group, read_jsonl

ROW_COUNT = 40
NOISY = USUAL | {"reward": "rewards.py:noisy", "lr": 1e-3}
in_a_folder = pytest.mark.usefixtures("workplace")


@given(st.lists(st.integers(-3, 9), min_size=2, max_size=9), st.data())
def test_no_subset_has_a_larger_variance(rewards, data):
    size = data.draw(st.integers(2, len(rewards)))
    chosen = max_variance_subset(rewards, size)
    assert chosen == sorted(set(chosen))
    assert len(chosen) == size
    best = max(map(np.var, combinations(rewards, size)))
    assert np.var([rewards[index] for index in chosen]) == pytest.approx(best)


@pytest.mark.parametrize(
    ("rewards", "size", "expected"),
    [
        ([0, 0, 1, 0, 1, 1], 4, [0, 1, 4, 5]),
        ([1, 0, 0, 0, 0], 2, [0, 4]),
        ([None, 0.5, None, 0.1, 0.3], 2, [1, 3]),
        ([None, None, 1, None], 3, [0, 1, 2]),
        ([1e-200, 0, 3e-200, 2e-200], 2, [1, 2]),
        ([1e200, 0, 3e200, 2e200], 2, [1, 2]),
    ],
)
def test_worked_examples(rewards, size, expected):
    assert max_variance_subset(rewards, size) == expected


def test_an_episode_with_no_tokens_is_chosen_last():
    played = [episode([3], [4]), episode([3], [5])]
    assert choose_subset(group([9, None, None], [Episode(()), *played]).episodes, 2, False) == [
        1,
        2,
    ]


@pytest.mark.parametrize(("masks", "expected"), [(False, [0, 3]), (True, [1, 3])])
def test_so_is_a_truncated_one_if_the_method_masks_it(masks, expected):
    endings = ["length", "stop", "stop", "stop"]
    played = [Episode((Turn((3,), (4,), (0.0,), ending),)) for ending in endings]
    assert choose_subset(group([0, 0.1, 0.5, 1], played).episodes, 2, masks) == expected


def trained_groups():
    """(all of a group's samples, those that were trained on)"""
    samples = read_jsonl(Path("run/samples.jsonl"))
    groups = [list(own) for _, own in groupby(samples, lambda s: (s["step"], s["group"]))]
    return [(own, [s for s in own if s["advantage"] is not None]) for own in groups]


@in_a_folder
def test_all_are_logged_and_the_extremes_are_compared_with_each_other_alone():
    grpo.train(**NOISY | {"steps": 1}, subset_size=3)
    groups = trained_groups()
    for own, trained in groups:
        rewards, kept = [s["reward"] for s in own], [s["reward"] for s in trained]
        assert (len(own), len(trained)) == (8, 3)
        assert (min(kept), max(kept)) == (min(rewards), max(rewards))
        assert [s["advantage"] for s in trained] == pytest.approx(grpo.group_advantages([kept])[0])
    (line,) = metrics()
    assert line["reward"] == pytest.approx(np.mean([s["reward"] for g, _ in groups for s in g]))
    assert line["trained_tokens"] == pytest.approx(12 * line["answer_tokens"], rel=0.2)


@in_a_folder
def test_the_update_is_grpo_on_the_subset():
    """The oracle trains on whole groups, with a loss that gives the other answers no weight."""

    def advantages(rewards):
        found = np.zeros_like(rewards)
        np.put_along_axis(found, rewards.argmax(axis=1, keepdims=True), 1, axis=1)
        np.put_along_axis(found, rewards.argmin(axis=1, keepdims=True), -1, axis=1)
        return found

    def loss(logp, old_logp, ref_logp, advantages, mask):
        rows = advantages != 0
        tables = logp, old_logp, ref_logp, advantages, mask
        return grpo.Objective().loss(*(table[rows] for table in tables))

    settings = NOISY | {"steps": 2, "adam_epsilon": 1.0, "lr": 0.1}  # so the gradient's size counts
    grpo.train(**settings, subset_size=2)
    grpo.train(**settings | {"out": "whole"}, advantage_fn=advantages, loss_fn=loss)
    ours, whole = (load_file(f"{run}/model/model.safetensors") for run in ("run", "whole"))
    torch.testing.assert_close(ours, whole, atol=1e-6, rtol=0)
    for line, expected in zip(metrics(), metrics("whole"), strict=True):
        assert line["grad_norm"] == pytest.approx(expected["grad_norm"], rel=1e-4)


@in_a_folder
@pytest.mark.parametrize(
    "more",
    [
        {"lora_rank": 2, "lr": None, "mini_batches": 2},
        {
            "reward": "rewards.py:even_rows",
            "method": "dapo",
            "objective": {"mask_truncated": False},
        },
    ],
)
def test_it_resumes_exactly(more):
    settings = NOISY | more | {"subset_size": 4}
    grpo.train(**settings)
    assert {len(trained) for _, trained in trained_groups()} - {0} == {4}
    grpo.train(**settings | {"out": "parts", "steps": 2})
    with pytest.raises(grpo.UserError, match=r"subset_size.*was 4"):
        grpo.train(out="parts", steps=3, resume=True, subset_size=2)
    grpo.train(out="parts", steps=3, resume=True)
    assert outcome("parts") == outcome("run")


@in_a_folder
def test_a_run_s_config_can_be_evaluated_with_smaller_groups():
    Path("job.toml").write_text("subset_size = 4")
    given = {key: USUAL[key] for key in ("model", "data", "reward", "max_new_tokens")}
    assert "pass@2" in invoke("eval", **given, config="job.toml", group_size=2).stdout


@in_a_folder
def test_users_code_and_doctor_see_groups_of_that_size():
    shapes = set()

    def centred(rewards):
        shapes.add(rewards.shape)
        return rewards - rewards.mean(axis=1, keepdims=True)

    assert grpo.doctor(**NOISY, subset_size=3, advantage_fn=centred).can_learn
    grpo.train(**NOISY | {"steps": 1}, subset_size=3, advantage_fn=centred)
    assert shapes == {(4, 3)}


@in_a_folder
@pytest.mark.parametrize(("size", "words"), [(1, "--subset-size"), (9, "--group-size of 8")])
def test_a_size_that_cannot_work_is_refused(size, words):
    for result in (train(subset_size=size), invoke("doctor", **USUAL, subset_size=size)):
        assert result.exit_code != 0
        assert words in result.output
