"""Add, load, check and save LoRA adapters, through peft.

peft puts its layers inside the model. We run that model, and keep the wrapper for saving.
It is slow to import, so only what has an adapter in hand imports it.
"""

import copy
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors.torch import load, save_file
from torch import Tensor, nn
from transformers import PreTrainedModel

from grpo.errors import UserError, describe
from grpo.models import families
from grpo.models.layers import copy_with
from grpo.models.quantization import is_4bit, is_16bit, is_foreign, quantised_data

if TYPE_CHECKING:
    from peft import PeftModel

# The update is scaled by ALPHA / rank. With a fixed ALPHA, one learning rate suits most ranks.
ALPHA = 32
ALL_LINEAR = "all-linear"
_WRAPPER, _BASE_KEYS = "_grpo_adapter", "_grpo_base_keys"
_LOADING: Any = {"is_trainable": True, "torch_device": "cpu", "strict_adapter_check": "ignore"}
# Initialisations that change the base. peft does the first kind again at each load. The second
# takes data or random numbers.
_REPEATED, _UNREPEATABLE = ("pissa", "olora", "loftq"), ("pissa_niter", "corda", "astra", "lora_ga")
# These need the wrapper's forward, or other adapters, and have no plain weights to merge into.
_REFUSED_VARIANTS = "ALora", "Arrow", "QALora"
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

    number: Any = alpha or ALPHA
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=int(number) if number == int(number) else number,  # servers expect an int
        target_modules=ALL_LINEAR if everywhere else _targets(model, targets),
        fan_in_fan_out=any(map(families.is_transposed, model.modules())),
    )
    try:
        # A failure leaves layers replaced and weights frozen, so try a meta-device copy first.
        on_meta = {id(p): nn.Parameter(p.data.to("meta"), False) for p in model.parameters()}
        get_peft_model(copy_with(model, on_meta | quantised_data(model)), copy.deepcopy(config))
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
    """peft's `target_modules`. An adapter on MoE experts would copy them all in each pass."""
    has_experts = any(name.endswith(".experts") for name, _ in model.named_modules())
    named = None if list(targets) in ([], [ALL_LINEAR]) else _named_layers(model, targets)
    if not (has_experts or families.is_multimodal(model.config)):
        return list(targets) if named else ALL_LINEAR
    inside, kinds = set(families.text_model(model).modules()), families.LINEAR_LAYERS
    linears = named or [n for n, m in model.named_modules() if m in inside and isinstance(m, kinds)]
    if has_experts:  # given a pattern, peft would look for experts again
        return linears
    # A pattern, since peft would cut a list down to the shortest endings that fit.
    return "|".join(sorted({re.sub(r"\\\.\d+\\\.", r"\\.\\d+\\.", re.escape(n)) for n in linears}))


def _named_layers(model: PreTrainedModel, targets: Sequence[str]) -> list[str]:
    """The text model's layers that `targets` name. peft would ignore a mistyped name."""
    inside = {*families.text_model(model).modules(), model.get_output_embeddings()}
    kinds = *families.LINEAR_LAYERS, nn.Embedding
    layers = [n for n, m in model.named_modules() if m in inside and isinstance(m, kinds)]
    for target in targets:
        if not any(_is_named(layer, [target]) for layer in layers):
            known = ", ".join(dict.fromkeys(layer.rpartition(".")[2] for layer in layers))
            raise UserError(f"--lora-targets has {target!r}, which is no layer. Use: {known}.")
    return [layer for layer in layers if _is_named(layer, targets)]


def _is_named(layer: str, targets: Sequence[str]) -> bool:
    return any(f".{layer}".endswith(f".{target}") for target in targets)


def require_shape(adapter: Any, alpha: float | None, targets: Sequence[str]) -> None:
    """Refuse an alpha or targets that differ from an existing adapter's."""
    own = adapter.active_peft_config.lora_alpha
    if alpha not in (None, own):
        raise UserError(f"This adapter has alpha {own}, and not {alpha:g}. Leave out --lora-alpha.")
    layers = [name for name, module in adapter.named_modules() if hasattr(module, "lora_A")]
    fits = all(_is_named(layer, targets) for layer in layers) and all(
        any(_is_named(layer, [target]) for layer in layers) for target in targets
    )
    if list(targets) not in ([], [ALL_LINEAR]) and not fits:
        raise UserError("This adapter is on other layers. Leave out --lora-targets.")


def load_adapter(base: PreTrainedModel, name: str, initialises: bool = True) -> "PeftModel":
    """Without `initialises`, an initialisation such as PiSSA has changed the base already."""
    from peft import PeftConfig, PeftModel

    try:
        config: Any = PeftConfig.from_pretrained(name)
        config.init_lora_weights = config.init_lora_weights if initialises else True
        adapter = PeftModel.from_pretrained(base, name, config=config, **_LOADING)
        for weight in filter(is_16bit, own_weights(adapter)):  # peft used the base's dtype
            weight.data = weight.data.float()
        _load_weights(adapter, name)
        _save_with(adapter, read_weights(name))
    except Exception as error:  # peft, safetensors and torch each raise their own kinds
        cause = " ".join(describe(error).split())
        raise UserError(
            f"Cannot put the adapter {name} on {base.name_or_path}. Check that its "
            f"weights are complete and made for that model. {cause:.400}"
        ) from None
    return adapter


def read_weights(name: str) -> dict[str, Tensor]:
    """Those of the adapter in this folder, or with this Hub name."""
    from peft import load_peft_weights

    return load_peft_weights(name, "cpu")


def _load_weights(adapter: Any, name: str) -> None:
    """Load strictly. peft's own strict check refuses some files that peft wrote.

    With a resized embedding, it saves a wrapper's weights twice, and never reads the second copy.
    """
    report = adapter.load_adapter(name, adapter.active_adapter, **_LOADING)
    twice = r"\.modules_to_save\.|\.token_adapter\.trainable_tokens_delta"
    unexpected = [key for key in report.unexpected_keys if not re.search(twice, key)]
    for kind, keys in {"missing": report.missing_keys, "unexpected": unexpected}.items():
        if keys:
            raise ValueError(f"{kind} adapter keys: {', '.join(keys)}")


def copy_of(adapter: Any, weights_from: str | None = None) -> Any:
    """A copy that shares the base weights, optionally loaded from the adapter `weights_from`."""
    held = read_weights(weights_from).keys() if weights_from else ()
    named = adapter.named_parameters(remove_duplicate=False)
    own = {*own_weights(adapter), *(weight for name, weight in named if name in held)}
    other = copy_with(adapter, {id(w): w for w in adapter.parameters() if w not in own})
    if weights_from:
        _load_weights(other, weights_from)
    return other


def _save_with(adapter: Any, names: Iterable[str]) -> None:
    """Have these weights of the base model saved with the adapter. peft loads them into it."""
    vars(adapter).setdefault(_BASE_KEYS, set()).update(adapter.state_dict().keys() & set(names))


def save_with_embeddings(adapter: Any) -> None:
    model, own = adapter.get_base_model(), set(own_weights(adapter))
    layers = model.get_input_embeddings(), model.get_output_embeddings()
    frozen = {weight for layer in layers for weight in layer.parameters()} - own
    named = adapter.named_parameters(remove_duplicate=False)
    _save_with(adapter, (n for n, w in named if w in frozen and "original_module" not in n))


def saved_vocabulary(name: str, base: Any) -> int:
    """How many tokens the adapter's weights are for, or 0 if they do not show it."""
    layers = base.get_input_embeddings(), base.get_output_embeddings()
    paths = "|".join(re.escape(path) for path, layer in base.named_modules() if layer in layers)
    ends = r"(token_adapter\.)?(base_layer\.|lora_B\.)?weight|lora_embedding_A"
    for key, weight in read_weights(name).items():
        if re.fullmatch(rf"base_model\.model\.({paths})\.({ends})", key):
            return int(weight.shape[key.endswith("lora_embedding_A")])
    return 0


def own_weights(adapter: Any) -> list[nn.Parameter]:
    """The weights that belong to the adapter, and not to its base model."""
    name = adapter.active_adapter
    own = [w for path, w in adapter.named_parameters() if name in path.split(".")]
    return own + trained_biases(adapter)


def trained_biases(adapter: Any) -> list[nn.Parameter]:
    """The base model's biases that peft's `bias` option trains."""
    ending = {"all": ".bias", "lora_only": ".base_layer.bias"}.get(adapter.active_peft_config.bias)
    wrapped = {adapter.active_adapter, "original_module"}
    named = adapter.named_parameters() if ending else ()
    return [w for path, w in named if path.endswith(ending) and wrapped.isdisjoint(path.split("."))]


def saves_whole_layers(config: Any) -> bool:
    """Outside our passes, such float32 weights would not run inside a bfloat16 model."""
    return bool(config.modules_to_save or config.trainable_token_indices or config.bias != "none")


def changes_base(config: Any) -> bool:
    """Whether its initialisation, such as PiSSA, changes the base model's weights."""
    return _initialisation(config).startswith(_REPEATED + _UNREPEATABLE) or bool(config.kasa_config)


def _initialisation(config: Any) -> str:
    return str(config.init_lora_weights).lower()


def is_for_text_class(name: str, multimodal: PreTrainedModel) -> bool:
    """Whether this adapter was made on the text-only class of a multimodal model."""
    parts = tuple(f"base_model.model.{path}." for path, _ in multimodal.named_modules() if path)
    layers = {key.partition(".lora_")[0] + "." for key in read_weights(name)}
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
    if rank not in (None, config.r):
        raise UserError(
            f"This adapter has rank {config.r}, but --lora-rank is {rank}. "
            "Leave out --lora-rank to go on training the adapter."
        )


def make_trainable(adapter: Any) -> None:
    """Train exactly what is saved with the adapter, even if it was loaded for inference."""
    status = adapter.get_model_status()
    name = adapter.active_adapter
    if status.enabled is not True or status.merged_adapters or status.active_adapters != [name]:
        raise UserError(
            "The PeftModel must have exactly one active adapter, enabled and not merged. "
            "Call its unmerge_adapter() or set_adapter() first."
        )
    for module in adapter.modules():
        if (variant := _variant(module)).startswith(_REFUSED_VARIANTS):
            raise UserError(
                f"This adapter uses {variant}, which cannot be trained or merged. Pass its base "
                "model, with --lora-rank."
            )
    _tie_to_embedding(adapter)
    adapter.requires_grad_(False)
    adapter.set_requires_grad(name)
    for bias in trained_biases(adapter):
        bias.requires_grad_(True)
    config = adapter.active_peft_config
    if _initialisation(config).startswith(_UNREPEATABLE):
        _save_with(adapter, (k for k in adapter.state_dict() if k.endswith(".base_layer.weight")))
        config.init_lora_weights = True
    base = adapter.get_base_model().name_or_path or config.base_model_name_or_path
    if base and Path(base).is_dir():  # now, since the working directory may change
        base = str(Path(base).absolute())
    config.base_model_name_or_path = base or None
    if isinstance(config.target_modules, set):  # each process would save it in another order
        config.target_modules = sorted(config.target_modules)


def _variant(layer: Any) -> str:
    variants = vars(layer).get("lora_variant", {})
    return "".join(type(variants[n]).__name__ for n in variants if n in layer.active_adapters)


def _tie_to_embedding(adapter: Any) -> None:
    """With `ensure_weight_tying`, make the output layer's adapter read the embedding's weights.

    peft gives it parameters of its own on the same memory. The optimiser would step those twice,
    and any copy, move or shard would untie them, though loading the result ties them again.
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
    if base_keys := vars(adapter).get(_BASE_KEYS):
        file, state = folder / "adapter_model.safetensors", adapter.state_dict()
        saved = load(file.read_bytes())
        if missing := base_keys - saved.keys():
            saved |= {key: state[key].to("cpu", copy=True).contiguous() for key in missing}
            save_file(saved, file, {"format": "pt"})


def save_weights(adapter: Any, weights: Mapping[str, Tensor], folder: Path) -> None:
    """For a server: a plain adapter with these weights, which have the model's names."""
    adapter.active_peft_config.save_pretrained(str(folder))
    own = f".{adapter.active_adapter}.weight"
    renamed = {
        f"base_model.model.{name.removesuffix(own)}.weight": weight.cpu().contiguous()
        for name, weight in weights.items()
    }
    save_file(renamed, folder / "adapter_model.safetensors", {"format": "pt"})


def beyond_plain(adapter: Any) -> str | None:
    """What it has besides the two factors on linear layers, which are all that a server applies."""
    from peft.tuners.lora import Linear
    from peft.tuners.tuners_utils import BaseTunerLayer

    config, model = adapter.active_peft_config, adapter.get_base_model()
    layers = [module for module in model.modules() if isinstance(module, BaseTunerLayer)]
    features = {
        "whole layers, tokens or biases": saves_whole_layers(config) or config.lora_bias,
        "changes to its base model": changes_base(config) or vars(adapter).get(_BASE_KEYS),
        "several ranks or scales": config.rank_pattern or config.alpha_pattern,
        "a variant such as DoRA": any(map(_variant, layers)),
        "adapted embeddings or experts": any(type(layer) is not Linear for layer in layers)
        or model.get_output_embeddings() in layers,
    }
    return next((name for name, has in features.items() if has), None)


def unfamiliar_layer(model: nn.Module) -> str | None:
    """An adapted layer that the fast path was not written for.

    The self-test cannot find these, since a fresh adapter changes nothing yet.
    """
    from peft.tuners.lora import Embedding, Linear
    from peft.tuners.tuners_utils import BaseTunerLayer

    for name, module in model.named_modules():
        unknown = isinstance(module, BaseTunerLayer) and type(module) not in (Linear, Embedding)
        if unknown and not is_foreign(module.get_base_layer()):
            return str(name)
        if (variant := _variant(module)) and not variant.startswith(("Dora", "MiCA", "Velora")):
            return str(name)
    return None


def adapted_linears(model: nn.Module) -> set[nn.Module]:
    from peft.tuners.lora import Linear, LoraLayer

    layers: list[Any] = [module for module in model.modules() if isinstance(module, LoraLayer)]
    return {layer for layer in layers if type(layer) is Linear or is_4bit(layer.get_base_layer())}


def _added(layer: Any) -> set[str]:
    """The adapters that it adds to its base. A user's loop may have disabled or merged them."""
    is_off = layer.disable_adapters or layer.merged
    return set() if is_off else set(layer.active_adapters) & set(layer.lora_A)


def factors(layer: Any) -> tuple[Tensor, Tensor] | None:
    """([rank, in], [out, rank] with the scale in it), if their product is all that it adds."""
    names = _added(layer)
    if len(names) != 1 or layer.use_dora[name := names.pop()] or layer.lora_bias[name]:
        return None
    return layer.lora_A[name].weight, layer.scaling[name] * layer.lora_B[name].weight


@torch.no_grad()
def merged(layer: Any) -> tuple[Tensor, Tensor | None]:
    """The [out, in] weight and the bias of one linear layer that equals this adapted one."""
    base = layer.get_base_layer()
    weight, bias = families.linear_weight(base), base.bias
    for name in _added(layer):  # one at most
        down, up, scale = layer.lora_A[name], layer.lora_B[name], layer.scaling[name]
        weight = torch.addmm(weight, up.weight, down.weight, alpha=scale)
        if layer.use_dora[name]:
            weight *= (layer.lora_magnitude_vector[name].weight / weight.norm(dim=1))[:, None]
        if up.bias is not None:
            bias = scale * up.bias + (0 if bias is None else bias)
    return weight.contiguous(), bias
