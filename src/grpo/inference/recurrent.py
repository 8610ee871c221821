"""The states of a hybrid model's recurrent layers, in slots as keys and values are.

The model's own modules compute them, on a cache of transformers that holds only the rows at hand.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from grpo.ops.attention import Recurrence

KINDS = "conv_states", "recurrent_states"  # of a layer of that cache


class RecurrentStates:
    def __init__(self, config: Any, table: Callable[[Any, Tensor], Tensor]) -> None:
        """`table` gives the [1, slots, ...] tensor under a key, from one slot's [1, ...] shape."""
        self._cache, self._table = DynamicCache(config=config), table
        self._begun: dict[int, Any] = {}  # by layer: that of the cache, after one call

    def __call__(self, layer: Recurrence, hidden: Tensor, before: Tensor, after: Tensor) -> Tensor:
        """[B, T, H] -> the same. Row b goes from the state in slot `before[b]` to `after[b]`.

        The padding slot holds zeros, with which every sequence begins.
        """
        cache, index = self._cache, layer.layer
        if index not in self._begun:
            layer.forward(torch.zeros_like(hidden[:1, :1]), cache)
            self._begun[index] = cache.layers[index]
        own = cache.layers[index] = copy.copy(self._begun[index])
        tables = {}
        for kind in KINDS:
            setattr(own, kind, states := dict(getattr(own, kind)))
            for key, state in states.items():
                if state is not None:
                    tables[kind, key] = self._table((index, kind, key), state)[0]
                    states[key] = tables[kind, key].index_select(0, before)
        output = layer.forward(hidden, cache)
        for (kind, key), table in tables.items():
            table.index_copy_(0, after, getattr(own, kind).pop(key).to(table.dtype))
        return output
