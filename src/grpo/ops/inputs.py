"""What the text model reads at the nodes of a prefix tree: tokens or pictures, and positions."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from grpo.models.families import text_model
from grpo.models.policy import Policy
from grpo.ops.tree import Indices, PrefixTree

if TYPE_CHECKING:  # text needs none of what it imports
    from grpo.models.tower import Encoded


class TreeInputs:
    def __init__(self, policy: Policy, tree: PrefixTree) -> None:
        self._policy, self._tree, self._pictures = policy, tree, list(_pictures(policy, tree))
        self._positions = tree.depths  # [N], or [3, N]
        if self._pictures and self._pictures[0][1].places is not None:
            self._positions = np.tile(tree.depths, (3, 1))
            for nodes, encoded in self._pictures:
                self._place_on_grid(nodes, encoded.places)

    def next_positions(self) -> Indices:
        """For each sequence, the position of a token that follows it."""
        return np.array([self._positions[..., path].max() + 1 for path in self._tree.paths])

    def keywords(self, nodes: Indices | slice = slice(None)) -> dict[str, Any]:
        """For the text model, at these nodes. They must include every picture's."""
        tokens = self._policy.tensor(self._tree.tokens[nodes])[None]
        found: dict[str, Any] = {
            "position_ids": self._policy.tensor(self._positions[..., None, nodes])
        }
        if not self._pictures:
            return found | {"input_ids": tokens}
        is_picture, parts = tokens < 0, [encoded for _, encoded in self._pictures]
        text = text_model(self._policy.model).get_input_embeddings()(tokens.clamp(min=0))
        seen = torch.cat([encoded.embeddings for encoded in parts]).to(text.dtype)
        found["inputs_embeds"] = text.masked_scatter(is_picture[..., None], seen)
        if layers := [torch.cat(each) for each in zip(*(e.layers for e in parts), strict=True)]:
            return found | {"visual_pos_masks": is_picture, "deepstack_visual_embeds": layers}
        return found

    def _place_on_grid(self, nodes: Indices, places: Any) -> None:
        """A picture takes as many positions as its longer side has patches. All below it follow."""
        first, last = nodes[0], nodes[-1]
        self._positions[:, nodes] = self._positions[0, first] + places
        self._positions[:, last + 1 : self._tree.ends[last]] += places.max() + 1 - len(nodes)


def _pictures(policy: Policy, tree: PrefixTree) -> Iterator[tuple[Indices, "Encoded"]]:
    """Each one's nodes. The tree cannot fork within a picture, so they come one after another."""
    nodes = np.flatnonzero(tree.tokens < 0)
    if not (keys := list(dict.fromkeys(tree.tokens[nodes].tolist()))):
        return
    pictures = [policy.tower.processor.pictures[key] for key in keys]
    by_key = dict(zip(keys, policy.tower.each_encoded(pictures), strict=True))
    while len(nodes):
        encoded = by_key[tree.tokens[nodes[0]]]
        own, nodes = np.split(nodes, [len(encoded.embeddings)])
        if len(own) != len(encoded.embeddings) or np.ptp(tree.tokens[own]):
            raise NotImplementedError("a picture's tokens depend on the others in its prompt")
        yield own, encoded
