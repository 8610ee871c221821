"""The frozen vision tower, through which each picture goes once while it is remembered.

The model's own `forward` runs as far as its text model, so nothing here restates a family.
"""

import warnings
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from grpo.models import amx, kernels
from grpo.models.families import text_model
from grpo.models.layers import Forwards, blocks, replaced_forwards
from grpo.models.policy import Policy
from grpo.models.processor import Processor
from grpo.records import ImageRef, TokenIds

BUDGET_SHARE = 1 / 8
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

    def __init__(self, processor: Processor, policy: Policy, least: int) -> None:
        """It remembers the `least` latest, a step's worth, and others while they fit its share."""
        self.processor, self._model, self._computing = processor, policy.model, policy.computing
        bool(
            policy.dequantizer
        )  # it reads the layers at first use, which must not be within a pass
        self._forwards = _quicker_forwards(policy)
        self._least, self._room, self._bytes = least, BUDGET_SHARE * policy.budget_bytes, 0
        self._known: OrderedDict[tuple[int, ...], Encoded] = OrderedDict()

    def each_encoded(self, pictures: Sequence[ImageRef]) -> Iterator[Encoded]:
        """The processor resizes on one thread, so it gets several pictures at once."""
        threads = torch.get_num_threads()
        for some in (pictures[at : at + threads] for at in range(0, len(pictures), threads)):
            new = list(dict.fromkeys(each for each in some if (each.key,) not in self._known))
            # Threads that each silence warnings may restore the filters out of order.
            with warnings.catch_warnings(), ThreadPoolExecutor(threads) as pool:
                ready = pool.map(self.processor.inputs_alone, [[each] for each in new])
                inputs = dict(zip(new, ready, strict=True))
            yield from (self.encoded([each], inputs.get(each)) for each in some)

    def encoded(self, pictures: Sequence[ImageRef], inputs: Any = None) -> Encoded:
        if (keys := tuple(picture.key for picture in pictures)) not in self._known:
            inputs = self._on_device(inputs or self.processor.inputs_alone(pictures))
            self._known[keys] = self._encode(inputs)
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
            self._computing(),
            replaced_forwards(self._forwards),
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


def _quicker_forwards(policy: Policy) -> Forwards:
    """Stand-ins for the tower's layers on a CPU."""
    inside, dtype, found = set(text_model(policy.model).modules()), policy.dtype, Forwards()
    for block in blocks(policy.model) if policy.device.type == "cpu" else ():
        if block in inside or any("forward" in vars(part) for part in block.modules()):
            continue
        found[block] = partial(_on_rows, block.forward)
        for part in block.modules():
            if type(part).__name__ == "GELUTanh":
                found[part] = kernels.tanh_gelu
            elif type(part) is nn.Linear and amx.works(policy.device, dtype):
                found[part] = partial(_on_amx, part)
    return found


def _on_rows(forward: Any, *inputs: Any, **options: Any) -> Any:
    """Patches come from a convolution with their features far apart, and sums keep that layout."""
    return forward(*(x.contiguous() for x in inputs[:1]), *inputs[1:], **options)


def _on_amx(layer: Any, inputs: Tensor) -> Tensor:
    """Autocast would copy the weight at every call."""
    weight = layer.weight.float() if layer.weight.dtype == torch.float16 else layer.weight
    outputs = amx.TileLinear(torch.bfloat16, weight)(inputs.bfloat16())
    return outputs if layer.bias is None else outputs.add_(layer.bias.bfloat16())


def _encoding_by(model: Any, stand_in: Any) -> AbstractContextManager[None]:
    """`stand_in` gets the model's own method first. A model without one is left as it is."""
    if (own := getattr(model.base_model, ENCODER, None)) is None:
        return nullcontext()
    # `generate` reads the signature.
    encoder = wraps(own)(lambda *args, **kwargs: stand_in(own, *args, **kwargs))
    return replaced_forwards({model.base_model: encoder}, ENCODER)


def _slim(result: Any) -> Any:
    if getattr(result, "pooler_output", None) is None:
        return result
    return type(result)(**{name: part for name, part in result.items() if name not in BULKY})
