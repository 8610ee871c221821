"""The checks that gpu.py runs. Each takes the device's name, and is smaller on a CPU."""

import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import mean, median
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor

import grpo
from gpu import Figure, Result
from grpo.inference.engine import LocalEngine
from grpo.inference.runner import PagedRunner
from grpo.models.loading import load_policy
from grpo.models.options import LoadOptions
from grpo.models.policy import PolicyModel
from grpo.ops import backend_for
from grpo.ops.attention import Attend
from grpo.ops.backend import Backend, Graphs
from grpo.ops.cuda.backend import CudaBackend
from grpo.records import Episode, Request, SamplingParams
from grpo.run.loop import Trainer
from grpo.run.self_test import describe_fallbacks
from grpo.trainer.logprobs import Logprobs, TreeLogprobs
from grpo.trainer.padded import PaddedLogprobs
from grpo.utils import aio
from grpo.utils.hardware import choose_device, choose_dtype
from models import random_model
from trainers import PHASES, Case, Step, load_grpo, peak_bytes, run_trl
from workloads import WORKLOADS, Workload, text_hash

FLOAT32_LIMIT = 1e-3  # rounding gives about 1e-5
BFLOAT16_FACTOR = 3  # times the plain path's own error in bfloat16
WINDOW = 48
LONG_BUDGET = 10**8  # bytes: so little that SDPA blocks are computed again in the backward pass
# Large weights, so that a wrong mask or position shows in the logits.
SMALL = {"initializer_range": 0.125, "tie_word_embeddings": False}
# Those of the 0.5B model, whose compiled kernels are then on the disk already.
GPU_HEADS = {"num_attention_heads": 14, "head_dim": 64}
FAMILIES: dict[str, dict[str, Any]] = {
    "usual": {},
    "window": {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1},
    "hybrid": {
        "model_type": "qwen3_5_text",
        "layer_types": ["linear_attention", "full_attention"],
        "head_dim": 64,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
    },
}


def machine(device: str) -> Result:
    if (chosen := choose_device(device)).type == "cpu":
        return Result(text="A CPU and tiny models. This tests the command, and proves no GPU.")
    card = torch.cuda.get_device_properties(chosen)
    return Result(
        text=f"{card.name}, {card.total_memory / 1e9:.0f} GB, compute capability "
        f"{card.major}.{card.minor}, CUDA {torch.version.cuda}, {psutil.cpu_count()} CPU cores"
    )


# The fast path against the plain one


class SwitchedBackend(CudaBackend):
    """CUDA's backend, with or without its graphs and FlexAttention. A CPU runs the rest of it."""

    def __init__(self, policy: PolicyModel, graphs: bool, flex: bool) -> None:
        super().__init__(policy.device, policy.dtype)
        self._graphs, self._flex = graphs, flex

    def tree_attention(self, *arguments: Any) -> Attend:
        if self._flex and self.device.type != "cuda":
            self.notes.append("FlexAttention has no backward pass on a CPU.")
        elif self._flex:
            return super().tree_attention(*arguments)
        return Backend.tree_attention(self, *arguments)

    def graphs(self) -> Graphs | None:
        if self._graphs and self.device.type != "cuda":
            self.notes.append("A CPU has no CUDA graphs.")
        elif self._graphs:
            return super().graphs()
        return None


def agreement(
    device: str,
    precision: str = "float32",
    family: str = "usual",
    base: Any = "auto",
    lora_rank: int | None = None,
    long: bool = False,
    graphs: bool = False,
    flex: bool = False,
) -> Result:
    """Sampling, log-probabilities and gradients, held to the plain path in float32."""
    options = LoadOptions(choose_device(device), getattr(torch, precision), base, lora_rank)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        tokenizer = _save_small(folder, device, **FAMILIES[family])  # nf4 needs a folder
        policy = load_policy(folder, tokenizer, options)
    if long:
        policy = replace(policy, gradient_checkpointing=True, memory_budget=LONG_BUDGET)
    backend = SwitchedBackend(policy, graphs, flex)
    runner = PagedRunner(policy, backend)
    engine, requests = LocalEngine(policy, runner), _requests(policy, long)
    # As in a second step: the graphs are captured again, and must not read the old weights.
    aio.run(engine.generate(requests[-1]))
    _nudge(policy)
    aio.run(engine.update_weights(policy.trainable().items(), 1))
    episodes = [Episode((turn,)) for turn in aio.run(aio.gather(map(engine.generate, requests)))]

    exact = replace(policy, dtype=torch.float32)
    logp, gradient = _scores(exact, PaddedLogprobs(exact), episodes)

    def errors(own_logp: Tensor, own_gradient: Tensor) -> tuple[float, float]:
        relative = (own_gradient - gradient).norm() / gradient.norm()
        return float((own_logp - logp).abs().max()), float(relative)

    most_gap = most_error = FLOAT32_LIMIT
    if policy.dtype == torch.bfloat16:
        rounding = errors(*_scores(policy, PaddedLogprobs(policy), episodes))
        most_gap, most_error = (BFLOAT16_FACTOR * each for each in rounding)
    sampled = torch.tensor([each for episode in episodes for each in episode.sampler_logp])
    figures = [Figure("sampling", float((sampled - logp).abs().max()), most_gap)]
    if family != "hybrid":  # which trains on the plain path
        fast = TreeLogprobs(policy, backend)
        gap, error = errors(*_scores(policy, fast, episodes))
        with torch.no_grad():  # as for the reference. FlexAttention has another kernel for it.
            gap = float(np.maximum(gap, errors(_scores(policy, fast, episodes)[0], gradient)[0]))
        figures += [Figure("logp", gap, most_gap), Figure("gradient", error, most_error)]
    fallbacks = list(dict.fromkeys(backend.notes))
    if runner.graphs and runner.graphs.failure:
        fallbacks.append(f"Decoding runs without CUDA graphs: {runner.graphs.failure:.300}")
    return Result(figures, fallbacks=fallbacks)


def _save_small(folder: str | Path, device: str, **changes: Any) -> Any:
    """Gives its tokenizer."""
    settings = SMALL | (GPU_HEADS if device == "cuda" else {}) | changes
    model, tokenizer = random_model("random-tiny", torch.bfloat16, "cpu", **settings)
    for part in (model, tokenizer):
        part.save_pretrained(folder)
    return tokenizer


def _requests(policy: PolicyModel, long: bool) -> list[Request]:
    """Three prompts with a common start. The answers end one by one, so the batch shrinks."""
    on_gpu, rng = policy.device.type == "cuda", np.random.default_rng(0)
    shared, group_size, answer_step = (150, 8, 3) if on_gpu else (60, 3, 1)
    if long:
        shared, group_size, answer_step = (4096, 4, 32) if on_gpu else (1100, 1, 4)
    ids = rng.integers(4, policy.text_config.vocab_size, shared + 60).tolist()
    prompts = [(*ids[:shared], *ids[shared + start :]) for start in (0, 25, 55)]
    return [
        Request(prompt, SamplingParams(4 + index * answer_step, np.random.SeedSequence(index)))
        for index, prompt in enumerate(prompts * group_size)
    ]


@torch.no_grad()
def _nudge(policy: PolicyModel) -> None:
    """It also moves biases and an adapter from 0, where they would hide an error."""
    generator = torch.Generator().manual_seed(0)
    for weight in policy.trainable().values():
        weight += 0.02 * torch.randn(weight.shape, generator=generator).to(weight)
    policy.weight_cache.clear()


def _scores(
    policy: PolicyModel, logprobs: Logprobs, episodes: list[Episode]
) -> tuple[Tensor, Tensor]:
    """(each sampled token's log-probability, the gradient of a weighted sum of them), on the CPU"""
    trained = list(policy.trainable().values())
    rows, total = {}, torch.zeros(sum(weight.numel() for weight in trained))
    for part in logprobs.split(episodes):
        logp = logprobs([episodes[index] for index in part]).logp
        for index, row in zip(part, logp, strict=True):
            rows[index] = row[: episodes[index].length].detach().cpu()
        if logp.requires_grad:
            advantages = policy.tensor(part, torch.float32).cos()
            found = torch.autograd.grad((logp.sum(dim=1) * advantages).sum(), trained)
            total += torch.cat([each.flatten() for each in found]).cpu()
    return torch.cat([rows[index] for index in sorted(rows)]), total


# Whole runs


def low_ids(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """The share of an answer's tokens that are in a quarter of the vocabulary."""
    return [mean(64 <= token < 192 for token in ids) for ids in completion_ids]


def _train(device: str, folder: str, out: str, **settings: Any) -> Any:
    rows = WORKLOADS["learn"].rows(0, 40)
    job = {"model": f"{folder}/model", "data": rows[8:], "eval_data": rows[:8], "beta": 0.01}
    return grpo.train(**job, out=f"{folder}/{out}", device=device, max_new_tokens=6, **settings)


def learning(device: str) -> Result:
    """`grpo.train`, in the precision that it chooses. The reward starts near 0.25."""
    log: list[dict[str, Any]] = []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        _save_small(f"{folder}/model", device, initializer_range=0.02)
        _train(device, folder, "run", reward=low_ids, steps=24, lr=1e-2, callbacks=[log.append])
    first, last = log[0]["reward"], mean(step["reward"] for step in log[-3:])
    chosen = choose_device(device)
    return Result(
        [Figure("short of 1 by", 1 - last, 0.3)],
        f"reward from {first:.2f} to {last:.2f}",
        list(backend_for(chosen, choose_dtype("auto", chosen)).notes),
    )


def resume(device: str) -> Result:
    """A resumed run against an unbroken one. CUDA sums in no fixed order, so they may differ."""
    settings = {"reward": text_hash, "lr": 1e-3, "precision": "float32"}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        # Without Qwen2's biases: AdamW would magnify the rounding in their tiny gradients.
        _save_small(f"{folder}/model", device, model_type="mistral")
        whole, half, resumed = (
            torch.nn.utils.parameters_to_vector(run.model.parameters()).detach()
            for run in (
                _train(device, folder, "whole", steps=4, **settings),
                _train(device, folder, "broken", steps=2, **settings),
                _train(device, folder, "broken", steps=4, resume=True, **settings),
            )
        )
    error = (resumed - whole).norm() / (whole - half).norm()
    return Result([Figure("weights", float(error), 0.02)])


# Speed


def our_speed(device: str, model: str, gigabytes: int, lora_rank: int | None = None) -> Result:
    if skip := _lack_of_memory(device, gigabytes):
        return Result(skip=skip)
    case, workload = _job("grpo", device, model, lora_rank)
    setup = load_grpo(case, workload)
    if setup.path.name != "fast":
        return Result(error=" ".join(setup.warnings))
    trainer, steps = Trainer(setup), []
    for _ in range(workload.warm_up + workload.steps):
        began = time.perf_counter()
        phases = trainer.train_step([workload.lr]).seconds
        if device == "cuda":
            torch.cuda.synchronize()
        steps.append(phases | {"seconds": time.perf_counter() - began})
        setup.interrupts.release()
    result = _timing(case, steps[workload.warm_up :])
    return replace(result, fallbacks=describe_fallbacks(setup.collector.engine))


def trl_speed(device: str, model: str, gigabytes: int, lora_rank: int | None = None) -> Result:
    if skip := _lack_of_memory(device, gigabytes):
        return Result(skip=skip)
    case, workload = _job("trl", device, model, lora_rank)
    return _timing(case, run_trl(case, workload)[workload.warm_up :])


def _job(trainer: str, device: str, model: str, lora_rank: int | None) -> tuple[Case, Workload]:
    """On a GPU, a step of `grpo train`'s default size. A random model writes up to the limit."""
    precision = str(choose_dtype("auto", choose_device(device))).removeprefix("torch.")
    workload = replace(
        WORKLOADS["short"],
        prompts_per_step=4,
        max_new_tokens=256 if device == "cuda" else 4,
        steps=2 if lora_rank else 3,
        lora_rank=lora_rank,
        trl_passes=4 if lora_rank else 2,
    )
    return Case(trainer, "short", model, device, precision), workload


def _lack_of_memory(device: str, gigabytes: int) -> str:
    if device == "cuda" and (free := torch.cuda.mem_get_info()[0] / 1e9) < gigabytes:
        return f"it needs about {gigabytes} GB, and {free:.0f} are free"
    return ""


def _timing(case: Case, steps: Sequence[Step]) -> Result:
    seconds = median(step["seconds"] for step in steps)
    phases = [f"{name} {median(step[f'{name}_seconds'] for step in steps):.2f}" for name in PHASES]
    text = f"{seconds:.2f} s a step in {case.precision} ({', '.join(phases)})"
    return Result(text=f"{text}, peak {peak_bytes(case.device) / 1e9:.1f} GB", step_seconds=seconds)
