"""Choose the dtype in which what training changed survives."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import torch
from jinja2 import TemplateError
from torch import Tensor

from grpo.models import families, quantization

LEAST_KEPT, MOST_ERROR = 0.95, 0.25
HEADROOM = 2  # other texts may give larger activations than the one that is tried
_TEXT = "Question: what is 12 + 30?\n\nThe answer is 42.\n"


@dataclass
class Rounding:
    """An update that is small beside a weight's last digit rounds away, or drowns in noise."""

    dtype: torch.dtype
    _along: float = 0.0  # the error, projected on the update
    _error: float = 0.0  # this and the next are squared norms
    _update: float = 0.0

    def count(self, start: Tensor, trained: Tensor) -> None:
        update, error = trained - start, trained.to(self.dtype).float() - trained
        self._along += float((error * update).sum())
        self._error += float(error.square().sum())
        self._update += float(update.square().sum())

    @property
    def kept(self) -> float:
        """The share of the update that survives."""
        return 1 + self._along / self._update if self._update else 1.0

    @property
    def error(self) -> float:
        """The size of what rounding changes, over that of the update."""
        return float((self._error / self._update) ** 0.5) if self._update else 0.0

    @property
    def is_faithful(self) -> bool:
        return self.kept >= LEAST_KEPT and self.error <= MOST_ERROR


@torch.no_grad()
def measure(
    dtypes: Sequence[torch.dtype], starts: Iterable[Tensor], trained: Iterable[Tensor]
) -> list[Rounding]:
    roundings = list(map(Rounding, dtypes))
    for start, weight in zip(starts, trained, strict=True):
        parts = (each.flatten().split(quantization.PIECE_VALUES) for each in (start, weight))
        for before, after in zip(*parts, strict=True):
            for rounding in roundings:
                rounding.count(before.float(), after.float())
    return roundings


@torch.no_grad()
def runs_in_float16(model: Any, tokenizer: Any) -> bool:
    """A model that was trained in bfloat16 may have activations beyond float16's range."""
    if families.refuses_float16(model.config):
        return False
    peaks = [0.0]

    def note(_: Any, inputs: Any, output: Any) -> None:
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
            hooks.enter_context(module.register_forward_hook(note))
        for text in texts:
            if ids := [i for i in tokenizer.encode(text, add_special_tokens=False) if i < size]:
                model(input_ids=torch.tensor([ids[:128]]), use_cache=False)
    return all(HEADROOM * peak < torch.finfo(torch.float16).max for peak in peaks)
