import pytest

from grpo.errors import UserError
from grpo.records import Row, TrainerState
from grpo.rewards import calling
from grpo.rewards.calling import Rewards
from grpo.rewards.loading import load_rewards
from tiny import episode

ROWS = [Row("p", {}, "line 1"), Row("p", {}, "line 2")]


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    monkeypatch.setattr(calling.time, "sleep", (seconds := []).append)
    return seconds


def scorer(*functions, **options):
    rewards = Rewards(load_rewards(functions), ROWS, **options)
    episodes = [episode([0], [1], text) for text in "1x"]
    return lambda: rewards.score(ROWS, episodes, TrainerState(0, 1, 0))


def failing(times, is_async):
    attempts = []

    def judge(log_metric, log_extra):
        attempts.append(1)
        log_metric("attempt", len(attempts))
        log_extra("attempt", [len(attempts)] * 2)
        if len(attempts) <= times:
            raise ConnectionError("HTTP 429")
        return [1, 0]

    async def later(log_metric, log_extra):
        return judge(log_metric, log_extra)

    later.__name__ = "judge"
    return later if is_async else judge


@pytest.mark.parametrize("is_async", [False, True])
def test_only_the_reward_that_raises_is_retried_after_growing_pauses(pauses, is_async):
    calls, warnings = [], []
    functions = failing(3, is_async), lambda: calls.append(1) or [2, 2]
    results = scorer(*functions, retries=5, warn=warnings.append)()
    assert [list(each.values()) for each in results.rewards] == [[1, 2], [0, 2]]
    assert (pauses, calls, warnings) == ([0.5, 1, 2], [1], [])
    assert (results.metrics["attempt"], results.logged) == ([4], [{"attempt": 4}] * 2)
    assert results.metrics["failed/judge"] == [0, 0]


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("retries", [0, 2, 100])
def test_a_reward_that_keeps_raising_leaves_answers_unscored_and_counted(pauses, retries, is_async):
    warnings = []
    score = scorer(failing(1000, is_async), lambda: [2, 2], retries=retries, warn=warnings.append)
    for results in (score(), score()):
        assert results.rewards == [{"judge": None, "<lambda>": 2}] * 2
        assert results.metrics == {"failed/judge": [1, 1], "failed/<lambda>": [0, 0]}
    (warning,) = warnings
    assert "judge raised ConnectionError: HTTP 429" in warning
    assert len(pauses) == 2 * retries
    assert max(pauses, default=0) <= 30


def test_a_function_of_one_answer_loses_only_that_answer():
    seen = []
    results = scorer(
        lambda solution_str: seen.append(solution_str) or int(solution_str), retries=2
    )()
    assert results.rewards == [{"<lambda>": 1}, {"<lambda>": None}]
    assert seen == ["1", "x", "x", "x"]


def test_without_retries_the_run_stops_and_the_option_is_named(pauses):
    with pytest.raises(UserError, match=r"HTTP 429.*--reward-retries"):
        scorer(failing(1, True))()
    assert not pauses


def test_a_wrong_result_is_a_bug_and_is_not_retried():
    with pytest.raises(UserError, match="a list of 1 for 2"):
        scorer(lambda: [1], retries=3)()
