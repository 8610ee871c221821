"""The same run from Python."""

import json
import multiprocessing
import random
import signal
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import datasets
import numpy as np
import peft
import pytest
import torch

import grpo
from commands import USUAL, invoke, metrics, outcome, train
from grpo.models.policy import PolicyModel
from tiny import read_jsonl, tiny_model, tiny_tokenizer

pytestmark = pytest.mark.usefixtures("workplace")
ROWS = [{"prompt": f"{n}?", "answer": n} for n in range(300)]


def digits(completions):
    return [sum(c.isdigit() for c in text) / 4 for text in completions]


@pytest.mark.parametrize("rows", [list, tuple, datasets.Dataset.from_list])
def test_objects_give_the_command_lines_run(rows, capsys):
    printed = train(lr=1e-2, method="gspo", out="cli").stdout
    model = tiny_model().train()
    objects = {"model": model, "tokenizer": tiny_tokenizer(), "data": rows(ROWS), "reward": digits}
    plain = {"out": Path("run"), "steps": np.int64(3), "objective": grpo.Objective.preset("gspo")}
    random.seed(1)
    with torch.no_grad():
        result = grpo.train(**USUAL | objects | plain, lr=1e-2)
    assert random.random() == random.Random(1).random()
    for name, content in outcome("run").items():  # the rest say how the inputs were given
        if name.endswith((".jsonl", "eval.json", ".safetensors")) and "reference" not in name:
            assert content == outcome("cli")[name]
    assert not model.lm_head.weight.equal(tiny_model().lm_head.weight)
    stored = json.loads((result.folder / "eval.json").read_text())
    assert [result.after, result.verdict] == [stored["after"], stored["verdict"]]
    assert str(result).split("Run directory")[0] == printed.split("Run directory")[0]
    assert not capsys.readouterr().out


def test_it_runs_outside_the_main_thread():
    with ThreadPoolExecutor() as pool:
        pool.submit(grpo.train, **USUAL).result()
    assert len(metrics()) == 3


def test_an_adapter_is_trained_saved_and_continued():
    settings = USUAL | {"lr": 1e-2, "reward": digits, "steps": 15}
    first = grpo.train(**settings, lora_rank=4, gradient_checkpointing=True)
    assert first.verdict == "better"
    loaded = peft.AutoPeftModelForCausalLM.from_pretrained("run/model")
    second = grpo.train(**settings | {"model": loaded, "out": "more", "steps": 2})
    assert second.before == first.after
    assert metrics("more")[0]["kl"] < 1e-10


def test_doctor_and_evaluate_leave_a_model_object_as_it_is():
    model = tiny_model().bfloat16().train().requires_grad_(False)
    names = list(model.state_dict())
    settings = USUAL | {"model": model, "tokenizer": tiny_tokenizer()}
    assert grpo.doctor(**settings, lora_rank=2).can_learn
    assert grpo.evaluate(**settings | {"out": None}).rows == 300
    assert (list(model.state_dict()), model.dtype, model.training) == (names, torch.bfloat16, True)
    assert not any(weight.requires_grad for weight in model.parameters())


def test_a_reward_on_a_schedule_does_not_pass_for_learning():
    def rising(completions, trainer_state):
        return [reward + trainer_state.global_step for reward in digits(completions)]

    result = grpo.train(**USUAL | {"reward": rising, "lr": 0, "eval_every": 1})
    assert metrics()[-1]["reward"] >= 2
    assert result.before == result.after
    assert {line["reward"] for line in read_jsonl(Path("run/eval_steps.jsonl"))} == {result.before}


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_reward_can_terminate_the_processes_that_it_forks():
    def sandboxed(completions):
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[30])
        child.start()
        child.terminate()
        child.join()
        return [child.exitcode] * len(completions)

    assert grpo.train(**USUAL | {"reward": sandboxed, "steps": 1}).after == -signal.SIGTERM


def test_logged_values_are_valid_json():
    def logging(completions, log_extra):
        log_extra("gap", [float("nan")] * len(completions))
        log_extra("tensor", torch.ones(len(completions)))
        return digits(completions)

    grpo.train(**USUAL | {"reward": logging, "steps": 1})
    sample = read_jsonl(Path("run/samples.jsonl"))[0]
    assert (sample["logged/gap"], sample["logged/tensor"]) == (None, 1)


def test_a_stored_beta_or_lr_that_outlives_its_reason_is_pointed_out():
    train(steps=1, lr=1e-3)
    again = {"config": "run/config.toml", "steps": 1}
    printed = invoke("train", **again, out="changed", method="dapo", lora_rank=2).stderr
    assert "beta is still that file's 0.04. For the usual value, pass --beta 0." in printed
    assert "pass --lr 5e-05" in printed
    assert "is still" not in invoke("train", **again, out="given", method="dapo", beta=0.1).stderr


def test_the_system_prompt_and_stop_strings_reach_the_model():
    train(out="plain", steps=1)
    train(system_prompt="abc", stop=["1", "2"], steps=1)
    texts = [sample["completion"] for sample in read_jsonl(Path("run/samples.jsonl"))]
    assert any(text.endswith("1") for text in texts)
    assert not any(stop in text[:-1] for text in texts for stop in "12")
    others = [sample["completion"] for sample in read_jsonl(Path("plain/samples.jsonl"))]
    assert not all(map(str.startswith, others, texts))


def test_a_tracker_gets_every_step_once_across_a_resume():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    train(log_to="tensorboard", steps=2)
    invoke("train", out="run", resume=True, steps=4)
    logged = EventAccumulator("run/tensorboard").Reload().Scalars("reward")
    assert [event.value for event in logged] == [line["reward"] for line in metrics()]


def test_the_report_command_compares_runs():
    train()
    train(out="other", method="sapo")
    assert invoke("report", "run", "other").stdout == "report.html\n"
    assert "sapo" in Path("report.html").read_text()
    assert "is not a run directory" in invoke("report", "tiny").stderr


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"step": 3}, "is no setting"),
        ({"clip_high": 0.3}, "belongs in the objective"),
        ({"model": torch.nn.Linear(1, 1), "tokenizer": "tiny"}, "not a causal language model"),
        ({"model": tiny_model()}, "Pass this model's tokenizer"),
        ({"model": tiny_model(vocab_size=8), "tokenizer": "tiny"}, "the model knows only 8"),
        ({"data": [{"question": "1"}]}, "no column 'prompt'"),
        ({"reward": lambda completions: [1.0]}, "returned a list of 1 for 30"),
        ({"objective": grpo.Objective(), "method": "dapo"}, "An Objective is a whole method"),
    ],
)
def test_bad_input_raises_one_kind_of_error_and_leaves_nothing(settings, words):
    with pytest.raises(grpo.UserError, match=words):
        grpo.train(**USUAL | settings)
    assert not Path("run").exists()


def test_a_run_gives_kept_memory_back_as_it_goes(monkeypatch):
    trims = []
    monkeypatch.setattr("grpo.utils.process.trim_heap", lambda: trims.append(1))
    objects = {"model": tiny_model(), "tokenizer": tiny_tokenizer(), "data": ROWS, "reward": digits}
    grpo.train(**USUAL | objects | {"steps": 9})
    assert len(trims) == 2


def raises_at_step_2(completions, trainer_state):
    return [len(text) / (1 - trainer_state.global_step) for text in completions]


async def raises_later(completions, trainer_state):
    return raises_at_step_2(completions, trainer_state)


def interrupt(metrics):
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    "fault",
    [
        {"reward": raises_at_step_2},
        {"reward": raises_later, "lora_rank": 2},
        {"callbacks": interrupt},
        {"max_new_tokens": 100_000},
    ],
)
def test_a_run_that_raises_leaves_no_model_behind_even_if_its_error_is_kept(fault, monkeypatch):
    weights, own = [], PolicyModel.__init__

    def watched(self, model, *others, **named):
        weights.extend(map(weakref.ref, model.parameters()))
        own(self, model, *others, **named)

    monkeypatch.setattr(PolicyModel, "__init__", watched)
    with pytest.raises((grpo.UserError, KeyboardInterrupt)) as kept:
        grpo.train(**USUAL | fault)
    assert weights
    assert sum(weight() is not None for weight in weights) == 0
    assert kept.value.__traceback__
