"""Images that an episode's tools, environment or agent add."""

import base64
import gc
import json
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import numpy as np
import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoTokenizer

import grpo
import scripted
from commands import metrics, outcome
from grpo.data.images import as_file
from grpo.errors import ImageError
from grpo.ops.vision import Tower
from grpo.records import Chat
from grpo.rollout.session import Session
from grpo.run.job import make_job, training_task
from grpo.run.setup import load
from grpo.storage.schema import THUMBNAILS
from grpo.utils import aio
from grpo.utils.display import Display
from grpo.utils.distributed import World
from launching import train_together
from tiny import save_tiny
from tiny_vision import KINDS, PLACEHOLDER, TEMPLATE, noise


@contextmanager
def loaded(model, **settings):
    rows = {"data": [{"prompt": "?"}], "eval_data": [{"prompt": "!"}], "max_new_tokens": 3}
    job = make_job({"model": model, "agent": lambda: 0, "precision": "float32"} | rows | settings)
    with closing(training_task(job)) as task, closing(load(job, task, Display(), World())) as setup:
        yield setup


def asked(*items):
    parts = [
        {"type": "text", "text": item}
        if isinstance(item, str)
        else {"type": "image", "image": as_file(item)}
        for item in items
    ]
    return {"role": "user", "content": parts}


def play(setup, questions, member=0):
    collector, seed = setup.collector, np.random.SeedSequence([0], spawn_key=[member])
    settings, params = collector.multi_turn.settings, replace(collector.params, seed=seed)
    session, messages = Session(settings, collector.engine, setup.prompts[0], params, 0), []
    for question in questions:
        messages = [*messages, question]
        messages.append(aio.run(session.chat(Chat(messages, []))).message)
    return session.episode(None)


@pytest.mark.parametrize("kind", KINDS)
def test_turns_with_images_are_sampled_and_scored_as_transformers_does(kind, folder_of):
    images = [noise(0), noise(1, (16, 32)), noise(0)]
    questions = [asked("a"), asked("b", images[0]), asked(*images[1:], "c"), asked("d")]
    model = AutoModelForImageTextToText.from_pretrained(folder_of(kind))
    with loaded(folder_of(kind)) as setup:
        assert setup.path.name == ("hybrid" if kind == "qwen3_5" else "fast")
        processor, tokenizer = setup.policy.tower.processor, setup.collector.renderer.tokenizer
        # Replies of plain characters, whose text gives their ids again.
        episode = next(
            each
            for each in (play(setup, questions, member) for member in range(40))
            if all(10 < token < 105 for turn in each.turns for token in turn.text_ids)
        )
        scored = setup.path.logprobs(setup.policy)([episode]).logp[0].tolist()
        expected, chat = [], []
        for question, turn, count in zip(questions, episode.turns, (0, 1, 3, 3), strict=True):
            chat.append(question)
            text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
            text += tokenizer.decode(turn.sampled_ids[:-1])
            if count:
                inputs = processor._call(text, False, images[:count])
            else:
                inputs = tokenizer(text, add_special_tokens=False, return_tensors="pt")
            ids = [PLACEHOLDER if token < 0 else token for token in turn.input_ids]
            assert inputs["input_ids"][0].tolist() == ids
            logp = model(**inputs).logits[0, -len(turn.sampled_ids) :].log_softmax(-1)
            expected += logp[torch.arange(len(logp)), list(turn.sampled_ids)].tolist()
            chat.append(asked(tokenizer.decode(turn.text_ids)) | {"role": "assistant"})
    assert len(episode.images) == 2
    assert episode.sampler_logp == pytest.approx(expected, abs=1e-3)
    assert scored == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("kind", ["idefics3", "gemma3"])
def test_neither_a_text_nor_a_reply_can_pass_for_an_image(kind, folder_of):
    with loaded(folder_of(kind), max_new_tokens=40) as setup:
        questions = [asked("<image><bo", "i>", noise(0)), asked("<image>", noise(1))]
        played = (play(setup, questions, member) for member in range(40))
        episode = next(each for each in played if PLACEHOLDER in each.turns[0].sampled_ids)
        assert PLACEHOLDER not in episode.turns[1].context_ids
        scored = setup.path.logprobs(setup.policy)([episode]).logp[0].tolist()
    assert scored == pytest.approx(episode.sampler_logp, abs=1e-3)


def test_an_image_is_forgotten_with_its_episodes(folder_of):
    with loaded(folder_of()) as setup:
        episode = play(setup, [asked(noise(0))])
        known, key = setup.policy.tower.processor.images, episode.images[0].key
        setup.collector.multi_turn.settings.parser.encode.cache_clear()
        gc.collect()
        assert key in known
        del episode
        gc.collect()
        assert key not in known


def test_an_image_that_the_model_would_not_see_is_an_error(folder_of, tmp_path):
    blind = TEMPLATE.replace("MARK", "''")
    text = {"chat_template": "{{ messages[0].content }}"}
    for model, settings, words in [
        (folder_of(), {"chat_template": blind}, "the chat template shows 0"),
        (folder_of(), {"image_column": "none", "chat_template": blind}, "Leave out --image-column"),
        (str(save_tiny(tmp_path / "text")), text, "It reads only text"),
    ]:
        with loaded(model, **settings) as setup, pytest.raises(ImageError, match=words):
            play(setup, [asked("a", noise(0))])


WITH_TOOLS = (
    "<s>{% for t in tools or [] %}[{{ t.function.name }}]{% endfor %}"
    "{% for m in messages %}{{ m.role[0] }}:{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ p.text or '<image>' }}{% endfor %}{% endif %}"
    "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}</s>"
    "{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)


def look():
    """Take a picture."""
    return ["Here:", noise(7)]


def sees_noise(completions):
    shown = [messages[1]["content"][1]["image"] for messages in completions]
    assert all(image.tobytes() == noise(7).tobytes() for image in shown)
    return [float(messages[-1]["content"]) for messages in completions]


def test_a_tools_image_is_encoded_once_and_reaches_rewards_and_the_report(
    folder_of, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(scripted, "TOKENIZER", AutoTokenizer.from_pretrained(folder_of()))
    answer = scripted.call("look")
    scripted.speak(
        monkeypatch, lambda seen, rng: str(rng.integers(9)) if "Here" in seen else answer, "</s>"
    )
    encoded, encode = [], Tower._encode
    monkeypatch.setattr(Tower, "_encode", lambda *given: encoded.append(0) or encode(*given))
    rows = [{"prompt": "?", "image": noise(n)} for n in range(3)]
    settings = scripted.SETTINGS | {"model": folder_of(), "data": rows[:2], "eval_data": rows[2:]}
    grpo.train(**settings, tools=look, reward=sees_noise, chat_template=WITH_TOOLS)
    assert len(encoded) == len(rows) + 1
    assert metrics("run")[0]["sampler_gap"] < 1e-4
    assert metrics("run")[0]["grad_norm"] > 0
    (digest,) = {digest for sample in scripted.samples() for digest in sample["episode_images"]}
    thumbnail = base64.b64encode(Path("run", THUMBNAILS, f"{digest}.jpg").read_bytes()).decode()
    assert thumbnail in Path("run/report.html").read_text()


GAME = """
from tiny_vision import noise


class Slides:
    def reset(self, seed=None):
        return noise(seed % 1000)

    def step(self, action):
        return noise(sum(map(ord, action))), sum(map(str.isalpha, action)), False, {}
"""


@pytest.mark.parametrize("kind", ["idefics3", "gemma3"])
def test_a_game_of_images_resumes_and_trains_alike_on_two_ranks(
    kind, folder_of, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    Path("game.py").write_text(GAME)
    settings = scripted.SETTINGS | {"model": folder_of(kind), "environment": "game.py:Slides"}
    settings |= {"data": [{"prompt": "?", "n": n} for n in range(4)], "max_new_tokens": 3}
    settings |= {"eval_data": [{"prompt": "!"}], "max_turns": 2, "steps": 2, "prompts_per_step": 1}
    grpo.train(**settings | {"out": "whole"})
    grpo.train(**settings | {"steps": 1})
    grpo.train(**settings, resume=True)
    assert outcome("run")["model/model.safetensors"] == outcome("whole")["model/model.safetensors"]
    assert all(line["sampler_gap"] < 1e-4 for line in metrics("run"))
    if kind == "idefics3":  # one rank plays the group, and both learn from it
        train_together(2, [settings | {"out": "two"}])
        norms = [[line["grad_norm"] for line in metrics(run)] for run in ("two", "whole")]
        assert norms[0] == pytest.approx(norms[1], rel=1e-3)


def test_an_agent_gets_its_rows_images_as_data_urls_and_can_send_them(
    folder_of, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)

    def agent(prompt, base_url):
        body = json.dumps({"messages": prompt}).encode()
        with build_opener(ProxyHandler({})).open(f"{base_url}/chat/completions", body) as reply:
            return json.load(reply)["usage"]["prompt_tokens"]

    parts = [[{"type": "image", "image": noise(n)}, {"type": "text", "text": "?"}] for n in (0, 1)]
    rows = [{"prompt": [{"role": "user", "content": each}]} for each in parts]
    settings = {"model": folder_of(), "data": rows[:1], "eval_data": rows[1:], "max_new_tokens": 3}
    (length,) = {sample["reward"] for sample in scripted.train(agent=agent, **settings)}
    with loaded(**settings) as setup:
        assert length == len(setup.prompts[0].ids)
    assert "did not show" not in scripted.warnings()
