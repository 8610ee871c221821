import base64
import json
import os
import signal
import sys
from pathlib import Path

import PIL.Image
import psutil
import pytest

import grpo
import mcp_server
from grpo.rollout.mcp_results import read_result
from scripted import TOKENIZER, call, digit, in_turn, last_digit, results, samples, train, warnings

pytest.importorskip("mcp.client.client")

SECRET = "sk-0123456789"


def servers(*flags, names=("one",), **keys):
    entry = {"command": sys.executable, "args": ["-S", mcp_server.__file__, *flags]} | keys
    Path("mcp.json").write_text(json.dumps({"mcpServers": dict.fromkeys(names, entry)}))
    return {"mcp": "mcp.json", "reward": last_digit}


def started():
    return list(map(int, Path("pids.txt").read_text().split()))


@pytest.fixture(autouse=True)
def _no_server_outlives_its_run(_with_a_chat_model):
    yield
    assert not (Path("pids.txt").exists() and any(map(psutil.pid_exists, started())))


def test_an_episode_finds_nothing_that_another_left(speak):
    def double(n: int):
        """Double it.

        Args:
            n: A number.
        """
        return 2 * n

    calls = call("total") + call("add", n="2") + call("add", n=3) + call("total")
    speak(in_turn(calls + call("double", n=4), digit))
    found = train(**servers(), tools=[double], steps=2, max_new_tokens=400)
    assert [results(sample) for sample in found] == [["0", "2", "5", "5", "8"]] * 12
    assert "does not mark add as read-only" in warnings()


def test_read_only_tools_need_one_server_and_have_its_schemas(speak):
    contexts = speak(in_turn(call("total"), digit))
    template = Path("chat/chat_template.jinja").read_text()
    template = template.replace(
        "t.function.name", "t.function.name, t.function.parameters.properties.n"
    )
    train(**servers(disabledTools=["give", "risk"]), chat_template=template)
    assert len(started()) == 1
    shown = TOKENIZER.decode(contexts[0])
    assert "'minimum': 0" in shown
    assert "risk" not in shown


def test_a_server_that_is_marked_shared_is_started_again_if_it_has_died(speak):
    def kill(metrics):
        os.kill(started()[-1], signal.SIGKILL)

    speak(in_turn(call("add", n=1), digit))
    found = train(**servers(shared=True), steps=2, callbacks=[kill])
    assert sorted(results(sample)[0] for sample in found if sample["step"] == 2) == list("123456")
    assert "read-only" not in warnings()


def test_tools_of_one_name_get_their_servers_names(speak):
    speak(in_turn(call("a_add", n=1) + call("b_add", n=2) + call("add"), digit))
    sample = train(**servers(names="ab"))[0]
    assert results(sample) == ["1", "2", "{'error': 'Tool add not found.'}"]


def test_the_model_reads_results_and_errors(speak):
    text = [
        {"type": "text", "text": "a"},
        {"type": "resource", "resource": {"uri": "x:y", "text": "b"}},
    ]
    calls = [
        call("give", content=text),
        call("give", content=[], structuredContent={"n": 1}),
        call("give", content=text[:1], isError=True),
        call("give", refuse=1),
    ]
    speak(in_turn("".join(calls), digit))
    sample = train(**servers(), max_new_tokens=500, prompts_per_step=1, group_size=2)[0]
    assert results(sample) == ["a\nb", '{"n": 1}', "{'error': 'a'}", "{'error': 'Refused.'}"]
    assert sample["tool_errors"] == 2


@pytest.mark.parametrize("flags", [(), ("--read-only",)])
def test_a_death_costs_only_its_own_episode_and_no_secret_is_kept(speak, flags):
    speak(in_turn(lambda context, rng: call("risk", n=int(rng.choice([0, 2, 2]))), digit))
    found = train(**servers(*flags, env={"API_KEY": SECRET}), steps=2, group_size=4)
    died = [s["messages"][0]["tool_calls"][0]["function"]["arguments"]["n"] == 0 for s in found]
    assert set(died) == {True, False}
    for sample, has_died in zip(found, died, strict=True):
        assert (sample["reward"] is None) == has_died
        assert results(sample) == ([] if has_died else ["Safe with ***"])
        assert not has_died or (sample["advantage"] == 0 and "Lost with ***" in sample["failure"])
    files = [path for path in Path("run").rglob("*") if path.is_file()]
    assert not any(SECRET.encode() in path.read_bytes() for path in files)


def test_a_call_that_hangs_is_an_error_and_its_server_is_killed(speak):
    def once(context, rng):
        return call("risk", n=1) if "hang" in context else "1"

    speak(in_turn(once, digit))
    data = {"data": [{"prompt": "hang"}], "eval_data": [{"prompt": "a"}], "prompts_per_step": 1}
    sample = train(**servers(), **data, group_size=2, tool_timeout=3)[0]
    assert results(sample) == ["{'error': 'It gave no result within 3 seconds.'}"]


def test_an_interrupt_closes_the_servers(speak):
    def interrupt(context, rng):
        raise KeyboardInterrupt

    speak(in_turn(call("add", n=1), interrupt))
    with pytest.raises(KeyboardInterrupt):
        train(**servers())
    assert len(started()) > 1


def test_a_resume_notices_changed_tools(speak):
    speak(in_turn(call("total"), digit))
    train(**servers())
    with pytest.raises(grpo.UserError, match="was add, give, risk, total, and is now add, give, t"):
        train(**servers(disabledTools=["risk"]), steps=2, resume=True)
    train(**servers(env={"ABOUT": "Subtract."}), steps=2, resume=True)
    assert len(samples()) == 12
    assert "code of add" in warnings()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"command": "no-such-program"}, "one did not start. FileNotFoundError.*no-such-program"),
        ({"args": ["-c", "import absent"]}, "one did not start.*No module named 'absent'"),
        ({"disabledTools": ["add", "total", "give", "risk"]}, "offers no tool"),
        ({"disabledTools": ["rsik"]}, "no tool 'rsik' to disable.*add, total, give, risk"),
    ],
)
def test_a_server_that_cannot_serve_is_refused(keys, message):
    with pytest.raises(grpo.UserError, match=message):
        train(**servers(**keys))


def test_a_sound_stops_the_run(speak):
    speak(
        in_turn(call("give", content=[{"type": "audio", "data": "AA==", "mimeType": "audio/wav"}]))
    )
    with pytest.raises(grpo.UserError, match="give returned content of the type audio/wav"):
        train(**servers())


def test_an_image_becomes_a_part():
    PIL.Image.new("RGB", (4, 4)).save("a.png")
    file = Path("a.png").read_bytes()
    image = {"type": "image", "data": base64.b64encode(file).decode(), "mime_type": "image/png"}
    text = {"type": "text", "text": "Look:"}
    assert read_result("a", {"content": [text, image]}) == [text, {"type": "image", "image": file}]
