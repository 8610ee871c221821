import json
from pathlib import Path

import pytest
import torch

import grpo
import scripted
from commands import USUAL, metrics, outcome
from grpo.records import episodes_of
from grpo.run.job import make_job, training_task
from grpo.run.setup import load
from grpo.utils.display import Display
from grpo.utils.distributed import World
from tiny import read_jsonl, tiny_model, tiny_tokenizer

pytestmark = pytest.mark.usefixtures("workplace")
ROWS = [{"prompt": f"{n}?", "answer": "abc", "shown": "abc" if n % 4 else " "} for n in range(200)]
WARM = USUAL | {"data": ROWS, "reward": "exact", "warm_start_column": "shown", "steps": 2}


@pytest.mark.parametrize("rank", [None, 4])
def test_it_gives_a_signal_and_becomes_the_reference_and_its_gain_is_told_apart(rank):
    settings = WARM | {"warm_start_steps": 12, "warm_start_lr": 1e-2, "lora_rank": rank}
    result = grpo.train(**settings)
    found = json.loads(Path("run/eval.json").read_text())
    assert (found["before"], found["after"], found["verdict"]) == (0, 1, "better")
    assert (found["warm_start"]["verdict"], found["grpo"]["before"]) == ("better", 1)
    assert "GRPO then took it from 1.000 to 1.000" in str(result)
    assert metrics()[0]["kl"] < 1e-9

    def fails(completions, trainer_state):
        return [1 / (len(completions) != 32)] * len(completions)

    fails.__name__ = "exact"
    with pytest.raises(grpo.UserError, match="ZeroDivision"):  # in step 1: the warm start is kept
        grpo.train(**settings | {"out": "stopped", "reward": fails})
    assert Path("stopped/checkpoint/step-0/tensors.safetensors").exists()


def test_a_run_that_stops_right_after_it_resumes_exactly():
    def reward(completions):
        if stops and len(completions) == 32:
            raise KeyboardInterrupt
        return list(map(len, completions))

    settings, stops = WARM | {"reward": reward, "lr": 1e-3}, False
    grpo.train(**settings | {"out": "whole"})
    stops = True
    with pytest.raises(KeyboardInterrupt):
        grpo.train(**settings)
    stops = False
    grpo.train(**settings, resume=True)
    assert outcome("run") == outcome("whole")


def test_its_loss_and_gradient_are_transformers_cross_entropy_on_the_replies():
    rows = [{"prompt": "1?", "answer": "a"}, {"prompt": "22+", "answer": "bcd 4"}]
    own = {"data": rows, "eval_data": ROWS[:1], "warm_start_column": "answer", "steps": 1}
    grpo.train(**WARM | own)
    model, tokenizer, total = tiny_model(), tiny_tokenizer(), 0
    for row in rows:
        prompt = tokenizer.encode(f"u:{row['prompt']}</s>a:".replace("u", "<unk>"))
        reply = tokenizer.encode(f"{row['answer']}</s>", add_special_tokens=False)
        labels = torch.tensor([[-100] * len(prompt) + reply])
        total += model(torch.tensor([prompt + reply]), labels=labels).loss * len(reply) / 8
    total.backward()
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters()])
    (line,) = read_jsonl(Path("run/warm_start.jsonl"))
    assert (line["loss"], line["grad_norm"]) == pytest.approx((total.item(), norm.item()), rel=1e-4)


def add(a: int) -> int:
    """Add one.

    Args:
        a: A number.
    """
    return a + 1


def demonstration(cell, **settings):
    scripted.save_chat_model()
    rows = {"data": [{"prompt": "1?", "shown": cell}], "eval_data": [{"prompt": "2?"}]}
    job = make_job(
        scripted.SETTINGS | rows | {"reward": "json", "warm_start_column": "shown"} | settings
    )
    (episode,) = episodes_of(load(job, training_task(job), Display(), World()).demonstrations)
    return episode.turns


CALL = {"type": "function", "id": "x", "function": {"name": "add", "arguments": '{"a": 1}'}}
EPISODE = [
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "content": "2<|end|>"},
    {"role": "assistant", "content": "2", "tool_calls": None},
]


@pytest.mark.parametrize(
    "cell", [EPISODE, json.dumps(EPISODE), [{"role": "user", "content": "1?"}, *EPISODE]]
)
def test_an_episode_teaches_its_calls_and_replies_and_not_the_tool_s_results(cell):
    first, second = demonstration(cell, tools=[add])
    text = scripted.TOKENIZER.decode
    assert text(first.context_ids) == "[add]<|end|>\n<|user|>1?<|end|>\n<|assistant|>"
    call = '<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call><|end|>'
    assert (text(first.sampled_ids), text(second.sampled_ids)) == (call, "2<|end|>")
    assert second.context_ids[: len(first.input_ids)] == first.input_ids
    assert second.context_ids.count(first.sampled_ids[-1]) == 4  # the result forged none


@pytest.mark.parametrize(
    ("cell", "words"),
    [
        (None, "empty in every"),
        ({"a": 1}, "must be text"),
        ([{"role": "user", "content": "?"}], "no message from the assistant"),
        (EPISODE, "Add --tool"),
        ("a" * 3000, "context has 2048"),
    ],
)
def test_a_demonstration_that_cannot_be_learned_is_refused(cell, words):
    with pytest.raises(grpo.UserError, match=words):
        demonstration(cell)


def test_doctor_suggests_it_when_every_group_ties():
    tied = grpo.doctor(**WARM | {"warm_start_column": None})
    assert not tied.can_learn
    assert "--warm-start-column" in str(tied)
    assert "only if the warm start gives it one" in str(grpo.doctor(**WARM))
    assert not grpo.doctor(**WARM | {"reward": "rewards.py:unscored"}).can_learn


def test_a_whole_number_that_pandas_made_a_float_is_learned_as_written():
    (turn,) = demonstration(7.0)
    assert scripted.TOKENIZER.decode(turn.sampled_ids) == "7<|end|>"
