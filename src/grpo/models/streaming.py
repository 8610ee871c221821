"""Write a model's weights a layer or so at a time, so that no process need hold them all."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from grpo.models.hub import INDEX, WEIGHTS_FILE, StartingFolder
from grpo.models.policy import PolicyModel
from grpo.models.rounding import dithered

SHARD_BYTES = 2**26  # a file ends with the layer that takes it past this


def whole(weight: Any) -> Tensor:
    """If it is sharded, all ranks must ask together."""
    weight = weight.detach()
    return weight.full_tensor() if hasattr(weight, "full_tensor") else weight  # type: ignore[no-any-return]


def like(weight: Any, value: Tensor) -> Tensor:
    """`value`, or if the weight is sharded, this rank's part of it."""
    if not hasattr(weight, "full_tensor"):
        return value
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value, weight.device_mesh, weight.placements, src_data_rank=None)


def gathered(weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    return ((name, whole(weight)) for name, weight in weights)


def checkpoint_shards(
    policy: PolicyModel, weights: Iterable[tuple[str, Tensor]], dtype: torch.dtype
) -> Iterator[dict[str, Tensor]]:
    """The model with these weights, on the CPU, under the names that its checkpoint has.

    Only matrices are cast. Vectors are small, and some, such as a router's bias, stay wide.
    """
    start = StartingFolder.of(policy.published.source)
    stored = {name for shard in start.shards.values() for name in shard} if start else set()
    shard, size = dict[str, Tensor](), 0
    for _, members in groupby(_with_the_rest(policy, weights), lambda pair: _layer_of(pair[0])):
        layer = {name: _rounded(weight, dtype) for name, weight in members}
        # transformers renames and fuses older checkpoints as it loads, and may forget if it did.
        reverted = revert_weight_conversion(policy.model, layer)
        layer = layer if layer.keys() <= stored and not reverted.keys() <= stored else reverted
        for name, weight in layer.items():
            is_cast = weight.is_floating_point() and weight.ndim > 1
            weight = weight.to("cpu", dtype if is_cast else weight.dtype).contiguous()
            is_part = weight.nbytes != weight.untyped_storage().nbytes()  # safetensors refuses it
            shard[name], size = weight.clone() if is_part else weight, size + weight.nbytes
        if size >= SHARD_BYTES:
            yield shard
            shard, size = {}, 0
    if shard:
        yield shard


def _rounded(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """As the learner rounds it, so before any change of layout."""
    is_matrix = weight.dtype == torch.float32 and weight.ndim > 1
    return dithered(weight) if is_matrix and dtype == torch.bfloat16 else weight


def write_shards(shards: Iterable[dict[str, Tensor]], folder: Path) -> None:
    weight_map, size = dict[str, str](), 0
    for number, shard in enumerate(shards, 1):
        save_file(shard, folder / (file := f"model-{number:05}.safetensors"), {"format": "pt"})
        weight_map |= dict.fromkeys(shard, file)
        size += sum(weight.nbytes for weight in shard.values())
        shard.clear()  # before the next is gathered
    index = {"metadata": {"total_size": size}, "weight_map": weight_map}
    (folder / (WEIGHTS_FILE + INDEX)).write_text(json.dumps(index, indent=2), encoding="utf-8")


def _with_the_rest(
    policy: PolicyModel, weights: Iterable[tuple[str, Tensor]]
) -> Iterator[tuple[str, Tensor]]:
    """After them come the frozen weights and the buffers that they leave out. Tied ones, once."""
    model, seen = policy.model, set()
    for name, weight in weights:
        seen.add(name)
        yield name, weight
    saved = model.state_dict().keys() - seen
    for name, weight in (*model.named_parameters(), *model.named_buffers()):
        if name in saved:
            yield name, weight.detach()


def _layer_of(name: str) -> str:
    """A conversion may join several weights, but only of one layer."""
    found = re.match(r".*?\.\d+\.", name)
    return found[0] if found else name
