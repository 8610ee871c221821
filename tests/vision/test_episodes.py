"""Images that an episode's tools, environment or agent add."""

import gc
from contextlib import closing, contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoModelForImageTextToText

from grpo.data.images import as_file
from grpo.errors import ImageError
from grpo.records import Chat
from grpo.rollout.session import Session
from grpo.run.job import make_job, training_task
from grpo.run.setup import load
from grpo.utils import aio
from grpo.utils.display import Display
from grpo.utils.distributed import World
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
