"""A sequence classifier as a reward. Imported only when one is used, since it needs torch."""

import re
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from grpo.errors import UserError, describe
from grpo.records import Messages, Row


class Classifier:
    """The reward is the first logit on prompt + completion, as in TRL."""

    reads_messages = True  # where the other built-ins read the last reply's text

    def __init__(self, model: Any) -> None:
        source = model.config.name_or_path
        try:
            self._tokenizer: Any = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        except Exception as error:
            raise UserError(
                f"Cannot load the tokenizer of the reward model {source!r}: {describe(error)}. "
                "Load the model from a folder that holds one, or call it in a function of your own."
            ) from error
        self.__name__ = Path(source).name
        self._model = model.eval()
        # The model reads its score at the last token that is not this one.
        pad = self._tokenizer.pad_token_id
        settings = model.config.get_text_config()
        settings.pad_token_id = self._tokenizer.eos_token_id if pad is None else pad

    def __call__(
        self, prompts: Sequence[Any], completions: Sequence[Any], begun: Sequence[str]
    ) -> list[float]:
        # One at a time, so that memory stays small and no score depends on padding.
        return [
            self._score(_joined(*each)) for each in zip(prompts, completions, begun, strict=True)
        ]

    def require_template(self, rows: Sequence[Row]) -> None:
        if seen := next((row for row in rows if row.images), None):
            raise UserError(
                f"{seen.source} has an image, which the reward model {self.__name__} cannot see. "
                "To score the text alone, call it in a function of your own."
            )
        chat = next((row for row in rows if not isinstance(row.prompt, str)), None)
        if chat and not self._tokenizer.chat_template:
            raise UserError(
                f"{chat.source} holds chat messages, but the reward model {self.__name__} has no "
                "chat template. Use text prompts, or call it in a function of your own."
            )

    def checksum(self) -> str:
        """Of the weights, the vocabulary and the chat template, wherever they were loaded from."""
        words = sorted(self._tokenizer.get_vocab().items())
        checksum = zlib.crc32(ascii([words, self._tokenizer.chat_template]).encode())
        for weight in self._model.parameters():
            checksum = zlib.crc32(
                weight.detach().flatten().view(torch.uint8).numpy().data, checksum
            )
        return f"{checksum:08x}"

    @torch.inference_mode()
    def _score(self, text: Any) -> float:
        if not isinstance(text, str):
            text = self._tokenizer.apply_chat_template(text, tokenize=False)
        inputs = self._tokenizer(text, add_special_tokens=False, return_tensors="pt")
        return float(self._model(**inputs.to(self._model.device)).logits[0, 0])


def _joined(prompt: Any, completion: Any, begun: str) -> str | Messages:
    """The prompt with a whole reply, of which it or the policy's template wrote the start."""
    # An empty thought is the template's way to ask for none, and no part of what is judged.
    start = re.sub(r"\A\s*(<think>\s*)?</think>\s*", "", begun)
    if isinstance(completion, str):
        return str(prompt + ("" if prompt.endswith(begun) else start) + completion)
    chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if chat[-1]["role"] == "assistant" and chat[-1].get("content"):
        chat = chat[:-1]
    *earlier, reply = completion
    was_parsed = reply.keys() - {"role", "content"}
    if not (was_parsed or str(reply["content"]).startswith(start.strip())):
        reply = reply | {"content": f"{start}{reply['content']}"}
    return [*chat, *earlier, reply]


def from_module(model: Any) -> Classifier:
    if hasattr(model, "can_generate") and model.can_generate():
        raise UserError(
            f"The reward {type(model).__name__} is a language model. "
            "Pass a sequence classifier, or call it in a function of your own."
        )
    return Classifier(model)


def from_name(name: str) -> Classifier:
    try:
        model, loading = AutoModelForSequenceClassification.from_pretrained(
            name, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
        )
    except Exception as error:
        raise UserError(f"Cannot load the reward model {name}: {describe(error)}") from error
    if missing := loading["missing_keys"]:
        raise UserError(
            f"{name} has no weights for {min(missing)}, so its rewards would be random. "
            "Use a trained sequence classifier."
        )
    if model.config.num_labels != 1:
        raise UserError(
            f"{name} has {model.config.num_labels} labels, and a reward model has one. "
            "Call it in a function of your own, which picks the label."
        )
    return Classifier(model)
