"""Turn a trained model or adapter into plain weights, and measure what rounding them loses."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from grpo.errors import UserError
from grpo.model import storage
from grpo.model.families import is_transposed, linear_weight


@dataclass
class Rounding:
    """An update that is small beside a weight's last digit rounds away to nothing."""

    dtype: torch.dtype
    _along: float = 0.0  # the rounded update, projected on the true one
    _whole: float = 0.0

    def count(self, start: Tensor, trained: Tensor) -> None:
        update = trained.float() - start.float()
        rounded = trained.to(self.dtype).float() - start.to(self.dtype).float()
        self._along += float((rounded * update).sum())
        self._whole += float(update.square().sum())

    @property
    def kept(self) -> float:
        """The share of the update that survives."""
        return self._along / self._whole if self._whole else 1.0


@torch.no_grad()
def merge(adapter: Any, rounding: Rounding) -> PreTrainedModel:
    """The base model with the adapter added in. Only one layer at a time is in float32."""
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import ModulesToSaveWrapper

    model: Any = adapter.get_base_model()
    # An adapter on one of two tied layers must not change the other.
    head = _unwrapped(model.get_output_embeddings())
    if tied := head.weight is _unwrapped(model.get_input_embeddings()).weight:
        head.weight = nn.Parameter(head.weight.data.clone())

    for layer in list(model.modules()):
        if isinstance(layer, ModulesToSaveWrapper):
            trained = layer.modules_to_save[adapter.active_adapter].parameters()
            count_all(rounding, layer.original_module.parameters(), trained)
        elif isinstance(layer, BaseTunerLayer):
            base = layer.get_base_layer()
            start = [weight.data.clone() for weight in base.parameters()]
            storage.convert(base, torch.float32)
            layer.merge()
            count_all(rounding, start, base.parameters())
            storage.convert(base, rounding.dtype)
    with warnings.catch_warnings(action="ignore"):  # that those layers are merged already
        model = adapter.merge_and_unload()
    storage.convert(model, rounding.dtype)

    if tied:
        head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
        if tied := torch.equal(head.weight, embedding.weight):
            head.weight = embedding.weight
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = tied
    return model  # type: ignore[no-any-return]


@torch.no_grad()
def count_all(rounding: Rounding, starts: Iterable[Tensor], trained: Iterable[Tensor]) -> None:
    for start, weight in zip(starts, trained, strict=True):
        rounding.count(start, weight)


def dequantised(model: PreTrainedModel) -> PreTrainedModel:
    """With the values that its quantised weights stand for."""
    if not storage.is_quantised(model):
        return model
    # bitsandbytes makes nn.Linear layers of GPT-2's, which would save the wrong way round.
    with torch.device("meta"):
        fresh = type(model)(model.config)
    try:
        model.dequantize()
    except NotImplementedError:
        raise UserError(
            f"transformers cannot turn {model.name_or_path} back into plain weights, so nothing "
            "can be merged into it. Serve it with the run's adapter beside it."
        ) from None
    for name, layer in fresh.named_modules():
        if is_transposed(layer) and not is_transposed(linear := model.get_submodule(name)):
            weight = linear_weight(linear).T.contiguous()
            layer.weight, layer.bias = nn.Parameter(weight), linear.bias
            model.set_submodule(name, layer)
    return model


def _unwrapped(layer: Any) -> Any:
    layer = getattr(layer, "token_adapter", layer)
    layer = getattr(layer, "original_module", layer)
    return layer.get_base_layer() if hasattr(layer, "get_base_layer") else layer
