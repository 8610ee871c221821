"""Keys and values for decoding. A group reads its prompt's from one shared copy."""

from abc import ABC, abstractmethod
from contextlib import nullcontext
from functools import partial
from math import prod

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from grpo.model.attention import TreeAttention
from grpo.model.layers import Setting
from grpo.model.packing import Indices, PrefixTree
from grpo.model.policy import Policy
from grpo.system.allocator import trim_heap_before


class GroupCache(ABC):
    """`prefill` and `decode` are `Attend` functions. R is the number of answers being decoded.

    It works in float32 at any precision, since bfloat16 scores would blur the softmax. Its products
    have one batch axis, for each of the K key heads of each prompt or answer.
    """

    _answers: Tensor  # [layers, 2, B, K, length, D]: keys and values, allocated once

    def __init__(self, policy: Policy, prompts: PrefixTree, group_size: int, length: int) -> None:
        self._tree_attention = TreeAttention(policy, prompts)
        paths = [policy.tensor(path) for path in prompts.paths]
        nodes = pad_sequence(paths, batch_first=True, padding_value=-1)  # [P, prompt length]
        self._prompt_nodes = nodes.clamp(min=0)
        self._prompt_mask = torch.where(nodes < 0, -torch.inf, 0.0)[:, None]
        self._prompts: dict[int, tuple[Tensor, Tensor]] = {}  # [P * K, prompt length, D]
        self._policy, self._group_size, self._length = policy, group_size, length
        self._in_float32: Setting = partial(torch.autocast, policy.device.type, enabled=False)
        if policy.dtype == torch.float32:
            self._in_float32 = nullcontext

    def prefill(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float
    ) -> Tensor:
        if not self._prompts:
            layers, rows = self._policy.text_config.num_hidden_layers, len(self._prompt_nodes)
            shape = layers, 2, rows * self._group_size, key.shape[1], self._length, key.shape[2]
            self._answers = self._allocate(shape)
            self._prompt_mask = self._prompt_mask.repeat_interleave(key.shape[1], dim=0)
        keys, values = (
            part.float()[self._prompt_nodes].transpose(1, 2).contiguous().flatten(0, 1)
            for part in (key, value)
        )
        self._prompts[layer] = keys.mT, values
        return self._tree_attention(layer, query, key, value, scale)

    def decode(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """One new token for each answer: a single softmax over its prompt and its own tokens."""
        prompt_keys, prompt_values = self._prompts[layer]
        with self._in_float32():
            scaled = (query.float() * scale).flatten(0, 1)  # [R * K, fold, D]
            on_own, own_values = self._own(layer, scaled, key, value)
            on_prompt = torch.baddbmm(self._prompt_mask, self._by_group(scaled), prompt_keys)
            weights = torch.cat([self._by_answer(on_prompt), on_own], dim=-1).softmax(dim=-1)
            on_prompt, on_own = weights.tensor_split([on_prompt.shape[-1]], dim=-1)
            output = self._by_answer(self._by_group(on_prompt).bmm(prompt_values))
            return output.baddbmm_(on_own, own_values).view(query.shape)

    @abstractmethod
    def _allocate(self, shape: tuple[int, ...]) -> Tensor: ...

    @abstractmethod
    def _own(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Store the new token. The result is each answer's scores on itself, and its values."""

    @abstractmethod
    def _by_group(self, per_answer: Tensor) -> Tensor:
        """[R * K, fold, X] -> [P * K, up to G * fold, X]"""

    @abstractmethod
    def _by_answer(self, per_group: Tensor) -> Tensor:
        """The inverse of `_by_group`."""


class BranchCache(GroupCache):
    """Holds only the distinct unfinished answers, the branches, in its first R slots."""

    _used = 0  # answer tokens so far

    def branch(self, parents: Indices, groups: Indices) -> Indices:
        """Make room for the next token, and give each new branch its slot.

        Branch i continues the one in slot `parents[i]`, and answers prompt `groups[i]`. A parent's
        first child stays where it is if it can, so that only a fork or an end costs a copy.
        """
        count = len(parents)
        taken, heirs = np.unique(parents, return_index=True)
        moved = np.setdiff1d(np.arange(count), heirs[taken < count])
        slots = parents.copy()
        slots[moved] = np.setdiff1d(np.arange(count), taken)
        past = self._answers[..., : self._used, :]
        for child in moved if self._used else ():  # no parent's slot is written to
            past[:, :, slots[child]] = past[:, :, parents[child]]
        self._used += 1
        keys, values = self._answers[:, :, :count, :, : self._used].unbind(dim=1)
        views = keys[..., -1, :], values[..., -1, :], keys.flatten(1, 2).mT, values.flatten(1, 2)
        self._live = list(zip(*views, strict=True))  # for each layer
        self._seat(groups[np.argsort(slots)])
        return slots

    def _seat(self, groups: Indices) -> None:
        """Find each slot's place beside the others of its group. `groups` is by slot."""
        order = np.argsort(groups, kind="stable")
        seats = np.empty_like(groups)
        seats[order] = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
        heads, prompts, width = self._answers.shape[3], len(self._prompt_nodes), seats.max() + 1
        places = ((groups[:, None] * heads + np.arange(heads)) * width + seats[:, None]).ravel()
        sitters = np.zeros(prompts * heads * width, np.int64)  # an empty seat's result is not read
        sitters[places] = np.arange(len(places))
        self._places, self._sitters = self._policy.tensor(places), self._policy.tensor(sitters)

    def _allocate(self, shape: tuple[int, ...]) -> Tensor:
        trim_heap_before(4 * prod(shape))
        return torch.empty(shape, dtype=torch.float32, device=self._policy.device)

    def _own(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        new_keys, new_values, keys, values = self._live[layer]
        new_keys.copy_(key)
        new_values.copy_(value)
        return query.bmm(keys), values

    def _by_group(self, per_answer: Tensor) -> Tensor:
        seated = per_answer.index_select(0, self._sitters)
        return seated.view(self._prompt_mask.shape[0], -1, seated.shape[2])

    def _by_answer(self, per_group: Tensor) -> Tensor:
        seated = per_group.view(self._sitters.shape[0], -1, per_group.shape[2])
        return seated.index_select(0, self._places)


class StaticCache(GroupCache):
    """Holds every row throughout. No shape or address changes, as a CUDA graph demands."""

    def move_to(self, position: Tensor) -> None:
        """The next token goes to this answer position, [1]."""
        self._position = position
        later = torch.arange(self._length, device=position.device) > position
        self._own_mask = torch.where(later, -torch.inf, 0.0)

    def _allocate(self, shape: tuple[int, ...]) -> Tensor:
        # Places that are not filled yet are read with a weight of 0, so they must hold no NaN.
        return torch.zeros(shape, dtype=torch.float32, device=self._policy.device)

    def _own(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = self._answers[layer].unbind()
        keys.index_copy_(2, self._position, key.float()[:, :, None])
        values.index_copy_(2, self._position, value.float()[:, :, None])
        return torch.baddbmm(self._own_mask, query, keys.flatten(0, 1).mT), values.flatten(0, 1)

    def _by_group(self, per_answer: Tensor) -> Tensor:
        prompts, width = self._prompt_nodes.shape[0], per_answer.shape[2]
        heads = per_answer.reshape(prompts, self._group_size, self._answers.shape[3], -1, width)
        return heads.transpose(1, 2).reshape(self._prompt_mask.shape[0], -1, width)

    def _by_answer(self, per_group: Tensor) -> Tensor:
        prompts, width = self._prompt_nodes.shape[0], per_group.shape[2]
        heads = per_group.view(prompts, self._answers.shape[3], self._group_size, -1, width)
        return heads.transpose(1, 2).flatten(0, 2)
