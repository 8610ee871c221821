import json
import sys
from pathlib import Path

import psutil
import pytest

import grpo
from launching import free_port
from scripted import call, digit, in_turn, last_digit, results, train, warnings

pytestmark = pytest.mark.outside
pytest.importorskip("mcp.server.mcpserver")

KEEP = call("keep", note={"text": "a"}, times=2)
COMMAND = {
    "command": sys.executable,
    "args": [str(Path(__file__).with_name("serve_mcp.py")), "0", "stdio"],
}
ROUTES = [("streamable-http", "mcp"), ("sse", "sse")]


def job(**entry):
    Path("mcp.json").write_text(json.dumps({"mcpServers": {"notes": entry}}))
    few = {"eval_data": [{"prompt": "held out"}], "group_size": 2, "max_new_tokens": 300}
    return {"mcp": "mcp.json", "reward": last_digit} | few


def test_a_command_keeps_its_state_for_one_episode(speak):
    speak(in_turn(KEEP + KEEP, call("refuse") + call("keep", note=1), digit))
    for sample in train(**job(**COMMAND)):
        first, second, refused, invalid = results(sample)
        assert (first, second, sample["tool_errors"]) == ("2", "4", 2)
        assert "Not today." in refused
        assert "validation error" in invalid
    assert not any(psutil.pid_exists(int(pid)) for pid in Path("pids.txt").read_text().split())


def test_an_image_reaches_the_session(speak):
    speak(in_turn(call("draw"), digit))
    with pytest.raises(grpo.UserError, match="vision-language"):
        train(**job(**COMMAND))


@pytest.mark.parametrize(("transport", "route"), ROUTES)
def test_a_url_gets_its_headers_and_the_run_folder_does_not(speak, serve, transport, route):
    speak(in_turn(call("whoami"), digit))
    url = f"{serve('serve_mcp.py', transport).url}/{route}"
    found = train(**job(url=url, headers={"Authorization": "Bearer 0123456789"}))
    assert [results(sample) for sample in found] == [["You are ***."]] * 4
    assert "outside a session still reaches other episodes" in warnings()
    assert not any(b"0123456789" in p.read_bytes() for p in Path("run").glob("*.*"))


@pytest.mark.parametrize(("transport", "route"), ROUTES)
def test_a_run_goes_on_when_its_url_is_back(speak, serve, transport, route):
    server, kills = serve("serve_mcp.py", transport), []

    def restart(metrics):
        if server.poll() is not None and metrics["step"] == 1:
            serve("serve_mcp.py", transport, port=server.port)

    def first(context, rng):
        if "held out" in context or len(kills) == 1:
            kills.extend([1] * bool(kills))
            return "1"
        kills.append(1)
        return call("die") if len(kills) == 1 else KEEP

    speak(in_turn(first, digit))
    settings = job(url=f"{server.url}/{route}") | {"prompts_per_step": 1}
    found = train(**settings, steps=2, callbacks=[restart])
    assert [sample["reward"] is None for sample in found] == [True, False, False, False]
    assert sorted(results(sample)[0] for sample in found[2:]) == ["2", "4"]


def test_a_url_that_is_down_is_refused():
    with pytest.raises(grpo.UserError, match="notes cannot be reached"):
        train(**job(url=f"http://127.0.0.1:{free_port()}/mcp"))
