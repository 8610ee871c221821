"""Against a stand-in for the server's protocol. tests/environments has the real server."""

from contextlib import closing
from pathlib import Path

import pytest
from aiohttp import web

import grpo
from fake_vllm import FakeVllm
from grpo.utils import aio
from launching import free_port
from scripted import call, digit, in_turn, results, train


class Server:
    """One session at a time. Two numbers, of which each costs its value, and 0 drops the line."""

    def __init__(self):
        self.fields, self.is_busy, self.port = {"number": {"type": "integer"}}, False, free_port()
        self.address = f"openenv:http://127.0.0.1:{self.port}"

    async def start(self):
        app = web.Application()
        app.add_routes([web.get("/schema", self.schema), web.get("/ws", self.session)])
        self.runner = web.AppRunner(app)
        await self.runner.setup()
        await web.TCPSite(self.runner, "127.0.0.1", self.port).start()

    async def schema(self, request):
        return web.json_response({"action": {"properties": {"metadata": {}} | self.fields}})

    async def session(self, request):
        await (socket := web.WebSocketResponse()).prepare(request)
        if self.is_busy:
            await socket.send_json({"type": "error", "data": {"code": "CAPACITY_REACHED"}})
            return socket
        self.is_busy, said = True, []
        async for message in socket:
            kind, data = message.json()["type"], message.json().get("data", {})
            if kind == "close" or data.get("number") == "0":
                break
            await socket.send_json(self.answer(kind, data, said))
        self.is_busy = False
        return socket

    def answer(self, kind, data, said):
        if kind == "state":
            return {"type": kind, "data": {"said": said}}
        if kind == "reset":
            seen = {"observation": {"text": f"Task {data['seed']}.", "metadata": {"key": 1}}}
            return {"type": "observation", "data": seen}
        if not str(data["number"]).isdecimal():
            return {"type": "error", "data": {"code": "VALIDATION_ERROR", "message": "No number."}}
        said.append(int(data["number"]))
        seen = {"observation": {"a": 1, "b": "é"}, "reward": -said[-1], "done": len(said) == 2}
        return {"type": "observation", "data": seen}


@pytest.fixture
def server():
    aio.run((server := Server()).start())
    yield server
    aio.run(server.runner.cleanup())
    assert not server.is_busy


def test_episodes_wait_for_a_session_and_one_that_loses_it_is_unscored(speak, server):
    def count(environments, **others):
        return [len(each.state["said"]) for each in environments]

    speak(in_turn("x", digit))
    found = train(environment=server.address, reward=count, group_size=8)
    for sample in found:
        refusal, *others = [m["content"] for m in sample["messages"] if m["role"] == "user"]
        said = [int(m["content"]) for m in sample["messages"][2::2]]
        assert refusal == "{'error': 'No number.'}"
        assert others in ([], ['{"a": 1, "b": "é"}'])
        assert "key" not in sample["opening"][0]["content"]
        assert sample["reward"] == (None if 0 in said else 2 - sum(said))
    assert {sample["ending"] for sample in found} == {"finished", "failed"}


def test_it_does_not_pay_never_to_act(speak, server):
    server.fields["other"] = {"type": "string"}

    def act(context, rng):
        acts = "t:" in context or (context.count("<|assistant|>") == 1 and rng.random() < 0.5)
        return call("step", number=9) if acts else "No."

    speak(act)
    found = train(environment=server.address, max_turns=2, prompts_per_step=1, group_size=8)
    assert {(bool(results(s)), s["reward"] < -18) for s in found} == {(True, False), (False, True)}


@pytest.mark.parametrize("stall", [call("other"), "<tool_call>{</tool_call>"])
def test_it_does_not_pay_to_waste_turns_on_bad_calls(speak, server, stall):
    server.fields["other"] = {"type": "string"}
    move = call("step", number=9)
    speak(in_turn(move, lambda context, rng: stall if rng.random() < 0.5 else move))
    found = train(environment=server.address, max_turns=2, prompts_per_step=1, group_size=8)
    assert {(s["ending"], s["reward"]) for s in found} == {("finished", -18), ("max_turns", -36)}


@pytest.mark.parametrize("reply", [[], {"type": "observation", "data": {}}, {"type": "error"}])
def test_a_reply_outside_the_protocol_leaves_its_episode_unscored(speak, server, reply):
    def answer(kind, data, said, usual=server.answer):
        return reply if data.get("number") == "2" else usual(kind, data, said)

    server.answer = answer
    speak(lambda context, rng: str(rng.integers(1, 3)) if "hard" in context else "1")
    data = {"data": [{"prompt": "hard"}], "eval_data": [{"prompt": "a"}], "prompts_per_step": 1}
    found = train(environment=server.address, **data, max_turns=1, group_size=8)
    assert {sample["reward"] for sample in found} == {None, -1}


def test_episodes_that_are_played_ahead_on_vllm_share_the_session(server):
    with closing(FakeVllm(str(Path("chat").absolute()))) as vllm:
        ahead = {"engine_url": vllm.url, "max_staleness": 1, "max_new_tokens": 2, "max_turns": 2}
        found = train(environment=server.address, steps=2, tool_isolation="thread", **ahead)
    assert len(found) == 12
    assert all(sample["turns"] for sample in found)


@pytest.mark.parametrize(
    ("address", "message"), [("", "as openenv:URL"), ("127.0.0.1:{}", "No OpenEnv server answers")]
)
def test_refusals(address, message):
    with pytest.raises(grpo.UserError, match=message):
        train(environment=f"openenv:{address.format(free_port())}")
