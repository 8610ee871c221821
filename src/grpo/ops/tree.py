"""Token sequences as a prefix tree, in which each distinct prefix is one node."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from grpo.models.memory import LEAST_GROWTH
from grpo.records import TokenIds

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class PrefixTree:
    """Nodes are in depth-first order, so node i sees node j exactly when j <= i < ends[j]."""

    tokens: Indices  # [N], with a picture's key at its placeholders
    depths: Indices  # [N]
    ends: Indices  # [N], one past the node's last descendant
    paths: list[Indices]  # for each sequence, the node of each of its tokens


def build_tree(sequences: Sequence[TokenIds]) -> PrefixTree:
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


def count_nodes(sequences: Sequence[TokenIds]) -> int:
    return sum(len(sequences[index]) - shared for index, shared in _sorted_with_overlap(sequences))


def split_by_nodes(episodes: Sequence[Sequence[TokenIds]], budget: int) -> list[list[int]]:
    """Indices of `episodes`, each given as its turns' sequences, in trees of up to `budget` nodes.

    An episode is never cut, and a part may always grow to LEAST_GROWTH times its first one.
    """
    own_nodes = [count_nodes(turns) for turns in episodes]
    parts: list[list[int]] = []
    size = 0  # it counts only what first turns share, so the real tree may be smaller
    for index, shared in _sorted_with_overlap([turns[0] for turns in episodes]):
        size += own_nodes[index] - shared
        if not parts or size > max(budget, LEAST_GROWTH * own_nodes[parts[-1][0]]):
            parts.append([])
            size = own_nodes[index]
        parts[-1].append(index)
    return parts


def _sorted_with_overlap(sequences: Sequence[TokenIds]) -> list[tuple[int, int]]:
    """(index, tokens in common with the sequence before), in sorted order.

    In that order, no earlier sequence shares a longer prefix than the one just before.
    """
    order = sorted(range(len(sequences)), key=sequences.__getitem__)
    previous = [(), *(sequences[index] for index in order)]
    return [(i, common_length(p, sequences[i])) for i, p in zip(order, previous, strict=False)]


def common_length(first: TokenIds, second: TokenIds) -> int:
    """How many tokens the two share at their start."""
    differences = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
