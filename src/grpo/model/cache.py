"""Keys and values for decoding. A group reads its prompt's from one shared copy."""

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from grpo.model.attention import TreeAttention
from grpo.model.packing import PrefixTree
from grpo.model.policy import Policy


class GroupCache:
    """`prefill` and `decode` are `Attend` functions. R is the number of branches being decoded.

    It works in float32 at any precision, since bfloat16 scores would blur the softmax.
    """

    def __init__(self, policy: Policy, prompts: PrefixTree, group_size: int, length: int) -> None:
        self._tree_attention = TreeAttention(policy, prompts)
        paths = [policy.tensor(path) for path in prompts.paths]
        nodes = pad_sequence(paths, batch_first=True, padding_value=-1)  # [P, prompt length]
        self._prompt_nodes = nodes.clamp(min=0)
        self._prompt_mask = torch.where(nodes < 0, -torch.inf, 0.0)[:, None]
        # Each layer's keys and values, stacked.
        self._prompts: dict[int, Tensor] = {}  # [2, key heads, P, prompt length, D]
        self._answers: dict[int, Tensor] = {}  # [2, key heads, R, length, D]
        self._length, self._used = length, 0  # answer tokens: the most, and so far
        self._row_count = len(paths) * group_size
        self._rows = policy.tensor(range(0, self._row_count, group_size))  # [R]

    def prefill(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float
    ) -> Tensor:
        both = torch.stack([key.float(), value.float()])
        self._prompts[layer] = both[:, :, self._prompt_nodes]
        self._answers[layer] = both.new_empty(
            2, len(key), len(self._rows), self._length, key.shape[-1]
        )
        return self._tree_attention(layer, query, key, value, scale)

    def branch(self, parents: Tensor, rows: Tensor) -> None:
        """Make room for the next token. New branch i continues `parents[i]` and holds `rows[i]`."""
        if parents.tolist() != list(range(len(self._rows))):
            for layer, old in self._answers.items():
                new = self._answers[layer] = old.new_empty(
                    *old.shape[:2], len(rows), *old.shape[3:]
                )
                new[:, :, :, : self._used] = old[:, :, parents, : self._used]
        self._rows = rows
        self._used += 1

    def decode(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """One new token for each branch: a single softmax over its prompt and its own answer."""
        own_keys, own_values = self._answers[layer][:, :, :, : self._used]
        own_keys[:, :, -1], own_values[:, :, -1] = key, value
        prompt_keys, prompt_values = self._prompts[layer]
        with torch.autocast(query.device.type, enabled=False):
            query = query.transpose(1, 2).float() * scale  # [key heads, R, fold, D]
            on_prompt = self._by_branch(self._by_group(query) @ prompt_keys.mT + self._prompt_mask)
            weights = torch.cat([on_prompt, query @ own_keys.mT], dim=-1).softmax(dim=-1)
            on_prompt, on_own = weights.tensor_split([on_prompt.shape[-1]], dim=-1)
            output = self._by_branch(self._by_group(on_prompt) @ prompt_values)
            output += on_own @ own_values
        return output.transpose(1, 2)

    def _by_group(self, per_branch: Tensor) -> Tensor:
        """[key heads, R, fold, X] -> [key heads, P, G * fold, X], with zeros in the other rows."""
        heads, _, fold, width = per_branch.shape
        slots = per_branch.new_zeros(heads, self._row_count, fold, width)
        slots.index_copy_(1, self._rows, per_branch)
        return slots.view(heads, len(self._prompt_nodes), -1, width)

    def _by_branch(self, per_group: Tensor) -> Tensor:
        """The inverse of `_by_group`."""
        slots = per_group.view(len(per_group), self._row_count, -1, per_group.shape[-1])
        return slots.index_select(1, self._rows)
