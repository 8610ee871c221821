"""The chat templates that TRL ships, each with a tokenizer, and with replies in its own form."""

import copy
import re
import string
from contextlib import suppress
from functools import cache, cached_property
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

from tokenizers import AddedToken, Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast
from trl import chat_template_utils as trl

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
# Without TRL's own rewritings, and those that TRL can use only through an image processor.
_LEFT_OUT = re.compile(r"_training|idefics|llava|smolvlm")
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if not _LEFT_OUT.search(path.stem))

_CONTROL = re.compile(
    r"<[|\uff5c][\w\u2581]+[|\uff5c]?>|<\w+\|>|<\|\"\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]"
)
_PLAIN_TAGS = re.compile(r"</?(?:tool_call|tool_response|assistant)>")
# What models' generation configs list, beside the token that closes a last reply.
_OTHER_ENDS = {
    "glm": ["<|user|>", "<|observation|>"],
    "gptoss": ["<|call|>"],
    "gemma4": ["<|tool_response>"],
    "diffusion_gemma": ["<|tool_response>"],
    "olmo3": ["<|im_end|>"],
    "phi": ["<|end|>"],
    "llama3_1_v2": ["<|eot_id|>"],
}
THOUGHT, ANSWER = "not 3", "7"


class ChatModel:
    def __init__(self, name, thinking):
        """`thinking` is True or False, or None where the template has no such switch."""
        self.name, self.tokenizer = name, _tokenizer(name)
        self.options = dict.fromkeys(switches(name), thinking)
        others = [t for start, ends in _OTHER_ENDS.items() if name.startswith(start) for t in ends]
        vocabulary = self.tokenizer.get_added_vocab()
        self.listed_ends = [vocabulary[t] for t in ("</s>", *others) if t in vocabulary]

    @cached_property
    def ends(self):
        closing = trl.get_chat_template_end_of_turn_token_id(self.tokenizer)
        return {*self.listed_ends, closing} - {None}

    @property
    def with_parser(self):
        """The tokenizer with TRL's `response_template`, or None if TRL has none for it."""
        return _with_parser(self.name)

    def render(self, messages, tools=None, **more):
        given = self.options | more | {"tools": tools, "tokenize": False}
        try:
            return self.tokenizer.apply_chat_template(messages, **given)
        except TypeError:  # DeepSeek's take a call's arguments only as text
            given["chat_template"] = trl.get_training_chat_template(self.tokenizer)
            return self.tokenizer.apply_chat_template(messages, **given)

    def ids(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def text(self, ids):
        return self.tokenizer.decode(list(ids))

    def would_sample(self, chat, message, tools=None):
        """The ids with which the model says this, and thinks first if its prompt lets it."""
        prompt = self.render(chat, tools, add_generation_prompt=True)
        calls = [call["function"]["name"] for call in message.get("tool_calls", ())]
        results = [{"role": "tool", "name": name, "content": "?"} for name in calls]
        thoughtful = message | dict.fromkeys(("reasoning_content", "thinking"), THOUGHT)
        is_open = prompt.rstrip().endswith("<think>")
        for each in (thoughtful, message) if is_open or all(self.options.values()) else (message,):
            whole = self.render([*chat, each, *results], tools)
            if whole.startswith(prompt) and (not is_open or THOUGHT in whole[len(prompt) :]):
                text = whole[len(prompt) :]
                break
        else:  # the template writes a past reply otherwise than it asks for a new one
            header = re.sub(r"(\s*</?think>\s*|<\|channel>thought\n<channel\|>)+\Z", "", prompt)
            count = whole[: len(header)].count(header[-12:])
            text = whole.split(header[-12:], max(count, header.count(header[-12:])))[-1]
            text = re.sub(r"\A\s*(<think>)?\s*</think>\s*", "", text)
            text = f"{THOUGHT}\n</think>\n\n{text}" if is_open else text
        ids = self.ids(text)
        last = next((place for place, id_ in enumerate(ids) if id_ in self.ends), None)
        return [*ids, self.listed_ends[-1]] if last is None else ids[: last + 1]


@cache
def source(name):
    return (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")


def switches(name):
    """The options with which this template turns thinking on and off."""
    found = ["enable_thinking"] if "enable_thinking" in source(name) else []
    return found or (["thinking"] if "not thinking is defined" in source(name) else [])


@cache
def _with_parser(name):
    return trl.add_response_schema(copy.copy(_tokenizer(name))) if has_parser(name) else None


@cache
def has_parser(name):
    with suppress(ValueError):
        return bool(trl.add_response_schema(SimpleNamespace(chat_template=source(name))))
    return False


@cache
def _tokenizer(name):
    """A token for each character, and for each of the template's tags."""
    letters = dict.fromkeys(["<s>", "</s>", *string.printable, *source(name)])
    backend = Tokenizer(models.BPE({token: id_ for id_, token in enumerate(letters)}, []))
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    backend.add_special_tokens(sorted(set(_CONTROL.findall(source(name)))))
    tags = {"<think>", "</think>", *_PLAIN_TAGS.findall(source(name))}
    backend.add_tokens([AddedToken(tag, normalized=False) for tag in sorted(tags)])
    is_deepseek = name.startswith("deepseek")
    end = "<\uff5cend\u2581of\u2581sentence\uff5c>" if is_deepseek else "</s>"
    named = {"bos_token": "<s>", "eos_token": end, "pad_token": "</s>"}
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=source(name), **named)
