"""Chat templates and held-out rows, through `grpo.train` and `grpo.evaluate`."""

import json
from datetime import datetime, timedelta
from itertools import pairwise
from pathlib import Path

import pytest
import torch

import grpo
from grpo.inference.engine import LocalEngine
from grpo.rollout.collector import Collector
from grpo.run import setup
from grpo.utils.distributed import World
from tiny import RESPONSE_TEMPLATE, TURNS, chat_tokenizer, read_jsonl, tiny_model

ROWS = [{"prompt": [{"role": "user", "content": f"{n}?"}], "answer": 7} for n in range(4)]
SCRIPT = "<|assistant|><|think|>not 3<|done|>7<|end|><|user|>9</s>"


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save_reciter(template=TURNS, **settings):
    """A model that follows each token of SCRIPT with the next."""
    tokenizer = chat_tokenizer(template, **settings)
    model = tiny_model("qwen2", vocab_size=len(tokenizer), num_hidden_layers=1)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.fill_("norm" in name)
        for place, (token, following) in enumerate(pairwise(tokenizer.encode(SCRIPT))):
            model.model.embed_tokens.weight[token, place] = 1
            model.lm_head.weight[following, place] = 5
    model.save_pretrained("reciter")
    return tokenizer


def train(tokenizer, **settings):
    usual = {"model": "./reciter", "data": ROWS, "out": "run", "steps": 1, "max_new_tokens": 16}
    small = {"prompts_per_step": 1, "group_size": 2, "device": "cpu", "precision": "float32"}
    return grpo.train(tokenizer=tokenizer, **usual | small | settings)


def spy(seen):
    def reward(completions, completion_ids):
        seen.extend(zip(completions, completion_ids, strict=True))
        return [0] * len(completions)

    return reward


def test_an_answer_ends_with_its_turn_and_the_reward_gets_it_parsed():
    tokenizer, seen = save_reciter(response_template=RESPONSE_TEMPLATE), []
    assert train(tokenizer, reward=["number", spy(seen)]).before == 1
    ids = tokenizer.encode("<|think|>not 3<|done|>7<|end|>")
    reply = {"role": "assistant", "reasoning_content": "not 3", "content": "7"}
    assert seen[:4] == [([reply], ids)] * 4
    assert read_jsonl(Path("run/metrics.jsonl"))[0]["trained_tokens"] == 2 * len(ids)
    assert read_jsonl(Path("run/samples.jsonl"))[0]["messages"] == [reply]
    saved = json.loads(Path("run/model/generation_config.json").read_text())
    assert saved["eos_token_id"] == [tokenizer.eos_token_id, ids[-1]]


def test_an_answer_ends_with_a_special_token_that_is_given_as_a_stop():
    seen = []
    train(save_reciter(), reward=spy(seen), stop="<|done|>")
    assert {(reply["content"], len(ids)) for (reply,), ids in seen} == {("<|think|>not 3", 7)}


@pytest.mark.parametrize(("most", "reward"), [(5, 0), (16, 1)])
def test_an_evaluation_knows_that_the_template_opened_the_thought(most, reward):
    template = TURNS.replace("<|assistant|>{% endif", "<|assistant|><|think|>{% endif")
    tokenizer = save_reciter(template, response_template=RESPONSE_TEMPLATE)
    rows = [row | {"answer": 7 if reward else 3} for row in ROWS]  # it thinks "not 3", and says 7
    settings = {"data": rows, "max_new_tokens": most, "reward": "number"}
    assert grpo.evaluate(model="reciter", tokenizer=tokenizer, **settings).reward == reward


def test_a_dated_template_resumes_the_next_day_with_its_options(monkeypatch):
    class Tomorrow(datetime):
        @classmethod
        def now(cls):
            return datetime.now() + timedelta(days=1)

    tokenizer = save_reciter("{{ strftime_now('%d %b %Y') }}{{ style['a-b'] + 1 }}" + TURNS)
    train(tokenizer, chat_template_kwargs={"style": {"a-b": 1}})
    monkeypatch.setattr(setup, "datetime", Tomorrow)
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", Tomorrow)
    train(tokenizer, resume=True, steps=2)
    with pytest.raises(grpo.UserError, match=r"chat_template_kwargs.* was"):
        train(tokenizer, resume=True, steps=3, chat_template_kwargs={"style": 2})


@pytest.mark.parametrize("value", [{1, 2}, [None], datetime(2031, 3, 4)])
def test_an_option_that_cannot_be_stored_or_rendered_is_refused(value):
    with pytest.raises(grpo.UserError, match="chat_template_kwargs"):
        train(None, chat_template_kwargs={"a": value})


def test_every_process_takes_the_time_of_the_first(monkeypatch):
    time, on_rank_zero = datetime(2031, 3, 4), World.on_rank_zero

    def from_leader(world, work):
        return time if work == datetime.now else on_rank_zero(world, work)

    monkeypatch.setattr(World, "on_rank_zero", from_leader)
    train(save_reciter("{{ strftime_now('%Y') }}" + TURNS))
    progress = json.loads(Path("run/checkpoint/step-1/progress.json").read_text())
    assert progress["origin"]["template_time"] == time.isoformat()


def test_repeated_rows_are_sampled_once_and_mentioned(monkeypatch, capsys):
    counts, collect, generate = [], Collector.collect, LocalEngine.generate

    def counted(engine, request):
        if request.params.stop_token_ids:  # not the self-test
            counts[-1] += 1
        return generate(engine, request)

    monkeypatch.setattr(Collector, "collect", lambda *given: counts.append(0) or collect(*given))
    monkeypatch.setattr(LocalEngine, "generate", counted)
    tokenizer = save_reciter(response_template=RESPONSE_TEMPLATE)
    rows = [*ROWS[:2] * 100, ROWS[0] | {"answer": 8}]
    result = grpo.evaluate(model="reciter", tokenizer=tokenizer, data=rows, group_size=3)
    assert sorted(counts) == [2, 6]
    assert (result.rows, result.reward, result.sampled_reward) == (3, 0.75, 0.75)
    assert "201 rows to evaluate on have repeats" in capsys.readouterr().err
    train(tokenizer, eval_data=rows)
    train(tokenizer, eval_data=rows, resume=True, steps=2)
    assert counts[2:] == [2] * 5


@pytest.mark.parametrize("given", ["old", "old/checkpoint", "old/checkpoint/step-1"])
def test_a_run_folder_as_the_model_names_its_model_subfolder(given):
    Path("old/checkpoint/step-1").mkdir(parents=True)
    Path("old/run.json").write_text("{}")
    with pytest.raises(grpo.UserError, match=r"old is a run directory.*no model/ subfolder yet"):
        train(None, model=given)
    Path("old/model").mkdir()
    with pytest.raises(grpo.UserError, match=r"old is a run directory.*old/model"):
        train(None, model=given)


def test_a_run_that_began_in_format_2_resumes_by_that_formats_rules(monkeypatch):
    """Its prompts have no tools, its answers run on unparsed, and it keeps repeated rows."""
    tokenizer, seen = save_reciter("{{ tools or '' }}" + TURNS), []
    settings = {"eval_data": [ROWS[0] | {"tools": [{"name": "f"}]}] * 2, "reward": spy(seen)}
    with monkeypatch.context() as earlier:
        earlier.setattr("grpo.chat.renderer.row_options", lambda row: {})
        earlier.setattr("grpo.run.prompts.Renderer.end_of_turn_ids", lambda *_: set())
        earlier.setattr("grpo.run.prompts.distinct_rows", list)
        train(tokenizer, **settings)
    progress = json.loads((file := Path("run/checkpoint/step-1/progress.json")).read_text())
    del progress["origin"]["conventions"], progress["log_checksums"]
    file.write_text(json.dumps(progress))
    file.with_name("checksums.json").unlink()
    tokenizer.response_template = RESPONSE_TEMPLATE
    seen.clear()
    for steps in (2, 3):
        train(tokenizer, resume=True, steps=steps, **settings)
    assert {reply["content"] for (reply,), _ in seen} == {"not 379"}
