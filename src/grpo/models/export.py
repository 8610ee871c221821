"""Export: merge an adapter into plain weights, and choose a dtype that keeps the update."""

import copy
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from typing import Any, cast

import torch
from jinja2 import TemplateError
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import ModulesToSaveWrapper
from torch import Tensor, nn
from transformers import PreTrainedModel

from grpo.errors import UserError
from grpo.models import lora, quantization
from grpo.models.families import is_transposed, linear_weight, refuses_float16

MIN_KEPT, MAX_ERROR = 0.95, 0.25  # of the update, after rounding
HEADROOM = 2  # other texts may give larger activations than the one that is tried
_TEXT = "Question: what is 12 + 30?\n\nThe answer is 42.\n"


@torch.no_grad()
def adapted_weights(adapter: Any, merged: bool = True) -> Iterator[Tensor]:
    """The weights that the adapter changes, with it merged in or not. The model stays as it is."""

    def walk(module: Any) -> Iterator[Tensor]:
        if isinstance(module, ModulesToSaveWrapper):
            own = module.modules_to_save[adapter.active_adapter]
            yield from (own if merged else module.original_module).parameters()
        elif isinstance(module, BaseTunerLayer):
            layer: Any = copy.deepcopy(module) if merged else module
            for part in layer.modules() if merged else ():  # adapters on parameters are nested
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
    """Add the adapter in float32, one layer at a time, and round each sum to `dtype`."""
    model: Any = adapter.get_base_model()
    head, embedding = map(_unwrapped, (model.get_output_embeddings(), model.get_input_embeddings()))
    tied, configs = head.weight is embedding.weight, (model.config, model.config.get_text_config())
    tie_settings = [getattr(config, "tie_word_embeddings", None) for config in configs]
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
        for config, before in zip(configs, tie_settings, strict=True):  # peft may have changed them
            config.tie_word_embeddings = before if tied else False
    return model  # type: ignore[no-any-return]


def dequantize(model: PreTrainedModel, dtype: torch.dtype) -> PreTrainedModel:
    """Unpack quantised weights to the values that matrix products in `dtype` saw in training."""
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


@torch.no_grad()
def rounding_loss(
    before: Iterable[Tensor], after: Iterable[Tensor], dtype: torch.dtype
) -> tuple[float, float]:
    """(the share of the update that survives rounding to `dtype`, the error's norm over its norm)

    An update that is small beside a weight's last bit rounds away, or drowns in rounding noise.
    """
    dot = error_squared = update_squared = 0.0
    for pair in zip(before, after, strict=True):
        chunks = (weight.flatten().split(quantization.PIECE_VALUES) for weight in pair)
        for old, new in zip(*chunks, strict=True):
            update, error = new.float() - old.float(), new.to(dtype).float() - new.float()
            dot += float((error * update).sum())
            error_squared += float(error.square().sum())
            update_squared += float(update.square().sum())
    if not update_squared:
        return 1.0, 0.0
    return 1 + dot / update_squared, (error_squared / update_squared) ** 0.5


@torch.no_grad()
def runs_in_float16(model: Any, tokenizer: Any) -> bool:
    """A model that was trained in bfloat16 may have activations beyond float16's range."""
    if refuses_float16(model.config):
        return False
    peaks = [0.0]

    def record(_: Any, inputs: Any, output: Any) -> None:
        for part in (*inputs, *(output if isinstance(output, tuple) else [output])):
            if isinstance(part, Tensor) and part.is_floating_point() and part.numel():
                peaks.append(float(part.abs().max()))

    # The largest are at a text's first token, and at the first that ends a sentence or a line.
    texts = [_TEXT, f"{tokenizer.bos_token or ''}{_TEXT}{tokenizer.eos_token or ''}"]
    with suppress(TemplateError, TypeError, ValueError):  # it has none, or one for other messages
        chat = [{"role": "user", "content": _TEXT}]
        texts.append(
            tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
        )
    size = model.config.get_text_config().vocab_size
    with ExitStack() as hooks, quantization.Dequantizer(model, torch.float32).applied():
        for module in model.modules():
            hooks.enter_context(module.register_forward_hook(record))
        for text in texts:
            if ids := [i for i in tokenizer.encode(text, add_special_tokens=False) if i < size]:
                model(input_ids=torch.tensor([ids[:128]]), use_cache=False)
    return all(HEADROOM * peak < torch.finfo(torch.float16).max for peak in peaks)
