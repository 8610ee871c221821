import re
from itertools import groupby

import pytest

import grpo
from scripted import train

pytestmark = pytest.mark.outside
textarena = pytest.importorskip("textarena")

FEW = {"data": None, "eval_data": [{"n": 1}, {"n": 2}], "steps": 2}


def bisect(context, rng):
    low, high = 1, 20
    for guess, hint in re.findall(r"assistant\|>\[(\d+)\].*?is (higher|lower)", context, re.S):
        low, high = (int(guess) + 1, high) if hint == "higher" else (low, int(guess) - 1)
    return f"[{(low + high) // 2}]"


@pytest.mark.parametrize("version", ["", "-train", "-raw"])
@pytest.mark.parametrize("isolation", ["process", "thread"])
def test_a_player_who_reads_the_hints_wins(speak, version, isolation):
    speak(bisect)
    game = f"GuessTheNumber-v0{version}"
    found = train(environment=lambda: textarena.make(game), **FEW, tool_isolation=isolation)
    assert {(s["reward"], s["ending"]) for s in found} == {(1, "finished")}
    for sample in found:
        texts = [m["content"] for m in sample["opening"] + sample["messages"]]
        assert "".join(texts).count("You are playing") == 1
    groups = groupby(found, lambda sample: (sample["step"], sample["group"]))
    numbers = [{s["messages"][-1]["content"] for s in group} for _, group in groups]
    assert list(map(len, numbers)) == [1] * 4
    assert len(set.union(*numbers)) > 1


def test_a_group_plays_one_game_of_a_list_and_a_bad_move_gets_the_games_reward(speak):
    speak(lambda context, rng: "no")
    games = ["Secretary-v0", "Blackjack-v0"]
    found = train(environment=lambda: textarena.make(games), **FEW, prompts_per_step=4)
    groups = groupby(found, lambda sample: (sample["step"], sample["group"]))
    assert all(len({s["opening"][0]["content"] for s in group}) == 1 for _, group in groups)
    outcomes = {("Blackjack" in s["opening"][0]["content"], s["reward"]) for s in found}
    assert outcomes == {(True, 0), (False, -1)}


def test_a_game_for_two_is_refused():
    with pytest.raises(grpo.UserError, match=r"has to be 2.*Choose a game for one player"):
        train(environment=lambda: textarena.make("TicTacToe-v0"))
