"""What a failed episode gets, and which errors are not the model's doing."""

import socket
from dataclasses import replace
from types import SimpleNamespace
from urllib.error import HTTPError

import numpy as np
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from grpo.evaluation.comparison import compare
from grpo.records import Group
from grpo.rewards.errors import is_outage
from grpo.rewards.failures import with_failure_rewards, with_failures_last
from tiny import group

SCORES = st.none() | st.floats(-1e6, 1e6).map(lambda score: round(score, 3))
WEIGHTS = st.sampled_from([-2.0, -0.1, 0.5, 1.0, 3.0])


def with_one_failure(scores, weights=()):
    whole = group([0.0] * (len(scores) + 1))
    *sound, failed = (
        replace(episode, rewards=dict(zip("ab", pair, strict=True)), reward_weights=weights)
        for episode, pair in zip(whole.episodes, [*scores, (None, None)], strict=True)
    )
    return Group(whole.row, [*sound, replace(failed, failure="It raised.", at_fault=True)])


@given(st.lists(st.tuples(SCORES, SCORES), min_size=1, max_size=5), st.tuples(WEIGHTS, WEIGHTS))
def test_a_failure_is_below_every_other_whatever_the_scores_and_weights(scores, weights):
    (filled,) = with_failure_rewards([with_one_failure(scores, weights)], evaluates=False)
    *others, failure = (episode.reward for episode in filled.episodes)
    assert all(failure < other for other in others if other is not None)


@given(st.lists(st.tuples(SCORES, SCORES), min_size=1, max_size=5), st.tuples(WEIGHTS, WEIGHTS))
def test_in_an_evaluation_a_failure_beats_none_and_loses_to_the_best(scores, weights):
    (filled,) = with_failure_rewards([with_one_failure(scores, weights)], evaluates=True)
    *others, failure = (episode.reward for episode in filled.episodes)
    if others := [other for other in others if other is not None]:
        assert failure <= min(others)
        assert failure < max(others)


def test_fewer_crashes_do_not_make_up_for_fewer_right_answers():
    def rows(rewards):
        found = [group([reward], prompt=str(n)) for n, reward in enumerate(rewards)]
        failed = [replace(g.episodes[0], at_fault=g.episodes[0].reward is None) for g in found]
        return [replace(g, episodes=[episode]) for g, episode in zip(found, failed, strict=True)]

    change = compare(rows([1.0] * 30 + [None] * 70), rows([0.0] * 100))
    assert (change.before, change.after, change.verdict) == (0.3, 0, "worse")


def test_a_later_penalty_cannot_lift_a_failure_above_another():
    groups = with_failure_rewards([with_one_failure([(1, 1), (0, 0)])], evaluates=False)
    assert with_failures_last(np.array([[1.0, -0.8, -0.2]]), groups).tolist() == [[1, -0.8, -0.8]]


def status_error(status):
    error = RuntimeError()
    error.response = SimpleNamespace(status_code=status)  # as httpx and requests have it
    return error


def caused_by(cause):
    error = RuntimeError("the framework's own")
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (ConnectionRefusedError(), True),
        (socket.gaierror(), True),
        (HTTPError("", 502, "", None, None), True),
        (openai.APIConnectionError(request=SimpleNamespace(headers={})), True),
        (status_error(503), True),
        (caused_by(status_error(429)), True),
        (ExceptionGroup("", [ValueError(), ConnectionResetError()]), True),
        (status_error(529), True),
        (OSError(24, "Too many open files"), True),
        (status_error(400), False),
        (caused_by(KeyError("answer")), False),
        (BrokenPipeError(), False),
        (TimeoutError(), False),
        (FileNotFoundError(2, "the model's made-up path"), False),
    ],
)
def test_only_a_service_that_cannot_be_used_is_an_outage(error, expected):
    assert is_outage(error) == expected
