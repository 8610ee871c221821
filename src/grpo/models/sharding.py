"""A model that no process holds whole: each reads only its own shard of every weight."""

from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
import transformers
from torch import nn
from transformers import PreTrainedModel

from grpo.errors import UserError
from grpo.models import families
from grpo.models.layers import blocks
from grpo.models.policy import PolicyModel, with_views
from grpo.models.streaming import whole

# By model, until its PolicyModel takes them. Not an attribute, since the model is copied meanwhile.
_shards: WeakKeyDictionary[nn.Module, dict[nn.Parameter, Any]] = WeakKeyDictionary()
LEAST_LAYERS = 2


def loading_keywords(meta_model: PreTrainedModel, processes: int) -> dict[str, Any]:
    """For `from_pretrained`, which then gives each weight as a DTensor, cut as FSDP2 cuts it."""
    if not hasattr(meta_model, "fsdp_plan"):
        raise UserError(
            f"--shard with vLLM needs a newer transformers than {transformers.__version__}, to "
            "load the model in shards. Upgrade it."
        )
    from transformers.distributed.configuration_utils import DistributedConfig

    plan = None if meta_model.fsdp_plan else {meta_model.base_model_prefix: "free_full_weight"}
    return {"distributed_config": DistributedConfig(fsdp_size=processes, fsdp_plan=plan)}


def without_weights(sharded: PreTrainedModel, meta_model: Any) -> PreTrainedModel:
    """`meta_model` as the loaded model, but with weights that have a shape and take no memory.

    An adapter can go on that as on any model, which transformers' own FSDP wrappers would prevent.
    """
    nothing, shards, by_old = torch.zeros((), device=sharded.device), {}, {}
    for name, old in list(meta_model.named_parameters(remove_duplicate=False)):
        if old not in by_old:
            by_old[old] = nn.Parameter(nothing.expand(old.shape))
            shards[by_old[old]] = sharded.get_parameter(name).detach()
        _put(meta_model, name, by_old[old])
    for name, buffer in sharded.named_buffers(remove_duplicate=False):
        _put(meta_model, name, buffer)
    for name in ("generation_config", "name_or_path", "_weight_conversions"):
        setattr(meta_model, name, getattr(sharded, name, None))
    _shards[meta_model] = shards
    return meta_model  # type: ignore[no-any-return]


def take_shards(model: PreTrainedModel) -> dict[nn.Parameter, Any] | None:
    return _shards.pop(model, None)


def first_layers(policy: PolicyModel) -> PolicyModel:
    """For the self-test, a whole model of few layers, with each kind. All ranks ask together."""
    if policy.shards is None:
        return policy
    model, adapter = with_views((policy.model, policy.adapter), policy.model)
    config, text = model.config.get_text_config(), families.text_model(model)
    depth, kinds = config.num_hidden_layers, list(getattr(config, "layer_types", None) or ())
    count = min(depth, max([LEAST_LAYERS, *(kinds.index(kind) + 1 for kind in kinds)]))
    own = set(blocks(text))
    for layers in list(text.modules()):
        if isinstance(layers, nn.ModuleList) and len(layers) == depth and layers[0] in own:
            del layers[count:]
    by_layer = {k: x for k, x in vars(config).items() if isinstance(x, list) and len(x) == depth}
    vars(config).update({k: x[:count] for k, x in by_layer.items() if "token" not in k})
    config.num_hidden_layers = count
    for name, weight in model.named_parameters():
        if (shard := policy.shards.get(policy.model.get_parameter(name))) is not None:
            weight.data = whole(shard)
    return replace(policy, model=model, adapter=adapter, shards=None)


def _put(model: nn.Module, name: str, tensor: torch.Tensor) -> None:
    path, _, last = name.rpartition(".")
    setattr(model.get_submodule(path), last, tensor)
