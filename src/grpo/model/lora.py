"""LoRA adapters through peft, which is imported only once a model has one.

peft puts its layers inside the model. We run that model, and keep the wrapper for saving.
"""

import copy
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from grpo.errors import UserError, describe
from grpo.model.families import (
    LINEAR_LAYERS,
    is_multimodal,
    is_transposed,
    linear_weight,
    text_model,
)
from grpo.model.layers import copy_with
from grpo.model.storage import is_4bit, is_foreign, is_narrow, quantised_data

if TYPE_CHECKING:
    from peft import PeftModel

# The update is scaled by ALPHA / rank. With a fixed ALPHA, one learning rate suits most ranks.
ALPHA = 32
MAX_RANK = 4096
ALL_LINEAR = "all-linear"
_WRAPPER = "_grpo_adapter"
_MERGE_IT = "Merge it into its base model with peft's merge_and_unload(), and pass the result."


def add_adapter(
    model: PreTrainedModel,
    rank: int,
    everywhere: bool = False,
    alpha: float | None = None,
    targets: Sequence[str] = (),
) -> "PeftModel":
    """A fresh adapter on the text model's linear layers, or on `targets`. It starts as no change.

    `everywhere` leaves the choice to peft, which adds vision towers and a mixture's experts.
    """
    from peft import LoraConfig, get_peft_model

    if not 1 <= rank <= MAX_RANK:
        raise UserError(f"--lora-rank must be from 1 to {MAX_RANK}, not {rank}.")
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=_whole_if_possible(alpha or ALPHA),
        target_modules=ALL_LINEAR if everywhere else _targets(model, targets),
        fan_in_fan_out=any(map(is_transposed, model.modules())),
    )
    try:
        # A failure leaves layers replaced and weights frozen, so a copy without data goes first.
        hollow = {id(p): nn.Parameter(p.data.to("meta"), False) for p in model.parameters()}
        get_peft_model(copy_with(model, hollow | quantised_data(model)), copy.deepcopy(config))
    except ValueError as error:
        raise UserError(
            f"peft cannot adapt all linear layers of this model. Leave out --lora-rank, or pass "
            f"an adapter of your own as the model. {describe(error):.300}"
        ) from None
    adapter: Any = get_peft_model(model, config)
    # The caller holds only `model`, and may pass it again. Through `vars`, it is no submodule.
    vars(model)[_WRAPPER] = adapter
    return adapter  # type: ignore[no-any-return]


def _targets(model: PreTrainedModel, targets: Sequence[str]) -> str | list[str]:
    """An adapter on a mixture's experts would make a copy of them all in each pass."""
    has_experts = any(name.endswith(".experts") for name, _ in model.named_modules())
    named = None if list(targets) in ([], [ALL_LINEAR]) else _named_layers(model, targets)
    if not (has_experts or is_multimodal(model.config)):
        return list(targets) if named else ALL_LINEAR
    inside = set(text_model(model).modules())
    linears = [n for n, m in model.named_modules() if m in inside and isinstance(m, LINEAR_LAYERS)]
    linears = named or linears
    if has_experts:  # given a pattern, peft would look for experts again
        return linears
    # A pattern, since peft would cut a list down to the shortest endings that fit.
    return "|".join(sorted({re.sub(r"\\\.\d+\\\.", r"\\.\\d+\\.", re.escape(n)) for n in linears}))


def _named_layers(model: PreTrainedModel, targets: Sequence[str]) -> list[str]:
    """peft would pass over a mistyped name in silence, and would match a vision tower's too."""
    inside = {*text_model(model).modules(), model.get_output_embeddings()}
    kinds = *LINEAR_LAYERS, nn.Embedding
    layers = [n for n, m in model.named_modules() if m in inside and isinstance(m, kinds)]
    for target in targets:
        if not any(_is_named(layer, [target]) for layer in layers):
            known = ", ".join(dict.fromkeys(layer.rpartition(".")[2] for layer in layers))
            raise UserError(f"--lora-targets has {target!r}, which is no layer. Use: {known}.")
    return [layer for layer in layers if _is_named(layer, targets)]


def _is_named(layer: str, targets: Sequence[str]) -> bool:
    return any(f".{layer}".endswith(f".{target}") for target in targets)


def _whole_if_possible(alpha: float) -> Any:
    """peft declares it as an int, and servers read it so."""
    return int(alpha) if alpha == int(alpha) else alpha


def require_shape(adapter: Any, alpha: float | None, targets: Sequence[str]) -> None:
    """An adapter that exists already cannot take another."""
    own = adapter.active_peft_config.lora_alpha
    if alpha not in (None, own):
        raise UserError(f"This adapter has alpha {own}, and not {alpha:g}. Leave out --lora-alpha.")
    layers = [name for name, module in adapter.named_modules() if hasattr(module, "lora_A")]
    fits = all(_is_named(layer, targets) for layer in layers) and all(
        any(_is_named(layer, [target]) for layer in layers) for target in targets
    )
    if list(targets) not in ([], [ALL_LINEAR]) and not fits:
        raise UserError("This adapter is on other layers. Leave out --lora-targets.")


def read_config(name: str) -> Any:
    from peft import PeftConfig

    return PeftConfig.from_pretrained(name)


def load_adapter(base: PreTrainedModel, name: str) -> "PeftModel":
    from peft import PeftModel

    # By default, weights that are missing or fit no layer would only be warned about.
    options: Any = {"is_trainable": True, "torch_device": "cpu", "strict_adapter_check": "error"}
    adapter = PeftModel.from_pretrained(base, name, **options)
    if rounded := [weight for weight in own_weights(adapter) if is_narrow(weight)]:
        for weight in rounded:  # peft made these in the base model's dtype
            weight.data = weight.data.float()
        adapter.load_adapter(name, adapter.active_adapter, **options)
    return adapter


def own_weights(adapter: Any) -> list[nn.Parameter]:
    """Those that are the adapter's, and not its base model's."""
    return [
        w for name, w in adapter.named_parameters() if adapter.active_adapter in name.split(".")
    ]


def saves_whole_layers(config: Any) -> bool:
    return bool(config.modules_to_save or config.trainable_token_indices)


def is_for_text_class(name: str, multimodal: PreTrainedModel) -> bool:
    """Whether this adapter was made on the text-only class of a multimodal model."""
    from peft import load_peft_weights

    parts = tuple(f"base_model.model.{path}." for path, _ in multimodal.named_modules() if path)
    layers = {key.partition(".lora_")[0] + "." for key in load_peft_weights(name, "cpu")}
    return layers.isdisjoint(parts)


def adapter_of(model: nn.Module) -> "PeftModel | None":
    """The wrapper of a model object that has an adapter."""
    if not hasattr(model, "peft_config"):
        return None
    from peft import PeftModel
    from peft.tuners.tuners_utils import BaseTunerLayer

    if isinstance(model, PeftModel):
        return model
    if not any(isinstance(module, BaseTunerLayer) for module in model.modules()):
        return None  # it has been merged
    if _WRAPPER not in vars(model):
        raise UserError(
            "This model holds an adapter's layers but is no PeftModel. Pass the PeftModel, or "
            "the adapter's folder, or load the model afresh."
        )
    adapter: PeftModel = vars(model)[_WRAPPER]
    return adapter


def check_config(config: Any, rank: int | None) -> None:
    if config.peft_type != "LORA":
        fix = "Pass its base model." if config.is_prompt_learning else _MERGE_IT
        raise UserError(
            f"Only LoRA adapters can be trained, and this is {config.peft_type.value}. {fix}"
        )
    if config.task_type not in (None, "CAUSAL_LM"):
        raise UserError(f"This adapter is for {config.task_type}. Pass one for CAUSAL_LM.")
    if config.bias != "none":
        raise UserError(f"This adapter also changes its base model's biases. {_MERGE_IT}")
    if rank not in (None, config.r):
        raise UserError(
            f"This adapter has rank {config.r}, but --lora-rank is {rank}. "
            "Leave out --lora-rank to go on training the adapter."
        )


def make_trainable(adapter: Any) -> None:
    """Train exactly what is saved with the adapter, even if it was loaded for inference."""
    from peft.tuners.lora.variants import DoraEmbeddingVariant, DoraLinearVariant

    status = adapter.get_model_status()
    name = adapter.active_adapter
    if status.enabled is not True or status.merged_adapters or status.active_adapters != [name]:
        raise UserError(
            "The PeftModel must have exactly one active adapter, enabled and not merged. "
            "Call its unmerge_adapter() or set_adapter() first."
        )
    for module in adapter.modules():
        # The others need the wrapper's forward, train mode or a loss of their own.
        variant = vars(module).get("lora_variant", {}).get(name)
        if variant and type(variant) not in (DoraLinearVariant, DoraEmbeddingVariant):
            raise UserError(
                f"This adapter uses {type(variant).__name__}, and only LoRA, rsLoRA and DoRA "
                "can be trained. Pass its base model, with --lora-rank."
            )
    _tie_to_embedding(adapter)
    adapter.requires_grad_(False)
    adapter.set_requires_grad(name)
    config = adapter.active_peft_config
    base = adapter.get_base_model().name_or_path or config.base_model_name_or_path
    if base and Path(base).is_dir():  # now, since the working directory may change
        base = str(Path(base).absolute())
    config.base_model_name_or_path = base or None
    if isinstance(config.target_modules, set):  # each process would save it in another order
        config.target_modules = sorted(config.target_modules)


def _tie_to_embedding(adapter: Any) -> None:
    """With `ensure_weight_tying`, make the output layer's adapter read the embedding's weights.

    peft gives it parameters of its own on the same memory. The optimiser would step those twice,
    and any copy, move or shard would part them, though loading the result ties them again.
    """
    name, model = adapter.active_adapter, adapter.get_base_model()
    for path in getattr(adapter.active_peft_config, "target_modules_to_tie", None) or ():
        embedding, layer = model.get_input_embeddings(), model.get_submodule(path)
        pairs = (
            (layer.lora_A, embedding.lora_embedding_B),
            (layer.lora_B, embedding.lora_embedding_A),
        )
        if not all(torch.equal(own[name].weight.T, source[name]) for own, source in pairs):
            raise UserError(
                f"This adapter has ensure_weight_tying, but its weights for {path} differ from "
                "the embedding's, so it would not load as it was saved. Save it and pass its "
                "folder, which ties them again, or build it without ensure_weight_tying."
            )
        for own, source in pairs:
            own[name] = _TiedLinear(source[name])


class _TiedLinear(nn.Module):
    """A linear layer whose weight is the transpose of another layer's. It saves as nn.Linear."""

    bias = None

    def __init__(self, source: nn.Parameter) -> None:
        super().__init__()
        self.source = source

    @property
    def weight(self) -> Tensor:
        return self.source.T

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs @ self.source

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination[f"{prefix}weight"] = self.weight.detach().contiguous()

    def _load_from_state_dict(self, *_: Any) -> None:
        """The other layer loads the weight."""


def save_adapter(adapter: Any, folder: Path) -> None:
    name = adapter.active_adapter
    adapter.save_pretrained(str(folder), selected_adapters=[name])
    if name != "default":  # peft puts it in a subfolder, where it does not look when loading
        for file in list((folder / name).iterdir()):
            file.replace(folder / file.name)
        (folder / name).rmdir()


def unfamiliar_layer(model: nn.Module) -> str | None:
    """An adapted layer that the fast path was not written for.

    The trial run cannot find these, since a fresh adapter changes nothing yet.
    """
    from peft.tuners.lora import Embedding, Linear
    from peft.tuners.tuners_utils import BaseTunerLayer

    for name, module in model.named_modules():
        unknown = isinstance(module, BaseTunerLayer) and type(module) not in (Linear, Embedding)
        if unknown and not is_foreign(module.get_base_layer()):
            return str(name)
    return None


def adapted_linears(model: nn.Module) -> set[nn.Module]:
    from peft.tuners.lora import Linear, LoraLayer

    layers: list[Any] = [module for module in model.modules() if isinstance(module, LoraLayer)]
    return {layer for layer in layers if type(layer) is Linear or is_4bit(layer.get_base_layer())}


def factors(layer: Any) -> tuple[Tensor, Tensor] | None:
    """([rank, in], [out, rank] with the scale in it), if their product is all that it adds."""
    names = set(layer.active_adapters) & set(layer.lora_A)
    if len(names) != 1 or layer.use_dora[name := names.pop()] or layer.lora_bias[name]:
        return None
    return layer.lora_A[name].weight, layer.scaling[name] * layer.lora_B[name].weight


@torch.no_grad()
def merged(layer: Any) -> tuple[Tensor, Tensor | None]:
    """The [out, in] weight and the bias of one linear layer that equals this adapted one."""
    base = layer.get_base_layer()
    weight, bias = linear_weight(base), base.bias
    for name in set(layer.active_adapters) & set(layer.lora_A):  # one at most
        down, up, scale = layer.lora_A[name], layer.lora_B[name], layer.scaling[name]
        weight = torch.addmm(weight, up.weight, down.weight, alpha=scale)
        if layer.use_dora[name]:
            weight *= (layer.lora_magnitude_vector[name].weight / weight.norm(dim=1))[:, None]
        if up.bias is not None:
            bias = scale * up.bias + (0 if bias is None else bias)
    return weight.contiguous(), bias
