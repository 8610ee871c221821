"""Agents of other frameworks train as they are. `run` gives each framework its own environment.

The model is tiny and random, so a script begins its replies. Under a schema it ends them itself.
"""

import json
import os
import re
import runpy
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from safetensors.torch import load_file

import commands
from frameworks.weather import SKIES, get_weather
from grpo.inference import sampling
from scripted import TOKENIZER, call, samples, warnings
from tiny import read_jsonl, tiny_model, write_jsonl

pytestmark = pytest.mark.outside
HERE = Path(__file__).parent
ROOT = HERE.parents[1]
FREE = "<|think|>"  # in a script: from here on, the model samples
SETTINGS = {"model": "./chat", "data": "train.jsonl", "eval_data": "held_out.jsonl", "out": "run"}
SETTINGS |= {"steps": 2, "prompts_per_step": 2, "group_size": 3, "max_new_tokens": 256}
SETTINGS |= {"device": "cpu", "precision": "float32", "lr": 1e-4}


def needs(framework):
    return pytest.mark.skipif(os.environ.get("FRAMEWORK") != framework, reason="see its `run`")


def native(city):
    return call("get_weather", city=city)


def forced(name, **arguments):
    """As the template writes a call, which is its form under a grammar."""
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def spaced(city):
    return forced("get_weather", city=city)


def typed(name):
    return lambda sky: forced(name, sky=sky).partition("}")[0] + FREE


def code(line):
    return f"Thought: So.\n<code>\n{line}\n</code>"


def react(name, **args):
    calls = json.dumps({"tool_calls": [{"name": name, "args": args}]})
    return f"<next_thought>\nSo.\n</next_thought>\n\n<tool_calls>\n{calls}\n</tool_calls>"


# (framework, agent): (the first reply for a city, the second for a guess of the sky)
SCRIPTS = {
    ("langgraph", "with_tool"): (native, str),
    ("langgraph", "typed"): (spaced, typed("Weather")),
    ("openai-agents", "with_tool"): (native, str),
    ("openai-agents", "typed"): (spaced, lambda sky: f'{{"sky": "{sky}"{FREE}'),
    ("pydantic-ai", "with_tool"): (native, str),
    ("pydantic-ai", "typed"): (spaced, typed("final_result")),
    ("smolagents", "with_tool"): (
        lambda city: code(f"print(get_weather({city!r}))"),
        lambda sky: code(f"final_answer({sky!r})"),
    ),
    ("smolagents", "typed"): (spaced, typed("final_answer")),
    ("dspy", "with_tool"): (
        lambda city: react("get_weather", city=city),
        lambda sky: react("submit", answer=sky),
    ),
    ("dspy", "typed"): (
        lambda city: react("get_weather", city=city),
        lambda sky: react("submit", answer={"sky": sky, "umbrella": False}),
    ),
}


@pytest.fixture(autouse=True)
def _with_a_model_and_rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    monkeypatch.setenv("DSPY_CACHEDIR", str(tmp_path / "cache"))
    tiny_model(vocab_size=len(TOKENIZER), max_position_embeddings=2**15).save_pretrained("chat")
    TOKENIZER.save_pretrained("chat")
    rows = [{"prompt": f"How is the sky over {city}?", "sky": sky} for city, sky in SKIES.items()]
    write_jsonl(Path("train.jsonl"), rows[:2])
    write_jsonl(Path("held_out.jsonl"), rows[2:])


def about_weather(first, second):
    """The second reply comes once the context holds the tool's result."""

    def script(context, rng):
        city = re.search(r"sky over (\w+)\?", context)[1]
        if get_weather(city) in context:
            return second(("sunny", "cloudy")[rng.integers(2)])
        return first(city)

    return script


def speak(monkeypatch, script):
    own = sampling._sample_alike

    def sample(logits, generations):
        if not generations[0].params.stop_token_ids:  # the self-test
            return own(logits, generations)
        for generation, row in zip(generations, logits, strict=True):
            if not generation.logp:
                reply = script(TOKENIZER.decode(generation.request.context_ids), generation.rng)
                reply = (reply + "<|end|>").partition(FREE)[0]
                generation.wanted = TOKENIZER.encode(reply, add_special_tokens=False)
            if rest := generation.wanted[len(generation.logp) :]:
                assert row[rest[0]] > sampling.NEGLIGIBLE, "the grammar forbids the script"
                generation.append(rest[0], row.log_softmax(0)[rest[0]].item())
            else:
                own(row[None], [generation])

    monkeypatch.setattr(sampling, "_sample_alike", sample)


def trained(**settings):
    """Run the command, check what holds for every agent, and give the training samples."""
    result = commands.invoke("train", **SETTINGS | settings)
    print(result.stderr)
    assert result.exit_code == 0
    assert not re.search("refused|imports|take turns", result.stderr + warnings())
    evaluated = read_jsonl(Path("run/eval_samples.jsonl"))
    assert [sample["when"] for sample in evaluated] == ["before"] * 2 + ["after"] * 2
    for sample in samples() + evaluated:
        assert (sample.get("failure"), sample["ending"], sample["turns"]) == (None, "finished", 2)
    assert all(line["sampler_gap"] < 1e-4 for line in commands.metrics())
    before, after = (load_file(f"{each}/model.safetensors") for each in ("chat", "run/model"))
    assert not any(before[name].equal(after[name]) for name in before)
    return samples()


@pytest.mark.parametrize(
    ("framework", "agent"), [pytest.param(*key, marks=needs(key[0])) for key in SCRIPTS]
)
def test_a_quick_start_agent_trains(framework, agent, monkeypatch):
    speak(monkeypatch, about_weather(*SCRIPTS[framework, agent]))
    found = trained(agent=f"{HERE}/with_{framework.replace('-', '_')}.py:{agent}")
    assert {sample["reward"] for sample in found} == {0, 1}
    for sample in found:
        sky = SKIES[re.search(r"(\w+)\?", sample["prompt"])[1]]
        assert sample["reward"] == (sky in json.dumps(sample["messages"][-1]))


@needs("verifiers")
def test_the_recipe_for_verifiers_keeps_the_rubrics_parts(monkeypatch):
    page = (ROOT / "docs/frameworks.md").read_text(encoding="utf-8")
    Path("recipe.py").write_text(re.search(r"## verifiers.*?```python\n(.*?)```", page, re.S)[1])
    monkeypatch.syspath_prepend(HERE)
    monkeypatch.setenv("PYTHONPATH", str(HERE), prepend=os.pathsep)  # for the tool's server
    rows = runpy.run_path("recipe.py")["ROWS"]
    write_jsonl(Path("train.jsonl"), rows[:2])
    write_jsonl(Path("held_out.jsonl"), rows[2:])
    speak(monkeypatch, about_weather(native, str))
    found = trained(agent="recipe.py:play")
    assert {(s["prompt"][-5:-1], s["completion"], s["reward"]) for s in found} == {
        ("Oslo", "cloudy", 1),
        ("Oslo", "sunny", 0.25),
        ("Lima", "sunny", 1.25),
        ("Lima", "cloudy", 0),
    }
    for line in commands.metrics():
        assert line["reward"] == pytest.approx(line["reward/right"] + line["reward/brief"])


@needs("openai-agents")
def test_the_example_uses_its_mcp_server_and_stops_without_it(monkeypatch):
    folder = ROOT / "examples/prices"
    shop = runpy.run_path(folder / "shop.py")
    rows = [{"prompt": f"{n}?", "answer": shop["price_of"]("lamp")[0]} for n in range(4)]
    write_jsonl(Path("train.jsonl"), rows[:2])
    write_jsonl(Path("held_out.jsonl"), rows[2:])

    def script(context, rng):
        found = re.search(r"t:.*?(\d+ [A-Z]{3})", context)
        return (found[1], "No.")[rng.integers(2)] if found else call("get_price", item="lamp")

    speak(monkeypatch, script)
    agent = f"{folder}/agent.py:play"
    with subprocess.Popen([sys.executable, folder / "server.py"]) as server:
        try:
            while not any(
                c.status == "LISTEN" for c in psutil.Process(server.pid).net_connections()
            ):
                assert server.poll() is None, "its port is in use"
                time.sleep(0.1)
            assert {sample["reward"] for sample in trained(agent=agent)} == {0, 1}
        finally:
            server.kill()
    result = commands.invoke("train", **SETTINGS | {"agent": agent, "out": "alone"})
    assert result.exit_code
    assert "127.0.0.1:8765" in result.stderr
