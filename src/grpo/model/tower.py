"""The frozen vision tower, through which each picture goes once while it is remembered.

The model's own `forward` runs as far as its text model, so nothing here restates a family.
"""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import wraps
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from grpo.model.families import text_model
from grpo.model.layers import ContextFactory
from grpo.model.processor import Processor
from grpo.records import Picture, TokenIds

ENCODER = "get_image_features"  # the method of transformers' models that runs the tower
BULKY = "last_hidden_state", "hidden_states", "attentions"  # of its result, and not read later


@dataclass(frozen=True)
class Encoded:
    """What the text model reads at the placeholders of some pictures."""

    embeddings: Tensor  # [placeholders, H]
    layers: list[Tensor]  # the same shape, to add after the first layers, as in Qwen3-VL
    places: NDArray[np.int64] | None  # [3, placeholders]: time, row and column, as in Qwen2-VL
    result: Any  # of ENCODER, for the model's own `forward`

    @property
    def nbytes(self) -> int:
        return 2 * sum(part.nbytes for part in (self.embeddings, *self.layers))  # with `result`


class _Reached(Exception):
    pass


class Tower:
    """The policy and its reference share one."""

    def __init__(
        self, processor: Processor, model: Any, computing: ContextFactory, least: int, room: int
    ) -> None:
        """It remembers the `least` latest, a step's worth, and others up to `room` bytes."""
        self.processor, self._model, self._computing = processor, model, computing
        self._least, self._room, self._bytes = least, room, 0
        self._known: OrderedDict[tuple[int, ...], Encoded] = OrderedDict()

    def encoded(self, pictures: Sequence[Picture]) -> Encoded:
        if (keys := tuple(picture.key for picture in pictures)) not in self._known:
            self._known[keys] = self._encode(pictures)
            self._bytes += self._known[keys].nbytes
        self._known.move_to_end(keys)
        while len(self._known) > self._least and self._bytes > self._room:
            self._bytes -= self._known.popitem(last=False)[1].nbytes
        return self._known[keys]

    @contextmanager
    def remembered(self, model: Any, context: TokenIds) -> Iterator[None]:
        """Within this, the model's own `forward` on this prompt alone does not run its tower."""
        result = self.encoded(self.processor.pictures_in(context)).result
        with _encoding_by(model, lambda own, *args, **kwargs: result):
            yield

    def inputs(self, context: TokenIds) -> dict[str, Tensor]:
        return self._on_device(self.processor.inputs(context))

    def _encode(self, pictures: Sequence[Picture]) -> Encoded:
        inputs, given, results = self._on_device(self.processor.inputs_alone(pictures)), {}, [None]

        def stop(_: Any, __: Any, keywords: dict[str, Any]) -> None:
            given.update(keywords)
            raise _Reached

        def noting(own: Any, *args: Any, **kwargs: Any) -> Any:
            results.append(own(*args, **kwargs))
            return results[-1]

        with (
            torch.inference_mode(False),  # a backward pass may save the result
            torch.no_grad(),
            self._computing(),
        ):
            with (
                _encoding_by(self._model, noting),
                text_model(self._model).register_forward_pre_hook(stop, with_kwargs=True),
                suppress(_Reached),
            ):
                self._model(**inputs, use_cache=False)
            own = inputs["input_ids"][0] == self.processor.placeholder
            positions, places = given.get("position_ids"), None
            if positions is not None and positions.ndim == 3:
                places = positions[-3:, 0, own].cpu().numpy() - int(own.nonzero()[0])
            layers = list(given.get("deepstack_visual_embeds") or ())
            return Encoded(given["inputs_embeds"][0, own], layers, places, _slim(results[-1]))

    def _on_device(self, inputs: dict[str, Any]) -> dict[str, Tensor]:
        device = self._model.device
        return {k: v.to(device) if isinstance(v, Tensor) else v for k, v in inputs.items()}


@contextmanager
def _encoding_by(model: Any, stand_in: Any) -> Iterator[None]:
    """`stand_in` gets the model's own method first. A model without one is left as it is."""
    owner = model.base_model
    if (own := getattr(owner, ENCODER, None)) is None:
        yield
        return
    patched = {ENCODER: own} if ENCODER in vars(owner) else {}
    # `generate` reads the signature.
    vars(owner)[ENCODER] = wraps(own)(lambda *args, **kwargs: stand_in(own, *args, **kwargs))
    try:
        yield
    finally:
        del vars(owner)[ENCODER]
        vars(owner).update(patched)


def _slim(result: Any) -> Any:
    if getattr(result, "pooler_output", None) is None:
        return result
    return type(result)(**{name: part for name, part in result.items() if name not in BULKY})
