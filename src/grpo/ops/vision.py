"""The frozen vision tower, with a cache, so that each image goes through it once.

The model's own `forward` runs as far as its text model, so nothing here restates a family.
"""

import warnings
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import wraps
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from grpo.models.families import text_model
from grpo.models.layers import Forwards, blocks, replaced_forwards
from grpo.models.policy import PolicyModel
from grpo.models.processor import Processor
from grpo.ops import backend_for
from grpo.ops.attention import Indices, PrefixTree
from grpo.records import ImageRef, TokenIds

BUDGET_SHARE = 1 / 8
ENCODER = "get_image_features"  # the method of transformers' models that runs the tower
BULKY = "last_hidden_state", "hidden_states", "attentions"  # of its result, and not read later


@dataclass(frozen=True)
class Encoded:
    """What the text model reads at the placeholders of some images."""

    embeddings: Tensor  # [placeholders, H]
    layers: list[Tensor]  # the same shape, to add after the first layers, as in Qwen3-VL
    grid: NDArray[np.int64] | None  # [3, placeholders]: time, row and column, as in Qwen2-VL
    result: Any  # of ENCODER, for the model's own `forward`

    @property
    def nbytes(self) -> int:
        return 2 * sum(part.nbytes for part in (self.embeddings, *self.layers))  # with `result`


class _Reached(Exception):
    pass


class Tower:
    """The policy and its reference share one."""

    def __init__(self, processor: Processor, policy: PolicyModel, least: int) -> None:
        """It caches the `least` latest images, a step's worth, and others within a budget."""
        self.processor, self._policy, self._model = processor, policy, policy.model
        _ = policy.dequantizer  # it reads the layers at first use, which must not be within a pass
        self._forwards = _faster_forwards(policy)
        self._least, self._budget, self._bytes = least, BUDGET_SHARE * policy.budget_bytes, 0
        self._cache: OrderedDict[tuple[int, ...], Encoded] = OrderedDict()

    def tree_inputs(
        self, tree: PrefixTree, nodes: Indices | slice, policy: PolicyModel
    ) -> tuple[dict[str, Any], list[int]]:
        """As `Forward.tree_inputs`, for a tree with images. `policy` may be the reference."""
        images, positions = list(self._images_in(tree)), tree.depths  # [N], or [3, N]
        if images[0][1].grid is not None:
            positions = _on_grids(tree, images)
        tokens, is_image = policy.tensor(tree.tokens[None, nodes]), tree.tokens < 0
        wanted = policy.tensor((np.cumsum(is_image) - 1)[nodes][is_image[nodes]])

        def at_nodes(parts: Iterable[Tensor]) -> Tensor:
            return torch.cat(list(parts)).index_select(0, wanted)

        text = text_model(policy.model).get_input_embeddings()(tokens.clamp(min=0))
        seen = at_nodes(encoded.embeddings for _, encoded in images).to(text.dtype)
        inputs: dict[str, Any] = {
            "inputs_embeds": text.masked_scatter(tokens[..., None] < 0, seen),
            "position_ids": policy.tensor(positions[..., None, nodes]),
        }
        if layers := list(map(at_nodes, zip(*(e.layers for _, e in images), strict=True))):
            inputs |= {"visual_pos_masks": tokens < 0, "deepstack_visual_embeds": layers}
        return inputs, [int(positions[..., path].max()) + 1 for path in tree.paths]

    def _images_in(self, tree: PrefixTree) -> Iterator[tuple[Indices, Encoded]]:
        """Each with its nodes. The tree cannot fork within an image, so they are consecutive."""
        nodes = np.flatnonzero(tree.tokens < 0)
        keys = list(dict.fromkeys(tree.tokens[nodes].tolist()))
        images = [self.processor.images[key] for key in keys]
        by_key = dict(zip(keys, self.each_encoded(images), strict=True))
        while len(nodes):
            encoded = by_key[tree.tokens[nodes[0]]]
            own, nodes = np.split(nodes, [len(encoded.embeddings)])
            if len(own) != len(encoded.embeddings) or np.ptp(tree.tokens[own]):
                raise NotImplementedError("an image's tokens depend on the others in its prompt")
            yield own, encoded

    def each_encoded(self, images: Sequence[ImageRef]) -> Iterator[Encoded]:
        """The processor resizes on one thread, so it gets several images at once."""
        threads = torch.get_num_threads()
        for some in (images[at : at + threads] for at in range(0, len(images), threads)):
            new = list(dict.fromkeys(each for each in some if (each.key,) not in self._cache))
            # Threads that each silence warnings may restore the filters out of order.
            with warnings.catch_warnings(), ThreadPoolExecutor(threads) as pool:
                ready = pool.map(self.processor.inputs_alone, [[each] for each in new])
                inputs = dict(zip(new, ready, strict=True))
            yield from (self.encoded([each], inputs.get(each)) for each in some)

    def encoded(self, images: Sequence[ImageRef], inputs: Any = None) -> Encoded:
        if (keys := tuple(image.key for image in images)) not in self._cache:
            inputs = self._on_device(inputs or self.processor.inputs_alone(images))
            self._cache[keys] = self._encode(inputs)
            self._bytes += self._cache[keys].nbytes
        self._cache.move_to_end(keys)
        while len(self._cache) > self._least and self._bytes > self._budget:
            self._bytes -= self._cache.popitem(last=False)[1].nbytes
        return self._cache[keys]

    @contextmanager
    def remembered(self, model: Any, context: TokenIds) -> Iterator[None]:
        """Within this, the model's own `forward` on this prompt alone does not run its tower."""
        result = self.encoded(self.processor.images_in(context)).result
        with _encoding_by(model, lambda own, *args, **kwargs: result):
            yield

    def inputs(self, context: TokenIds) -> dict[str, Tensor]:
        return self._on_device(self.processor.inputs(context))

    def _encode(self, inputs: dict[str, Tensor]) -> Encoded:
        given, results = dict[str, Any](), [None]

        def stop(_: Any, __: Any, keywords: dict[str, Any]) -> None:
            given.update(keywords)
            raise _Reached

        def noting(own: Any, *args: Any, **kwargs: Any) -> Any:
            results.append(own(*args, **kwargs))
            return results[-1]

        with (
            torch.inference_mode(False),  # a backward pass may save the result
            torch.no_grad(),
            self._policy.computing(),
            replaced_forwards(self._forwards),
        ):
            with (
                _encoding_by(self._model, noting),
                text_model(self._model).register_forward_pre_hook(stop, with_kwargs=True),
                suppress(_Reached),
            ):
                self._model(**inputs, use_cache=False)
            own = inputs["input_ids"][0] == self.processor.placeholder
            positions, grid = given.get("position_ids"), None
            if positions is not None and positions.ndim == 3:
                grid = positions[-3:, 0, own].cpu().numpy() - int(own.nonzero()[0])
            layers = list(given.get("deepstack_visual_embeds") or ())
            return Encoded(given["inputs_embeds"][0, own], layers, grid, _slim(results[-1]))

    def _on_device(self, inputs: dict[str, Any]) -> dict[str, Tensor]:
        device = self._model.device
        return {k: v.to(device) if isinstance(v, Tensor) else v for k, v in inputs.items()}


def _on_grids(tree: PrefixTree, images: list[tuple[Indices, Any]]) -> Indices:
    """[3, N]. An image takes as many positions as its longer side has patches."""
    positions = np.tile(tree.depths, (3, 1))
    for nodes, encoded in images:
        first, last = nodes[0], nodes[-1]
        positions[:, nodes] = positions[0, first] + encoded.grid
        positions[:, last + 1 : tree.ends[last]] += encoded.grid.max() + 1 - len(nodes)
    return positions


def _faster_forwards(policy: PolicyModel) -> Forwards:
    """For the blocks of the tower that nobody has patched."""
    backend, forwards = backend_for(policy.device, policy.dtype), Forwards()
    inside = set(text_model(policy.model).modules())
    for block in blocks(policy.model):
        if block not in inside and not any("forward" in vars(part) for part in block.modules()):
            forwards |= backend.vision_forwards(block)
    return forwards


def _encoding_by(model: Any, patch: Any) -> AbstractContextManager[None]:
    """`patch` gets the model's own method first. A model without one is left as it is."""
    if (own := getattr(model.base_model, ENCODER, None)) is None:
        return nullcontext()
    # `generate` reads the signature.
    encoder = wraps(own)(lambda *args, **kwargs: patch(own, *args, **kwargs))
    return replaced_forwards({model.base_model: encoder}, ENCODER)


def _slim(result: Any) -> Any:
    if getattr(result, "pooler_output", None) is None:
        return result
    return type(result)(**{name: part for name, part in result.items() if name not in BULKY})
