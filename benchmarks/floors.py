"""The least that each phase could take: its matrix products and AdamW, timed alone."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from grpo.models.families import text_model
from grpo.ops import backend_for
from grpo.ops.attention import count_nodes
from grpo.ops.linear import Linears
from grpo.records import Group, episodes_of

MOST_ROWS = 1024  # beyond this, the time of a product grows in step with its rows


def best_seconds(work: Callable[[], Any], device: torch.device) -> float:
    times = []
    for _ in range(3):
        start = time.perf_counter()
        work()
        torch.zeros(1, device=device).item()  # reading a value waits for the device
        times.append(time.perf_counter() - start)
    return min(times)


@torch.no_grad()
def floors(learner: Any, groups: Sequence[Group]) -> dict[str, float]:
    """Seconds by phase for a step on these groups, each shared prefix counting once.

    Attention and a vision tower are left out. The optimiser takes real steps, so call this last.
    """
    policy, head = learner.policy, learner.policy.model.get_output_embeddings()
    layers = [m for m in text_model(policy.model).modules() if type(m) is torch.nn.Linear]
    timed = partial(best_seconds, device=policy.device)
    backend = backend_for(policy.device, policy.dtype)
    linears = Linears(policy, backend, shares_casts=False)
    prepared = [(linears.for_decoding(x), x.in_features) for x in (*layers, head)]
    multiply = partial(backend.matmul, dtype=policy.dtype)

    def inputs(rows: int, width: int) -> torch.Tensor:
        return torch.ones(rows, width, dtype=policy.dtype, device=policy.device)

    def decoding(rows: int) -> float:
        given = {width: inputs(rows, width) for _, width in prepared}
        return timed(lambda: [product(given[width]).shape for product, width in prepared])

    def passes(some: list[Any], tokens: int) -> np.ndarray:
        """(forward, backward)"""
        total, rows = np.zeros(2), min(tokens, MOST_ROWS)
        shapes = [layer.weight.shape for layer in some]
        for shape in set(shapes) if tokens else ():
            weight, x, grad = inputs(*shape), inputs(rows, shape[1]), inputs(rows, shape[0])
            products = [(x, weight.T), (grad, weight), (grad.T, x)][: 3 - policy.is_adapter]
            first, *rest = (timed(partial(multiply, *pair)) for pair in products)
            total += np.array([first, sum(rest)]) * shapes.count(shape) * tokens / rows
        return total

    def scoring(some: Sequence[Group]) -> np.ndarray:
        turns = [turn for episode in episodes_of(some) for turn in episode.turns]
        nodes = count_nodes([turn.input_ids for turn in turns])
        return passes(layers, nodes) + passes([head], nodes - prefilled(turns))

    def prefilled(turns: list[Any]) -> int:
        drawn = {turn.input_ids[:end] for turn in turns for end in drawn_ends(turn)}
        return count_nodes([turn.input_ids for turn in turns]) - len(drawn)

    def drawn_ends(turn: Any) -> range:
        return range(len(turn.context_ids) + 1, len(turn.input_ids) + 1)

    episodes, live = episodes_of(groups), {}
    for episode in episodes:
        for number, turn in enumerate(episode.turns):
            for position, end in enumerate(drawn_ends(turn)):
                live.setdefault((number, position), set()).add(turn.input_ids[:end])
    counts = [len(rows) for rows in live.values()] or [1]
    sizes = sorted({1, (max(counts) + 1) // 2, max(counts)})
    every_turn = [turn for episode in episodes for turn in episode.turns]
    sampling = np.interp(counts, sizes, list(map(decoding, sizes))).sum()
    sampling += passes(layers, prefilled(every_turn))[0]
    trained = scoring(
        groups if learner.reference else [g for g in groups if not g.is_zero_variance]
    )
    for weight in learner.parameters:
        weight.grad = torch.zeros_like(weight)
    return {
        "sampling": sampling,
        "reference": trained[0] if learner.reference else 0.0,
        "gradient": trained.sum(),
        "optimizer": timed(learner.optimizer.step),
    }
