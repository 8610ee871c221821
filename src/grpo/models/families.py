"""All that we know about particular model families. The rest of the code asks here.

Any causal language model trains on the plain path. To put a family on the fast path, add it to
FAMILIES, and a tiny model of it to `FAST` in tests/tiny.py, which holds it to the plain path.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D


@dataclass(frozen=True)
class Family:
    """A family whose attention goes through transformers' AttentionInterface.

    Its layers pass their sliding window and soft cap there, so those need no entry.
    """

    logit_scale: Callable[[Any], float] = lambda config: 1.0  # the factor after the output layer
    # Its layers are Llama's: RMS norm, rotary attention, RMS norm, gated MLP. ops/forward.py
    # then runs them in fewer operators. Without it, the model's own layers run.
    llama_block: bool = False
    query_key_norm: bool = False  # that block also has an RMS norm on each query and key head
    multipliers: bool = False  # that model scales its embedding, and what each block adds
    window_in_config: bool = False  # that block's window is the config's, and not its own


_GRANITE = Family(lambda config: 1 / config.logits_scaling, llama_block=True, multipliers=True)
_COHERE = Family(logit_scale=lambda config: config.logit_scale)
# By the `model_type` of the text model. Each is tested, since the self-test at load is short.
FAMILIES = {
    "cohere": _COHERE,
    "cohere2": _COHERE,
    "gemma2": Family(),
    "gemma3_text": Family(),
    "gpt2": Family(),
    "gpt_neox": Family(),
    "granite": _GRANITE,
    "granitemoe": _GRANITE,
    "granitemoehybrid": _GRANITE,  # Granite 4, if it has no Mamba layers
    "llama": Family(llama_block=True),
    "ministral3": Family(),
    "mistral": Family(llama_block=True, window_in_config=True),
    "mixtral": Family(),
    "olmo2": Family(),
    "olmo3": Family(),
    "phi3": Family(),
    "qwen2": Family(llama_block=True),
    "qwen2_5_vl_text": Family(),
    "qwen2_vl_text": Family(),
    "qwen3": Family(llama_block=True, query_key_norm=True),
    "qwen3_moe": Family(),
    "qwen3_vl_text": Family(),
    "smollm3": Family(),
    "starcoder2": Family(),
}
# By the `model_type` of the whole model. In these, an image only gives its placeholders their
# embeddings and positions, whatever else is in the prompt, and attention stays causal.
IMAGE_FAMILIES = {"idefics3", "llava", "qwen2_5_vl", "qwen2_vl", "qwen3_vl", "smolvlm"}
# Hybrids, with the name of the recurrent module in a block. They sample on the fast path, and train
# on the plain one: a recurrent layer cannot run on a prefix tree.
HYBRID_FAMILIES = {"lfm2": "conv", "qwen3_5_text": "linear_attn"}
ATTENTION_LAYERS = {"attention", "full_attention", "sliding_attention"}  # in `config.layer_types`
LINEAR_LAYERS = (nn.Linear, Conv1D)  # GPT-2 has the second, which stores its weight transposed


def family_of(config: Any) -> Family:
    return FAMILIES.get(config.model_type, Family())


def has_llama_block(config: Any) -> bool:
    """Granite 4 has them unless it has experts, or no rotary positions."""
    is_rotary = getattr(config, "position_embedding_type", "rope") == "rope"
    is_dense = not getattr(config, "num_local_experts", 0)
    return family_of(config).llama_block and is_dense and is_rotary


def gated_mlp(block: Any) -> tuple[list[nn.Module], nn.Module, nn.Module]:
    """Of a Llama block: (the layers that give gate and up, the activation, the last layer)."""
    if mlp := getattr(block, "shared_mlp", None):  # Granite 4
        return [mlp.input_linear], mlp.activation, mlp.output_linear
    return [block.mlp.gate_proj, block.mlp.up_proj], block.mlp.act_fn, block.mlp.down_proj


def fast_path_obstacle(config: Any) -> str | None:
    """Why the fast path cannot serve this model, or None if it can."""
    config = config.get_text_config()
    if others := _other_layers(config):
        return f"it has layers of the kind {min(others)}, which cannot run on a prefix tree"
    if config.model_type not in FAMILIES:
        return f"the fast path does not know the family {config.model_type}"
    return None


def _other_layers(config: Any) -> set[str]:
    return set(getattr(config, "layer_types", None) or ()) - ATTENTION_LAYERS


def recurrent_modules(model: Any) -> list[Any]:
    """Of the text model of one of HYBRID_FAMILIES."""
    name = HYBRID_FAMILIES.get(model.config.model_type)
    return [getattr(layer, name) for layer in model.layers if hasattr(layer, name)] if name else []


def layer_counts(config: Any) -> tuple[int, int, int]:
    """How many layers (see all earlier tokens, see a sliding window, are recurrent)."""
    total, kinds = sizes_of(config).layers, getattr(config, "layer_types", None)
    if not kinds:
        return (0, total, 0) if sliding_window(config) else (total, 0, 0)
    sliding = kinds.count("sliding_attention")
    recurrent = sum(kind not in ATTENTION_LAYERS for kind in kinds)
    return total - sliding - recurrent, sliding, recurrent


def state_values(config: Any) -> int:
    """What a recurrent layer of one of HYBRID_FAMILIES keeps for a sequence."""
    if config.model_type == "lfm2":
        return int(config.hidden_size * config.conv_L_cache)
    keys = config.linear_num_key_heads * config.linear_key_head_dim
    values = config.linear_num_value_heads * config.linear_value_head_dim
    convolution = (2 * keys + values) * config.linear_conv_kernel_dim
    return int(convolution + values * config.linear_key_head_dim)


def refuses_float16(config: Any) -> bool:
    """vLLM does, for these."""
    return bool(config.get_text_config().model_type.startswith(("gemma", "glm4", "plamo2")))


def is_multimodal(config: Any) -> bool:
    return config.get_text_config() is not config


def reads_images(config: Any) -> bool:
    return getattr(config, "vision_config", None) is not None


def text_model(model: Any) -> Any:
    """The part from the embedding to the last norm."""
    return model.get_decoder() if is_multimodal(model.config) else model.base_model


def unused_by_text(model: Any) -> list[nn.Parameter]:
    """The weights that a text prompt never reaches, such as those of a vision tower."""
    if not is_multimodal(model.config):
        return []
    used = {*text_model(model).parameters(), *model.get_output_embeddings().parameters()}
    return [weight for weight in model.parameters() if weight not in used]


def logit_cap(config: Any) -> float | None:
    """Logits then become cap * tanh(logit / cap)."""
    return getattr(config, "final_logit_softcapping", None)


def sliding_window(config: Any) -> int | None:
    """How many tokens some layers see, with the token itself."""
    return getattr(config, "sliding_window", None)


def is_unmodified(module: nn.Module, config: Any) -> bool:
    """Whether the module is transformers' own for this family, and nobody has patched it."""
    kind = type(module)
    return (
        kind.__module__.startswith(f"transformers.models.{config.model_type}.")
        and "forward" not in vars(module)
        and getattr(kind.forward, "__module__", "").startswith("transformers.")
    )


def attention_is_replaceable(model: Any) -> bool:
    """Whether ops/padded.py can run this model's attention.

    Its layers must hand their mask to transformers' AttentionInterface without reading it.
    """
    config = model.config.get_text_config()
    return bool(model.is_backend_compatible()) and config._attn_implementation in ("sdpa", "eager")


def can_skip_logits(model: nn.Module) -> bool:
    """Whether its `forward` can give the logits of the last positions alone."""
    return "logits_to_keep" in inspect.signature(model.forward).parameters


def is_transposed(layer: nn.Module) -> bool:
    return isinstance(layer, Conv1D)


def linear_weight(layer: Any) -> Tensor:
    """[out, in], for any of LINEAR_LAYERS."""
    weight: Tensor = layer.weight
    return weight.T if is_transposed(layer) else weight


def context_limit(config: Any) -> int | None:
    """The most tokens that a sequence may have, if the model says."""
    limit = getattr(config, "max_position_embeddings", None)
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        # Past this, one long sequence changes the encoding of every other in its batch.
        limit = rope["original_max_position_embeddings"]
    return limit if limit and limit > 0 else None


@dataclass(frozen=True)
class Sizes:
    """A model's widths, for estimates of memory."""

    layers: int
    hidden: int
    inner: int  # of the MLP, or of all the experts that one token goes through
    heads: int  # 0 if it has no attention
    queries: int  # of one token, over all heads
    keys: int  # the same
    state: int  # of a state-space layer, as in Mamba, or 0


def sizes_of(config: Any) -> Sizes:
    """Some families lack a size, or have one for each layer. Those get a usual value."""

    def size(name: str, otherwise: int) -> int:
        found = vars(config).get(config.attribute_map.get(name, name))
        return found if isinstance(found, int) and found > 0 else otherwise

    hidden, heads = size("hidden_size", 4096), size("num_attention_heads", 1)
    head_size = size("head_dim", hidden // heads)
    inner = size("intermediate_size", 4 * hidden)
    only_attention = getattr(config, "layer_types", None) and not _other_layers(config)
    dense = getattr(config, "num_local_experts", None) == 0  # as some of Granite 4 are
    experts = 1 if dense else size("num_experts_per_tok", 1)
    inner = size("shared_intermediate_size", inner) if dense else inner
    return Sizes(
        layers=size("num_hidden_layers", 32),
        hidden=hidden,
        inner=max(inner, experts * size("moe_intermediate_size", inner)),
        heads=size("num_attention_heads", 0),
        queries=head_size * heads,
        keys=head_size * size("num_key_value_heads", heads),
        state=0 if only_attention else 2 * hidden * size("state_size", size("mamba_d_state", 0)),
    )
