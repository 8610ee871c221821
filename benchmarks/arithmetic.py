"""The matrix work that a step needs, and the most that the machine can do."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from grpo.models.families import text_model
from grpo.ops.attention import build_tree
from grpo.records import Group, episodes_of


def useful_flop(model: Any, groups: Sequence[Group], beta: float) -> float:
    """Each shared prefix counts once. Padding, masked pairs and repeated work do not count."""
    trained = groups if beta else [group for group in groups if not group.is_zero_variance]
    passes = 4 if beta else 3  # the reference, forward, and twice that backward
    return _forward_flop(model, groups) + passes * _forward_flop(model, trained)


def _forward_flop(model: Any, groups: Sequence[Group]) -> float:
    turns = [turn for episode in episodes_of(groups) for turn in episode.turns]
    if not turns:
        return 0.0
    tree, config = build_tree([turn.input_ids for turn in turns]), model.config.get_text_config()
    predictors = [path[-len(t.sampled_ids) :] for path, t in zip(tree.paths, turns, strict=True)]
    embedding = model.get_input_embeddings().weight
    matrices = [p for p in text_model(model).parameters() if p.ndim == 2 and p is not embedding]
    head_size = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
    per_pair = 2 * config.num_hidden_layers * config.num_attention_heads * head_size
    return 2.0 * (
        len(tree.tokens) * sum(matrix.numel() for matrix in matrices)
        + len(np.unique(np.concatenate(predictors))) * embedding.numel()
        + int((tree.depths + 1).sum()) * per_pair
    )


def peak_flops(device: str, dtype: torch.dtype) -> float:
    """The best of 40 large square products."""
    size = 2048 if device == "cpu" else 8192
    left, right = torch.randn(2, size, size, device=device).to(dtype)
    product = partial(torch.mm, left, right, out=torch.empty_like(left))
    return 2 * size**3 / min(_seconds(product) for _ in range(40))


def _seconds(kernel: Callable[[], torch.Tensor]) -> float:
    start = time.perf_counter()
    kernel()[0, 0].item()  # reading a value waits for the device
    return time.perf_counter() - start
