import time
from importlib.util import find_spec
from itertools import groupby
from threading import Thread

import pytest

import grpo
from launching import free_port, train_together
from scripted import SETTINGS, call, digit, in_turn, is_first, results, samples, train, warnings

pytestmark = [pytest.mark.outside, pytest.mark.skipif(not find_spec("openenv"), reason="openenv")]


@pytest.fixture
def at(serve):
    return lambda *arguments: f"openenv:{serve('serve_openenv.py', *arguments).url}"


def texts(sample, role):
    return [message["content"] for message in sample["messages"] if message["role"] == role]


@pytest.mark.parametrize("sessions", [(), ("2",), ("64",)])
def test_any_limit_on_sessions_plays_every_episode(speak, at, sessions):
    def steps(environments, **others):
        return [each.state["step_count"] for each in environments]

    speak(digit)
    found = train(environment=at("Say", *sessions), steps=2, reward=steps)
    for sample in found:
        first, second = map(int, texts(sample, "assistant"))
        assert (sample["reward/environment"], sample["reward/steps"]) == (first + second, 2)
        assert texts(sample, "user") == [f"Heard {first}."]
        assert sample["opening"][0]["content"].endswith(f" {int(sample['prompt'][:-1]) + 1}.")
    groups = groupby(found, lambda sample: (sample["step"], sample["group"]))
    seeds = [{s["opening"][0]["content"].split()[2] for s in group} for _, group in groups]
    assert (list(map(len, seeds)), len(set.union(*seeds))) == ([1] * 4, 4)


def test_two_ranks_share_one_session(at):
    settings = SETTINGS | {"environment": at("Say"), "max_turns": 2, "max_new_tokens": 1}
    train_together(2, [settings])
    assert [sample["turns"] for sample in samples()] == [2] * 6


def test_the_model_reads_why_an_action_was_refused(speak, at):
    speak(in_turn("four", "4", "5"))
    for sample in train(environment=at("Count")):
        assert 'value of number: {"type": "integer"}' in sample["opening"][0]["content"]
        assert "number: Input should be a valid integer" in texts(sample, "user")[0]
        assert sample["reward"] == 9


def test_an_action_of_several_fields_is_a_tool(speak, at):
    speak(in_turn("No.", call("step", number=1, direction="down"), call("step", number=2) * 2))
    for sample in train(environment=at("Move")):
        assert (texts(sample, "user"), results(sample)) == (
            ["Call the tool step to act."],
            ["Heard 1."],
        )
        assert (sample["reward"], sample["ending"]) == (3, "finished")


def test_an_mcp_environment_offers_its_tools(speak, at):
    speak(in_turn(call("add", number=2) * 2 + call("add", number="x"), digit))
    for sample in train(environment=at("Tools"), max_new_tokens=300):
        assert (results(sample)[:2], sample["tool_errors"]) == (["2", "4"], 1)
        assert sample["ending"] == "finished"


def test_a_session_outlasts_a_slow_model_and_a_hang_counts_against_the_episode(speak, at):
    def first(context, rng):
        if "held out" in context:
            time.sleep(7 * is_first("slow"))
            return "1"
        return "hang" if is_first("hang") else "1"

    speak(in_turn(first, "1"))
    found = train(environment=at("Say", "8"), eval_data=[{"prompt": "held out"}], tool_timeout=4)
    assert sorted(sample["reward"] for sample in found) == [0, 2, 2, 2, 2, 2]
    assert "closed the session" not in warnings()


def test_a_death_leaves_its_episode_unscored_and_the_run_goes_on(speak, serve):
    server = serve("serve_openenv.py", "Say")

    def restart():
        server.wait()
        serve("serve_openenv.py", "Say", port=server.port)

    (thread := Thread(target=restart, daemon=True)).start()
    speak(lambda context, rng: "die" if "held out" not in context and is_first("die") else "1")
    found = train(environment=f"openenv:{server.url}", eval_data=[{"prompt": "held out"}], steps=2)
    thread.join()
    assert {sample["reward"] for sample in found[:6]} == {None, 2}
    assert {sample["reward"] for sample in found[6:]} == {2}


def test_a_server_that_is_down_is_refused():
    with pytest.raises(grpo.UserError, match="No OpenEnv server answers"):
        train(environment=f"openenv:http://127.0.0.1:{free_port()}")
