"""Every task of the real library, through our rows and our reward. Start it with `run`."""

from importlib.util import find_spec
from types import SimpleNamespace

import pytest

from grpo.config.settings import resolve
from grpo.data import fingerprint, gym, read_rows
from grpo.errors import UserError
from grpo.rewards.gym import GymReward
from grpo.run.images import with_their_images

pytestmark = pytest.mark.outside
ROWS = 12
REFUSED = {"composite", "game_of_life_halting", "puzzle24"}
WITHOUT_ANSWERS = {"boxnet", "rush_hour"}


def pytest_generate_tests(metafunc):
    """Without the library there are no tasks, and so the test is skipped."""
    is_wanted = find_spec("reasoning_gym") and metafunc.config.getoption("markexpr") == "outside"
    metafunc.parametrize("task", sorted(gym.GymProcess().ask("tasks")) if is_wanted else [])


@pytest.fixture(scope="module")
def shared():
    """Importing the library takes longer than most tasks do."""
    processes = [SimpleNamespace(ask=gym.GymProcess().ask, close=lambda: None) for _ in range(2)]
    return processes, GymReward()


def test_a_task_pays_for_its_answer_and_not_for_silence_or_a_hedge(task, shared, monkeypatch):
    processes, reward = shared

    def rows_from(process):
        monkeypatch.setattr(gym, "GymProcess", lambda: process)
        return read_rows(f"reasoning-gym:{task}(size={ROWS})", "prompt")

    if task in REFUSED:
        with pytest.raises(UserError, match=task):
            reward.require_sound_checkers(rows_from(processes[0]))
        return
    rows, again = map(rows_from, processes)
    assert len(rows) == ROWS
    assert fingerprint(rows) == fingerprint(again)
    assert with_their_images([(task, rows)], resolve({}), str) == ([rows], [])
    reward.require_sound_checkers(rows)

    def scores(form):
        texts = [form.format(row.columns["answer"]) for row in rows]
        return set(reward(texts, lambda *_: None, [row.columns[gym.ENTRY] for row in rows]))

    for silent in ("", " \n", "<answer></answer>", "<think>{}"):
        assert scores(silent) == {0}
    assert max(scores("<answer>No idea</answer>")) < 1
    assert (None in {row.columns["answer"] for row in rows}) == (task in WITHOUT_ANSWERS)
    if task not in WITHOUT_ANSWERS:
        assert scores("<answer>{}</answer>") == scores("Well.\n<answer>\n{}\n</answer>") == {1}
        assert scores("<answer>{} or 7</answer>") == scores("<answer>7 or {}</answer>") == {0}
