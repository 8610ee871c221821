"""Write a model's weights under the names, and in the files, that its starting folder had."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from grpo.models.options import quantisation
from grpo.models.start import INDEX, StartingFolder

WEIGHTS_FILE = "model.safetensors"

# For each file, by name: (the model's tensor, the starting folder's). Either may be absent.
Layout = list[dict[str, tuple[Tensor | None, Tensor | None]]]


def layout_of(model: Any, start: StartingFolder) -> Layout | None:
    """None if the model is not the one in those files, with other values."""
    # transformers renames and fuses older checkpoints as it loads, and may forget whether it did.
    original = revert_weight_conversion(model, model.state_dict())
    return _fitted(original, model, start) or _fitted(model.state_dict(), model, start)


def _fitted(own: dict[str, Tensor], model: Any, start: StartingFolder) -> Layout | None:
    prefix = f"{model.base_model_prefix}."
    layout: Layout = []
    for shard in start.shards.values():
        layout.append({})
        for name, stored in shard.items():
            # GPT-2 and others were published without the prefix that they have once loaded.
            tensor = own.pop(name, None) if name in own else own.pop(prefix + name, None)
            layout[-1][name] = tensor, stored
    pairs = {name: pair for shard in layout for name, pair in shard.items()}
    placed = {name: tensor for name, (tensor, _) in pairs.items() if tensor is not None}
    unloaded = pairs.keys() - placed.keys()
    if quantisation(start.config):  # the scales and tables of weights that are plain now
        layers = tuple(name.removesuffix("weight") for name in placed if name.endswith(".weight"))
        packing = {name for name in unloaded if name.startswith(layers)}
        layout = [{k: v for k, v in shard.items() if k not in packing} for shard in layout]

    places = {tensor.data_ptr() for tensor in placed.values()}
    new = {name: tensor for name, tensor in own.items() if tensor.data_ptr() not in places}
    head = model.get_output_embeddings().weight.data_ptr()  # an adapter may have untied it
    if unloaded and any(tensor.data_ptr() != head for tensor in new.values()):
        return None  # what seems unloaded may be an old weight under another name
    layout[-1] |= {name: (tensor, None) for name, tensor in new.items()}
    return layout


def write_shards(
    layout: Layout, start: StartingFolder, folder: Path, dtype: torch.dtype, converts_all: bool
) -> None:
    """Without `converts_all`, only the weights that have changed take `dtype`."""
    count, files, size = len(layout), dict[str, str](), 0
    for number, (name, shard) in enumerate(zip(start.shards, layout, strict=True), 1):
        if not (name.endswith(".safetensors") and name == Path(name).name) or count == 1:
            name = f"model-{number:05}-of-{count:05}.safetensors" if count > 1 else WEIGHTS_FILE
        values = (_value(*pair, start.stored_dtype, dtype, converts_all) for pair in shard.values())
        tensors = dict(zip(shard, _apart(values), strict=True))
        save_file(tensors, folder / name, {"format": "pt"})
        files |= dict.fromkeys(tensors, name)
        size += sum(tensor.nbytes for tensor in tensors.values())
    if count > 1 or (start.folder / (WEIGHTS_FILE + INDEX)).is_file():
        index = start.read(WEIGHTS_FILE + INDEX)
        index |= {"metadata": index.get("metadata", {}) | {"total_size": size}, "weight_map": files}
        text = json.dumps(index, indent=2, sort_keys=True) + "\n"
        (folder / (WEIGHTS_FILE + INDEX)).write_text(text, encoding="utf-8")


def _value(
    own: Any, stored: Any, usual: torch.dtype, dtype: torch.dtype, converts_all: bool
) -> Tensor:
    if own is None:  # such as a head for speculative decoding, which transformers does not load
        return stored  # type: ignore[no-any-return]
    tensor: Tensor = own.detach().cpu()
    if stored is not None and stored.is_floating_point():
        is_wider = stored.dtype.itemsize > usual.itemsize  # as a router's bias often is
        if is_wider or not converts_all:
            loaded = (stored, stored.to(usual)) if is_wider else (stored,)
            if any(torch.equal(tensor.float(), each.float()) for each in loaded):
                return stored  # type: ignore[no-any-return]
        dtype = stored.dtype if is_wider else dtype
    return tensor.to(dtype) if tensor.is_floating_point() else tensor


def _apart(tensors: Iterator[Tensor]) -> Iterator[Tensor]:
    """safetensors refuses tensors that share memory, as tied ones do."""
    seen = set()
    for tensor in map(Tensor.contiguous, tensors):
        place = tensor.untyped_storage().data_ptr()
        yield tensor.clone() if place in seen else tensor
        seen.add(place)
