"""How a model is to be held, and whether that fits the device. Both are known before it loads."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from grpo.config.settings import BasePrecision
from grpo.errors import UserError
from grpo.models import families
from grpo.models.forms import BaseForm
from grpo.models.memory import RUNTIME_BYTES, automatic_budget, device_bytes
from grpo.records import Conventions

NF4_BYTES = 0.52  # 4 bits, and the scales of the blocks
USUAL_RANK = 16


@dataclass(frozen=True)
class LoadOptions:
    device: torch.device
    dtype: torch.dtype  # of the matrix work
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
    base_form: BaseForm | None = None  # what exactly `base_precision` stands for, by an adapter

    def under(self, conventions: Conventions) -> "LoadOptions":
        causal, everywhere = conventions.causal_lm_class, conventions.trains_all_layers
        return replace(self, causal_lm_class=causal, trains_all_layers=everywhere)

    def storage(self, config: Any, dtype: torch.dtype | None, adapted: bool) -> BasePrecision:
        """How to hold the weights of a model that comes in `dtype`. `auto`: as they come."""
        wanted, quantised = self.base_precision, quantisation(config)
        frozen = adapted or not self.trains
        if not frozen and (quantised or wanted in ("bfloat16", "nf4")):
            subject = "A quantised model" if quantised else f"--base-precision {wanted}"
            raise UserError(
                f"{subject} needs an adapter, since trained weights are float32. "
                f"Add --lora-rank {USUAL_RANK}."
            )
        if self.shards > 1 and (quantised or wanted in ("bfloat16", "nf4")):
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


def require_fit(name: str, hollow: Any, plan: LoadOptions) -> None:
    """Refuse a model whose weights alone are too much. `hollow` is the model without its data."""
    memory = device_bytes(plan.device)
    if memory is None or (least := least_bytes(hollow, plan)) <= memory:
        return
    room = memory - automatic_budget(plan.device)  # a suggestion must leave room for a pass
    needs = {flags: least_bytes(hollow, other) for flags, other in _alternatives(hollow, plan)}
    fitting = [f"  {flags}  ({size / 1e9:.1f} GB)" for flags, size in needs.items() if size < room]
    advice = "\n".join(["It would fit with:", *fitting]) if fitting else "Use a smaller --model."
    raise UserError(
        f"{name} needs {least / 1e9:.1f} GB before it has read a token, and the "
        f"{plan.device.type} has {memory / 1e9:.1f}. {advice}"
    )


def least_bytes(hollow: Any, plan: LoadOptions) -> int:
    """The weights, their gradients, AdamW's moments and the reference, with no activations."""
    config, head = hollow.config, hollow.get_output_embeddings()
    linears = [m for m in hollow.modules() if isinstance(m, families.LINEAR_LAYERS)]
    shapes = [layer.weight.shape for layer in linears if layer is not head]
    total, in_linears = _count(hollow), sum(shape.numel() for shape in shapes)
    trained = total - sum(weight.numel() for weight in families.unused_by_text(hollow))
    if plan.lora_rank:
        trained = plan.lora_rank * sum(map(sum, shapes))

    storage = plan.storage(config, config.dtype or torch.float32, bool(plan.lora_rank))
    weights = {"float32": 4.0, "bfloat16": 2.0}.get(storage, 0) * total
    if not weights:
        settings = quantisation(config)
        bits = 8 if settings.get("load_in_8bit") else settings.get("bits", 4)
        weights = NF4_BYTES * bits / 4 * in_linears + 2 * (total - in_linears)
    weights += 4 * trained if plan.lora_rank else 0
    # The gradients are freed before the fast sampler makes its copy of float32 weights.
    copies = storage == "float32" and families.fast_path_obstacle(config) is None
    copy = plan.dtype.itemsize * _count(families.text_model(hollow)) if copies else 0
    if not plan.trains:
        return int(RUNTIME_BYTES + weights + copy)
    share = 4 * trained / plan.shards
    lasting = share * (2 + plan.with_reference)
    return int(RUNTIME_BYTES + weights + lasting + max(share, copy))


def _count(model: nn.Module) -> int:
    return sum(weight.numel() for weight in model.parameters())


def _alternatives(hollow: Any, plan: LoadOptions) -> list[tuple[str, LoadOptions]]:
    """(flags, the plan with them), from the least change to the most."""
    found, flags = [], []
    if plan.trains and not plan.lora_rank:
        if plan.with_reference:
            found.append(("--beta 0", replace(plan, with_reference=False)))
        plan, flags = replace(plan, lora_rank=USUAL_RANK), [f"--lora-rank {USUAL_RANK}"]
        found.append((flags[0], plan))
    if plan.shards > 1:
        plan, flags = replace(plan, shards=1), [*flags, "--no-shard"]
    narrow: list[BasePrecision] = [] if quantisation(hollow.config) else ["bfloat16", "nf4"]
    return found + [
        (" ".join([*flags, "--base-precision", name]), replace(plan, base_precision=name))
        for name in narrow
    ]
