"""Load options: the precision of a model's weights, and whether they fit the device."""

import tomllib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import BaseModel

from grpo.config.settings import BasePrecision
from grpo.errors import UserError
from grpo.models import families
from grpo.models.hub import Source
from grpo.models.memory import Footprint, default_budget, device_bytes
from grpo.models.quantization import is_16bit
from grpo.records import Conventions

NF4_BYTES = 0.52  # 4 bits, and the scales of the blocks
USUAL_RANK = 16
FORM_FILE = "base_form.json"  # peft would warn of a key of ours in its own file
# The settings of BitsAndBytesConfig that decide the weights' values.
_QUANTISER_KEYS = (
    *("load_in_4bit", "bnb_4bit_quant_type", "bnb_4bit_use_double_quant"),
    *("load_in_8bit", "llm_int8_threshold", "llm_int8_skip_modules"),
)


class BaseForm(BaseModel, frozen=True):
    """The dtype and quantisation of an adapter's base model. On another, it computes otherwise."""

    dtype: Literal["float32", "bfloat16", "float16"]
    quantization_config: dict[str, Any] | None = None

    @property
    def name(self) -> BasePrecision:
        if settings := self.quantization_config:
            is_nf4 = settings.get("load_in_4bit") and settings.get("bnb_4bit_quant_type") == "nf4"
            return "nf4" if is_nf4 else "auto"
        return "auto" if self.dtype == "float16" else self.dtype

    @property
    def nearest(self) -> BasePrecision:
        """The --base-precision with about the same memory and the same restrictions."""
        if self.quantization_config:
            return "nf4"
        return "float32" if self.dtype == "float32" else "bfloat16"

    def rounds(self, config: Any) -> bool:
        """Whether loading the checkpoint with this config in this form changes its values."""
        exact = getattr(torch, self.dtype) in (torch.float32, config.dtype)
        return bool(self.quantization_config) or not exact


_NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
BASE_FORMS = {
    "float32": BaseForm(dtype="float32"),
    "bfloat16": BaseForm(dtype="bfloat16"),
    "nf4": BaseForm(dtype="bfloat16", quantization_config=_NF4),
}


def save_base_form(model: Any, folder: Path) -> None:
    frozen = [w for w in model.parameters() if w.is_floating_point() and not w.requires_grad]
    largest = max(frozen, key=torch.numel)
    dtype: Any = str(largest.dtype).removeprefix("torch.") if is_16bit(largest) else "float32"
    quantiser = getattr(model.config, "quantization_config", None)
    settings = {key: getattr(quantiser, key) for key in _QUANTISER_KEYS if hasattr(quantiser, key)}
    form = BaseForm(dtype=dtype, quantization_config=settings or None)
    (folder / FORM_FILE).write_text(form.model_dump_json(indent=2) + "\n", encoding="utf-8")


def read_base_form(adapter: Source) -> BaseForm | None:
    """From the adapter's file, or else its run's settings. None if it was trained elsewhere."""
    run, own = Path(adapter.name).resolve().parent, adapter.file(FORM_FILE)
    path = Path(own) if own else run / "config.toml"
    try:
        if own:
            return BaseForm.model_validate_json(path.read_bytes())
        if Path(adapter.name).is_dir() and (run / "run.json").is_file() and path.is_file():
            settings = tomllib.loads(path.read_text(encoding="utf-8-sig"))
            return BASE_FORMS.get(settings.get("base_precision", "float32"))
    except ValueError:
        raise UserError(
            f"{path} is damaged, and it says which form of its base model this adapter was "
            "trained on. Restore it, or remove it and pass --base-precision."
        ) from None
    return None


@dataclass(frozen=True)
class LoadOptions:
    device: torch.device
    dtype: torch.dtype  # of the matrix products
    base_precision: BasePrecision = "auto"
    lora_rank: int | None = None
    trains: bool = True  # `grpo eval` does not
    with_reference: bool = False
    shards: int = 1  # the processes over which the weights are split
    trust_remote_code: bool = False
    causal_lm_class: bool = False  # these two are as in Conventions
    trains_all_layers: bool = False
    lora_alpha: float | None = None
    lora_targets: tuple[str, ...] = ()
    base_form: BaseForm | None = None  # the exact form behind `base_precision`, from an adapter
    samples_here: bool = True  # and not on a server

    @property
    def loads_shards(self) -> bool:
        return self.shards > 1 and not self.samples_here

    def under(self, conventions: Conventions) -> "LoadOptions":
        causal, everywhere = conventions.causal_lm_class, conventions.trains_all_layers
        return replace(self, causal_lm_class=causal, trains_all_layers=everywhere)

    def storage(self, config: Any, dtype: torch.dtype | None, adapted: bool) -> BasePrecision:
        """How to hold the weights of a model that comes in `dtype`. `auto`: as they come."""
        wanted, quantised = self.base_precision, quantisation(config)
        frozen = adapted or not self.trains
        low_precision = quantised or wanted in ("bfloat16", "nf4")
        if low_precision and not frozen:
            subject = "A quantised model" if quantised else f"--base-precision {wanted}"
            raise UserError(
                f"{subject} needs an adapter, since trained weights are float32. "
                f"Add --lora-rank {USUAL_RANK}."
            )
        if low_precision and self.shards > 1:
            raise UserError(
                "--shard splits float32 weights, and cannot take a quantised model or another "
                "--base-precision. Leave out --shard: each process then holds the frozen weights."
            )
        if quantised:
            is_nf4 = quantised.get("load_in_4bit") and quantised["bnb_4bit_quant_type"] == "nf4"
            if wanted != "auto" and not (wanted == "nf4" and is_nf4):
                raise UserError(
                    f"This model is quantised already, and cannot become {wanted}. "
                    "Leave out --base-precision, or pass the original model."
                )
            return "auto"
        if wanted != "auto":
            return wanted
        if not frozen or self.shards > 1:
            return "float32"
        if dtype is None:  # a model object
            return "auto"
        return "bfloat16" if dtype == self.dtype == torch.bfloat16 else "float32"


def quantisation(config: Any) -> dict[str, Any]:
    found = getattr(config, "quantization_config", None) or {}
    return found if isinstance(found, dict) else found.to_dict()


def require_fit(name: str, meta_model: Any, options: LoadOptions) -> None:
    """Refuse a model whose weights alone do not fit. `meta_model` has shapes and no data."""
    memory = device_bytes(options.device)
    if memory is None or (least := planned_footprint(meta_model, options).peak()) <= memory:
        return
    room = memory - default_budget(options.device)  # a suggestion must leave room for a pass
    others = _alternatives(meta_model, options)
    needs = {flags: planned_footprint(meta_model, other).peak() for flags, other in others}
    fitting = [f"  {flags}  ({size / 1e9:.1f} GB)" for flags, size in needs.items() if size < room]
    advice = "\n".join(["It would fit with:", *fitting]) if fitting else "Use a smaller --model."
    raise UserError(
        f"{name} needs {least / 1e9:.1f} GB before it has read a token, and the "
        f"{options.device.type} has {memory / 1e9:.1f}. {advice}"
    )


def loaded_footprint(model: Any, options: LoadOptions, samples_fast: bool) -> Footprint:
    weights = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    trained = [weight.numel() for weight in model.parameters() if weight.requires_grad]
    in_fp32 = sum(w.numel() for w in model.parameters() if w.dtype == torch.float32)
    return _footprint(options, weights, trained, in_fp32, samples_fast)


def planned_footprint(meta_model: Any, options: LoadOptions) -> Footprint:
    """Of a model that has shapes and no data, once it is loaded with these options."""
    config, head = meta_model.config, meta_model.get_output_embeddings()
    linears = [m for m in meta_model.modules() if isinstance(m, families.LINEAR_LAYERS)]
    shapes = [layer.weight.shape for layer in linears if layer is not head]
    total, in_linears = meta_model.num_parameters(), sum(shape.numel() for shape in shapes)
    unused = set(families.unused_by_text(meta_model))
    trained = [weight.numel() for weight in meta_model.parameters() if weight not in unused]
    if options.lora_rank:
        trained = [options.lora_rank * side for shape in shapes for side in shape]

    storage = options.storage(config, config.dtype or torch.float32, bool(options.lora_rank))
    weights = {"float32": 4.0, "bfloat16": 2.0}.get(storage, 0) * total
    if not weights:
        settings = quantisation(config)
        bits = 8 if settings.get("load_in_8bit") else settings.get("bits", 4)
        weights = NF4_BYTES * bits / 4 * in_linears + 2 * (total - in_linears)
    adapter = sum(trained) if options.lora_rank else 0
    in_fp32 = adapter + (total if storage == "float32" else 0)
    is_hybrid = config.get_text_config().model_type in families.HYBRID_FAMILIES
    samples_fast = is_hybrid or families.fast_path_obstacle(config) is None
    return _footprint(options, int(weights) + 4 * adapter, trained, in_fp32, samples_fast)


def _footprint(
    options: LoadOptions, weights: int, trained: list[int], in_fp32: int, samples_fast: bool
) -> Footprint:
    """`weights` is in bytes. `trained`, for each weight, and `in_fp32` count values."""
    copy = options.dtype.itemsize * in_fp32
    cast = copy if options.dtype != torch.float32 else 0
    # The fast path decodes with a copy. A CPU packs it, and also keeps the cast for training.
    sampling = cast if not samples_fast else copy + (cast if options.device.type == "cpu" else 0)
    sampling *= options.samples_here
    if not options.trains:
        return Footprint(weights, 0, 0, sampling, 0)
    gradients = 4 * sum(trained) // options.shards
    largest = 4 * max(trained, default=0)  # its gradient exists twice more while it is added up
    training = gradients + cast + 2 * largest
    if options.shards > 1:  # it gathers all weights to sample, and a few layers to train
        sampling, training = sampling + weights * options.samples_here, training + 4 * largest
    reference = gradients * options.with_reference
    return Footprint(weights // options.shards, 2 * gradients, reference, sampling, training)


def _alternatives(meta_model: Any, options: LoadOptions) -> list[tuple[str, LoadOptions]]:
    """(flags, the options with them), from the least change to the most."""
    found, flags = [], []
    if options.trains and not options.lora_rank:
        if options.with_reference:
            found.append(("--beta 0", replace(options, with_reference=False)))
        options, flags = replace(options, lora_rank=USUAL_RANK), [f"--lora-rank {USUAL_RANK}"]
        found.append((flags[0], options))
    if options.shards > 1:
        options, flags = replace(options, shards=1), [*flags, "--no-shard"]
    precisions: list[BasePrecision] = [] if quantisation(meta_model.config) else ["bfloat16", "nf4"]
    return found + [
        (" ".join([*flags, "--base-precision", name]), replace(options, base_precision=name))
        for name in precisions
    ]
