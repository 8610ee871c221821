"""Does bfloat16 learn as fast as float32? The mean reward on `learn`, for many seeds.

On a CPU without bfloat16, the products take bfloat16 values and sum in float32, as its hardware
would. This measures learning for each step, and no times.
"""

import argparse
from statistics import fmean, stdev
from unittest import mock

import torch

import grpo
from grpo import ops
from grpo.models import rounding
from grpo.ops.cpu.backend import KernelBackend, _packed
from grpo.utils.hardware import choose_dtype
from workloads import WORKLOADS

KINDS = ("float32", "bfloat16", "nearest")  # the last is bfloat16 with plainly rounded weights


class Emulated(KernelBackend):
    @classmethod
    def is_available(cls, device, dtype):
        return dtype == torch.bfloat16 and choose_dtype("auto", device) != dtype

    def _product(self, a, b):
        with torch.autocast("cpu", enabled=False):
            return (a.bfloat16().float() @ b.float()).bfloat16()

    def linear(self, inputs, weight, bias):
        return self._product(inputs, weight.T) + (0 if bias is None else bias)

    def matmul(self, a, b, dtype):
        return self._product(a, b)

    def add_matmul(self, total, a, b):
        total += self._product(a, b)

    def logits(self, weight, centre, hidden):
        return self._product(hidden, weight.T)

    def prepared_linear(self, weight, bias, in_place):
        product = _packed(torch.float32, weight, bias)
        return lambda inputs: product(inputs.bfloat16()).bfloat16()


def rewards(kind: str, seed: int) -> list[float]:
    """The mean of each step."""
    workload, found = WORKLOADS["learn"], []
    rows, size = workload.rows(seed), workload.prompts_per_step
    nearest = mock.patch.object(rounding, "dithered", lambda w, out=None: _copied(w, out))
    if kind == "nearest":
        nearest.start()
    policy = grpo.Policy(
        workload.model,
        precision="float32" if kind == "float32" else "bfloat16",
        **{"device": "cpu", "beta": workload.beta, "seed": seed},
    )
    for batch in (rows[first : first + size] for first in range(0, len(rows), size)):
        groups = policy.sample(batch, workload.group_size, workload.max_new_tokens)
        scores = [
            workload.reward([[{"content": each.text}] for each in own], [row["answer"]] * len(own))
            for own, row in zip(groups, batch, strict=True)
        ]
        policy.forward_backward(groups, grpo.group_advantages(scores))
        policy.optim_step(workload.lr)
        found.append(fmean(map(fmean, scores)))
    nearest.stop()
    return found


def _copied(weight, out):
    return weight.bfloat16() if out is None else out.copy_(weight)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--kind", action="append", choices=KINDS)
    options = parser.parse_args()
    ops.BACKENDS = (Emulated, *ops.BACKENDS)
    means = {kind: list[float]() for kind in options.kind or KINDS}
    for seed in range(options.seeds):
        for kind, own in means.items():
            own.append(fmean(curve := rewards(kind, seed)))
            print(f"seed {seed} {kind}: {own[-1]:.3f},", *(f"{r:.2f}" for r in curve), flush=True)
    first, *_ = means
    for kind, own in means.items():
        gaps = [a - b for a, b in zip(own, means[first], strict=True)]
        error = stdev(gaps) / len(gaps) ** 0.5
        print(f"{kind}: {fmean(own):.3f}; less {first}: {fmean(gaps):+.3f} (SE {error:.3f})")


if __name__ == "__main__":
    main()
