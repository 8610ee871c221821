"""The form in which an adapter's base model was held. On another, it is another model."""

import tomllib
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import BaseModel

from grpo.config.settings import BasePrecision
from grpo.errors import UserError
from grpo.models.quantization import is_narrow
from grpo.models.sources import Source

FORM_FILE = "base_form.json"  # peft would warn of a key of ours in its own file
# Those of BitsAndBytesConfig's settings that decide the values.
_QUANTISER_KEYS = (
    *("load_in_4bit", "bnb_4bit_quant_type", "bnb_4bit_use_double_quant"),
    *("load_in_8bit", "llm_int8_threshold", "llm_int8_skip_modules"),
)


class BaseForm(BaseModel, frozen=True):
    """As `from_pretrained` takes it."""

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
        """The name of a form that takes about as much memory, and allows the same."""
        if self.quantization_config:
            return "nf4"
        return "float32" if self.dtype == "float32" else "bfloat16"

    def rounds(self, config: Any) -> bool:
        """Whether the checkpoint with this config has other values in this form."""
        exact = getattr(torch, self.dtype) in (torch.float32, config.dtype)
        return bool(self.quantization_config) or not exact


_NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
NAMED = {
    "float32": BaseForm(dtype="float32"),
    "bfloat16": BaseForm(dtype="bfloat16"),
    "nf4": BaseForm(dtype="bfloat16", quantization_config=_NF4),
}


def record(model: Any, folder: Path) -> None:
    frozen = [w for w in model.parameters() if w.is_floating_point() and not w.requires_grad]
    largest = max(frozen, key=torch.numel)
    dtype: Any = str(largest.dtype).removeprefix("torch.") if is_narrow(largest) else "float32"
    quantiser = getattr(model.config, "quantization_config", None)
    settings = {key: getattr(quantiser, key) for key in _QUANTISER_KEYS if hasattr(quantiser, key)}
    form = BaseForm(dtype=dtype, quantization_config=settings or None)
    (folder / FORM_FILE).write_text(form.model_dump_json(indent=2) + "\n", encoding="utf-8")


def recorded(adapter: Source) -> BaseForm | None:
    """None for an adapter that was trained elsewhere."""
    run, own = Path(adapter.name).resolve().parent, adapter.file(FORM_FILE)
    path = Path(own) if own else run / "config.toml"
    try:
        if own:
            return BaseForm.model_validate_json(path.read_bytes())
        if Path(adapter.name).is_dir() and (run / "run.json").is_file() and path.is_file():
            settings = tomllib.loads(path.read_text(encoding="utf-8-sig"))  # of an earlier release
            return NAMED.get(settings.get("base_precision", "float32"))
    except ValueError:
        raise UserError(
            f"{path} is damaged, and it says which form of its base model this adapter was "
            "trained on. Restore it, or remove it and pass --base-precision."
        ) from None
    return None
