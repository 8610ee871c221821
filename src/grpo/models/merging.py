"""Turn an adapter into plain weights. Only one layer at a time is in float32."""

import copy
import warnings
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from grpo.errors import UserError
from grpo.models import lora, quantization
from grpo.models.families import is_transposed, linear_weight


@torch.no_grad()
def adapted_weights(adapter: Any, merged: bool = True) -> Iterator[Tensor]:
    """The weights that the adapter bears on, with it or without. The model stays as it is."""
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import ModulesToSaveWrapper

    def walk(module: Any) -> Iterator[Tensor]:
        if isinstance(module, ModulesToSaveWrapper):
            own = module.modules_to_save[adapter.active_adapter]
            yield from (own if merged else module.original_module).parameters()
        elif isinstance(module, BaseTunerLayer):
            layer: Any = copy.deepcopy(module) if merged else module
            for part in layer.modules() if merged else ():  # those on parameters are nested
                if isinstance(part, BaseTunerLayer):
                    _merge_layer(part)
            yield from layer.get_base_layer().parameters()
        else:
            yield from (w for w in module.parameters(recurse=False) if id(w) in biases)
            for child in module.children():
                yield from walk(child)

    biases = set(map(id, lora.trained_biases(adapter)))
    yield from walk(adapter.get_base_model())


def _merge_layer(layer: Any) -> None:
    base = layer.get_base_layer()
    if any(getattr(layer, "lora_bias", {}).values()) and base.bias is None:
        raise UserError(
            "This adapter has lora_bias on layers that have no bias, so plain weights cannot "
            "hold it. Load it with peft, unmerged."
        )
    quantization.convert(base, torch.float32)
    layer.merge()


@torch.no_grad()
def merge(adapter: Any, dtype: torch.dtype) -> PreTrainedModel:
    """The base model with the adapter added in, and those sums rounded to `dtype`."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    model: Any = adapter.get_base_model()
    head, embedding = map(_unwrapped, (model.get_output_embeddings(), model.get_input_embeddings()))
    tied, configs = head.weight is embedding.weight, (model.config, model.config.get_text_config())
    said = [getattr(config, "tie_word_embeddings", None) for config in configs]
    # An adapter on one of two layers that share a weight must not change the other.
    seen = set()
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            if id(weight) in seen:
                setattr(module, name, nn.Parameter(weight.data.clone()))
            seen.add(id(weight))

    for layer in list(model.modules()):
        if isinstance(layer, BaseTunerLayer) and isinstance(layer, nn.Module):
            _merge_layer(layer)
            if not isinstance(layer.get_submodule("base_layer"), BaseTunerLayer):  # the innermost
                quantization.convert(layer.get_base_layer(), dtype)
    with warnings.catch_warnings(action="ignore"):  # that those layers are merged already
        model = adapter.merge_and_unload()

    if tied:
        head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
        if tied := torch.equal(head.weight.to(dtype), embedding.weight.to(dtype)):
            head.weight = embedding.weight
        for config, before in zip(configs, said, strict=True):  # peft may have changed them
            config.tie_word_embeddings = before if tied else False
    return model  # type: ignore[no-any-return]


def dequantised(model: PreTrainedModel, dtype: torch.dtype) -> PreTrainedModel:
    """With the values that its quantised weights stand for, in matrix work of that `dtype`."""
    if not quantization.is_quantised(model):
        return model
    # bitsandbytes makes nn.Linear layers of GPT-2's, which would save the wrong way round.
    with torch.device("meta"):
        fresh = type(model)(model.config)
    for packed in filter(quantization.is_4bit, model.modules()):
        cast(Any, packed.weight).quant_state.dtype = dtype
    try:
        model.dequantize(dtype)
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
