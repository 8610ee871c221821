"""Token sequences as a prefix tree, in which each distinct prefix is one node."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from grpo.records import Tokens

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class PrefixTree:
    """Nodes are in depth-first order, so node i sees node j exactly when j <= i < ends[j]."""

    tokens: Indices  # [N]
    depths: Indices  # [N], which are the positions
    ends: Indices  # [N], one past the node's last descendant
    paths: list[Indices]  # for each sequence, the node of each of its tokens


def build_tree(sequences: Sequence[Tokens]) -> PrefixTree:
    # In sorted order, a sequence shares its longest prefix with the one just before it.
    capacity = sum(map(len, sequences))
    tokens, depths, ends = np.empty((3, capacity), dtype=np.int64)
    paths = {}
    size, path = 0, np.empty(0, dtype=np.int64)
    for index, shared in _sorted_with_overlap(sequences):
        sequence = sequences[index]
        fresh = np.arange(size, size + len(sequence) - shared)
        tokens[fresh], depths[fresh] = sequence[shared:], np.arange(shared, len(sequence))
        size += len(fresh)
        path = paths[index] = np.concatenate([path[:shared], fresh])
        ends[path] = size
    return PrefixTree(
        tokens[:size], depths[:size], ends[:size], [paths[i] for i in range(len(sequences))]
    )


def split_by_nodes(sequences: Sequence[Tokens], budget: int) -> list[list[int]]:
    """Indices of `sequences`, in parts whose trees have at most `budget` nodes.

    A sequence is never cut, and a part may always grow to 1.5 times its first one. Otherwise a
    prompt that fills the budget would be computed again for every answer, to save little memory.
    """
    parts: list[list[int]] = []
    size = 0
    for index, shared in _sorted_with_overlap(sequences):
        size += len(sequences[index]) - shared
        if not parts or size > max(budget, 1.5 * len(sequences[parts[-1][0]])):
            parts.append([])
            size = len(sequences[index])
        parts[-1].append(index)
    return parts


def _sorted_with_overlap(sequences: Sequence[Tokens]) -> list[tuple[int, int]]:
    """(index, tokens in common with the sequence before), in sorted order."""
    order = sorted(range(len(sequences)), key=sequences.__getitem__)
    previous = [(), *(sequences[index] for index in order)]
    return [(i, _common_length(p, sequences[i])) for i, p in zip(order, previous, strict=False)]


def _common_length(first: Tokens, second: Tokens) -> int:
    differences = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
