"""What each technique of the fast path saves, found by switching it off.

A technique belongs to one phase. That phase runs with and without it, in turns and on the same
inputs, so that a noisy machine slows both alike. Peak memory is read from Linux's /proc.
"""

import argparse
import ctypes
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

from grpo.utils.allocator import tune_allocator

tune_allocator()  # before torch is imported

import numpy as np  # noqa: E402
import torch  # noqa: E402

from grpo.inference import cache, decoder, linears, running  # noqa: E402
from grpo.inference import fast as sampling  # noqa: E402
from grpo.models import amx, kernels, working  # noqa: E402
from grpo.ops import attention  # noqa: E402
from grpo.ops import fast as scoring  # noqa: E402
from grpo.run.loop import sample_groups, train_step  # noqa: E402
from grpo.trainer import learner as learning  # noqa: E402
from trainers import Case, load_grpo  # noqa: E402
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


def no_branches(parents: Any, tokens: Any) -> tuple[Any, Any]:
    return np.arange(len(parents)), np.arange(len(parents))


def separate_gathers(whole: Any, places: list[Any]) -> list[Any]:
    return [whole.index_select(0, rows) for rows in places]


def no_merging() -> AbstractContextManager[Any]:
    own = linears.Linears._is_copied
    return patch.object(
        linears.Linears, "_is_copied", lambda self, x: x not in self._adapted and own(self, x)
    )


# phase -> technique -> what switches it off
TECHNIQUES: dict[str, dict[str, Switch]] = {
    "sampling": {
        "equal rows": off(running, "_branches", no_branches),
        "finished rows": off(sampling, "STATIC_DEVICES", ("cpu",)),  # with equal rows off too
        "whole tree": off(cache, "WHOLE_TREE_WIDTHS", 0),
        "kernels": off(kernels, "work", lambda *_: False),
        "Llama block": off(decoder, "fits", lambda *_: False),
        "AMX": off(amx, "works", lambda *_: False),
        "block in C": off(decoder, "_is_native", lambda _: False),
        "prepacking": off(linears, "packing_works", lambda _: False),
        "merged adapter": no_merging,
    },
    "gradient": {
        "kernels": off(kernels, "work", lambda *_: False),
        "AMX": off(amx, "works", lambda *_: False),
        "working copies": off(
            working.WorkingCopies, "get", lambda _, __, make: torch.no_grad()(make)()
        ),
        "attention blocks": off(attention, "BLOCK_NODES", 2**20),
        "small blocks": off(attention, "SMALL_BLOCK_SCORES", 0),
        "one gather": off(attention.GatherRows, "apply", separate_gathers),
        "recomputation": off(scoring, "recomputing", nullcontext),
        "chunked logits": off(scoring, "chunk_rows", lambda _: 2**20),
        "kept chunks": off(scoring, "KEPT_CHUNKS", 0),
        "zero advantages": off(learning, "_has_gradient_without_advantage", lambda _: True),
    },
}


def measured(work: Callable[[], Any], switch: Switch) -> tuple[float, float]:
    """(seconds, peak resident bytes)"""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    with switch():
        start = time.perf_counter()
        work()
        seconds = time.perf_counter() - start
    (peak,) = re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())
    return seconds, 1024.0 * int(peak)


def compare(name: str, wanted: list[str] | None, rounds: int, precision: str) -> None:
    model, workload = CASES[name]
    setup = load_grpo(Case("grpo", name, model, "cpu", precision), workload)
    learner = setup.make_learner()
    for _ in range(2):  # the first step makes the optimiser's state, and the second is timed
        result = train_step(setup, learner, 1, 0, [workload.lr])
    other_seconds = sum(
        setup.stopwatch.metrics()[f"{p}_seconds"] for p in ("reference", "optimizer")
    )

    batch = learner.prepare(result.rollouts.kept, setup.method.objective)

    def gradient() -> None:
        learner.forward_backward(batch, result.advantages.ravel())
        learner.optimizer.zero_grad()

    work = {"sampling": partial(sample_groups, setup, 1, 0), "gradient": gradient}
    found: dict[tuple[str, str], list[tuple[float, float]]] = {}
    for _ in range(rounds):
        for phase, switches in TECHNIQUES.items():
            for technique, switch in ({"": nullcontext} | switches).items():
                if not (technique and wanted) or technique in wanted:
                    found.setdefault((phase, technique), []).append(measured(work[phase], switch))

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
