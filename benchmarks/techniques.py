"""What each technique of the fast path saves, found by switching it off.

A technique belongs to one phase. That phase runs with and without it, in turns and on the same
inputs, so that a noisy machine slows both alike. Peak memory is read from Linux's /proc.
"""

import argparse
import ctypes
import inspect
import re
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

from grpo.utils.process import tune_allocator

tune_allocator()  # before torch is imported

import torch  # noqa: E402

from grpo.inference.runner import PagedDecoding  # noqa: E402
from grpo.models.policy import WeightCache  # noqa: E402
from grpo.ops import BACKENDS, attention, forward  # noqa: E402
from grpo.ops.backend import Backend  # noqa: E402
from grpo.ops.cpu import backend as cpu  # noqa: E402
from grpo.ops.cpu.amx import AmxBackend  # noqa: E402
from grpo.ops.linear import Linears  # noqa: E402
from grpo.run.loop import Trainer  # noqa: E402
from grpo.trainer import learner as learning  # noqa: E402
from grpo.trainer import logprobs  # noqa: E402
from trainers import Case, load_grpo, on_path  # noqa: E402
from workloads import MODEL, WORKLOADS, Workload  # noqa: E402

Switch = Callable[[], AbstractContextManager[Any]]
SHORT, LEARN = WORKLOADS["short"], WORKLOADS["learn"]
CASES: dict[str, tuple[str, Workload]] = {
    **{name: (MODEL, WORKLOADS[name]) for name in ("short", "long", "learn")},
    "lora": (MODEL, replace(LEARN, lora_rank=16)),
    "uneven": (MODEL, replace(LEARN, max_new_tokens=128)),
    "tools": (WORKLOADS["tools"].model, WORKLOADS["tools"]),
    "wide": ("random-8m", replace(SHORT, prompts_per_step=20)),
}


def off(owner: Any, name: str, value: Any) -> Switch:
    return partial(patch.object, owner, name, value)


def extra_rows(finished_too: bool) -> Switch:
    """Decode a row for each running request, or for the most that have run at once."""
    own = PagedDecoding._decode

    def decode(self: Any, chunks: list[Any]) -> Any:
        before = getattr(self, "rows", 0) if finished_too else 0
        self.rows = max(before, len(self._scheduler._running))
        return own(self, chunks + chunks[:1] * (self.rows - len(chunks)))

    return off(PagedDecoding, "_decode", decode)


def no_kernels() -> AbstractContextManager[Any]:
    """All but those for AMX."""
    names = (
        "has_kernels",
        "paged_attention",
        "softmax_back",
        "add",
        "rms_norm",
        "rotate",
        "silu_gated",
    )
    inherited = {name: inspect.getattr_static(cpu.CpuBackend, name) for name in names}
    return patch.multiple(cpu.KernelBackend, **inherited)


def without_amx(device: torch.device, dtype: torch.dtype) -> Backend:
    others = [kind for kind in BACKENDS if kind is not AmxBackend]
    return next(kind(device, dtype) for kind in others if kind.is_available(device, dtype))


def separate_gathers(whole: Any, indices: list[Any]) -> list[Any]:
    return [whole.index_select(0, rows) for rows in indices]


def no_merging() -> AbstractContextManager[Any]:
    own = Linears._is_copied
    return patch.object(
        Linears, "_is_copied", lambda self, x: x not in self._adapted and own(self, x)
    )


# phase -> technique -> what switches it off
TECHNIQUES: dict[str, dict[str, Switch]] = {
    "sampling": {
        "equal rows": extra_rows(finished_too=False),
        "finished rows": extra_rows(finished_too=True),  # with equal rows off too
        "kernels": no_kernels,
        "Llama block": off(forward, "_llama_layers", lambda *_: []),
        "AMX": off(forward, "backend_for", without_amx),
        "block in C": off(AmxBackend, "fused_blocks", Backend.fused_blocks),
        "prepacking": off(cpu, "packing_works", lambda _: False),
        "panels": off(cpu.KernelBackend, "has_panels", False),
        "merged adapter": no_merging,
    },
    "gradient": {
        "kernels": no_kernels,
        "AMX": off(forward, "backend_for", without_amx),
        "weight cache": off(WeightCache, "get", lambda _, __, make: torch.no_grad()(make)()),
        "attention blocks": off(Backend, "least_block", 2**20),
        "small blocks": off(cpu, "SMALL_BLOCK_SCORES", 0),
        "one gather": off(attention.GatherRows, "apply", separate_gathers),
        "recomputation": off(forward, "recomputing", nullcontext),
        "chunked logits": off(logprobs, "LEAST_CHUNK_ROWS", 2**20),
        "kept chunks": off(logprobs, "KEPT_CHUNKS", 0),
        "zero advantages": off(learning, "_has_gradient_without_advantage", lambda _: True),
    },
}


def measured(work: Callable[[], Any]) -> tuple[float, float]:
    """(seconds, peak resident bytes)"""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    start = time.perf_counter()
    work()
    seconds = time.perf_counter() - start
    (peak,) = re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())
    return seconds, 1024.0 * int(peak)


def compare(name: str, wanted: list[str] | None, rounds: int, precision: str) -> None:
    model, workload = CASES[name]
    setup = load_grpo(Case("grpo", name, model, "cpu", precision), workload)
    trainer = Trainer(setup)
    learner, policy = trainer.learner, setup.policy
    for _ in range(2):  # the first step makes the optimiser's state, and the second is timed
        result = trainer.train_step([workload.lr])
        setup.interrupts.release()
    other_seconds = sum(result.seconds[f"{p}_seconds"] for p in ("reference", "optimizer"))
    batch = learner.prepare(result.rollouts.kept, setup.method.objective, trainer.step - 1)
    token_budget = learner._logprobs.token_budget

    def rebuild() -> None:
        """These parts choose their backend and their blocks when they are made."""
        learner.weights_change()
        trainer.collector = on_path(setup, setup.path).collector
        learner._logprobs = setup.path.logprobs(policy)
        learner._logprobs.token_budget = token_budget  # so that the micro-batches stay the same
        trainer.collector.engine.runner.begin()  # which fills the weight cache

    def sampling() -> None:
        learner.weights_change()  # in a step, it is sampling that fills the weight cache
        trainer.sample_groups()

    def gradient() -> None:
        learner.forward_backward(batch, result.advantages.ravel())
        learner.optimizer.zero_grad()

    work = {"sampling": sampling, "gradient": gradient}
    found: dict[tuple[str, str], list[tuple[float, float]]] = {}
    for _ in range(rounds):
        for phase, switches in TECHNIQUES.items():
            for technique, switch in ({"": nullcontext} | switches).items():
                if not (technique and wanted) or technique in wanted:
                    with switch():
                        rebuild()
                        found.setdefault((phase, technique), []).append(measured(work[phase]))

    medians = {
        key: [median(each) for each in zip(*runs, strict=True)] for key, runs in found.items()
    }
    step = other_seconds + sum(medians[phase, ""][0] for phase in work)
    peak = max(medians[phase, ""][1] for phase in work)
    print(f"{name}: {step:.1f} s for a step, {peak / 1e9:.2f} GB. Without each technique:")
    for (phase, technique), (seconds, size) in medians.items():
        if technique:
            more_time, more_memory = (
                (seconds - medians[phase, ""][0]) / step,
                max(size / peak - 1, 0),
            )
            print(
                f"  {phase:9} {technique:18} time {more_time:+4.0%}  memory {more_memory:+4.0%}",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = [name for switches in TECHNIQUES.values() for name in switches]
    parser.add_argument("--workload", action="append", choices=CASES, help="default: all")
    parser.add_argument("--technique", action="append", choices=names, help="default: all")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--precision", default="float32", choices=("float32", "bfloat16"))
    options = parser.parse_args()
    for name in options.workload or CASES:
        compare(name, options.technique, options.rounds, options.precision)


if __name__ == "__main__":
    main()
