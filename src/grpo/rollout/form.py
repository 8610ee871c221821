"""How a model frames a reply and marks its thought, and how much of that a prompt has written."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from grpo.model.stops import special_tokens
from grpo.records import Messages
from grpo.rollout.options import Options
from grpo.rollout.template import ChatTemplate, as_text, is_begun, shared_start

THINK, END_THINK = "<think>", "</think>"
THOUGHT_FIELDS = ("reasoning_content", "thinking", "reasoning")

_ASKED, _THOUGHT, _SAID = "86751", "86752", "86753"  # stand for the texts of a probe
_USER = {"role": "user", "content": _ASKED}
_THINKING = {"enable_thinking": True, "thinking": True}
_TAG = r"[<\[◁]\|?/?[\w:]*(?i:think|thought|reasoning)\w*\|?[>\]▷]"
_TAIL_CHARACTERS = 200


class ReplyForm:
    """It is read from the tokenizer's `response_template`, and from what the chat template writes.

    `opening` and `closing` mark a thought. `field` is the key under which the template reads one.
    `before` and `after` frame a reply that has none, as `<|channel|>final<|message|>` does.
    """

    def __init__(self, tokenizer: Any, template: ChatTemplate, options: Options) -> None:
        self._template, self._starts = template, dict[str, str]()
        thinking, reply = options | _THINKING, {"role": "assistant", "content": _SAID}
        prompt, plain = self._probe([], thinking), self._probe([reply], thinking)
        thoughts = {f: self._probe([reply | {f: _THOUGHT}], thinking) for f in THOUGHT_FIELDS}
        shown = [field for field, text in thoughts.items() if _THOUGHT in text]
        named = [field for field in THOUGHT_FIELDS[:1] if template.mentions(field)]
        self.field = next(iter(shown + named), None)
        thought = thoughts[shown[0]] if shown else ""
        self.opening, self.closing = (
            _parsers_marks(tokenizer) or _templates_marks(prompt, thought) or (THINK, END_THINK)
        )
        gap = thought.partition(_THOUGHT)[2].partition(_SAID)[0]
        self._gap = gap if self.closing in gap else ""
        tag = f"(?:{re.escape(self.opening)}|{re.escape(self.closing)}|<answer>|{_TAG})"
        self._tag, self._tail = re.compile(tag), re.compile(rf"(?:{tag}\s*)+\Z")
        self._written_out = re.compile(rf"(?i:assistant)\S*?\s*(?={tag})")

        head, found, tail = plain.partition(_SAID)
        before = head.removeprefix(self._header(prompt, plain))
        self.before = before if found and not self._tag.search(before) else ""
        closers = [token for token in special_tokens(tokenizer) if tail.startswith(token)]
        self.after = max(closers, key=len, default="")
        self.silent_ids = self._silent_ids(tokenizer, plain + self._probe([reply, _USER], options))

    def begun_in(self, text: str, options: Options, chat: Messages | None = None) -> str:
        """The start of the reply, with which this prompt from the template ends."""
        if chat and is_begun(chat):
            with suppress(Exception):  # a template may need more than the messages before it
                (prompt,) = self._template.render([chat[:-1]], options)
                head = prompt.removesuffix(self.begun_in(prompt, options))
                if text.startswith(head):
                    return text.removeprefix(head).removeprefix(self.before)
            return as_text(chat[-1]["content"])
        if (key := repr({k: v for k, v in options.items() if k != "tools"})) not in self._starts:
            prompt = self._probe([], options)
            plain = self._probe([{"role": "assistant", "content": _SAID}], options)
            self._starts[key] = prompt.removeprefix(self._header(prompt, plain))
        own = self._starts[key]
        return own if own and text.endswith(own) else self._last_tags(text)

    def begun_in_bare(self, text: str) -> str:
        """Instructions name the tags too, so only those at the end or after a role's name count."""
        if headers := list(self._written_out.finditer(text)):
            start = text[headers[-1].end() :]
            if self.is_thinking(start) and self.closing not in start:
                return start
        return self._last_tags(text)

    def is_thinking(self, reply: str) -> bool:
        """Whether it ends inside a thought."""
        return reply.rpartition(self.closing)[2].lstrip().startswith(self.opening)

    def end_of_thought(self, begun: str) -> str:
        """The closing mark, with the white space that the template puts around it."""
        return self._gap or (f"\n{self.closing}\n\n" if begun.endswith("\n") else self.closing)

    def tagged(self, text: str) -> str:
        """Without its frame, and with `<think>` and `</think>` for the model's own marks."""
        text = text.replace(self.opening, THINK).replace(self.closing, END_THINK)
        text = text.removeprefix(self.before) if self.before.strip() else text
        return text.removesuffix(self.after)

    def _last_tags(self, text: str) -> str:
        found = self._tail.search(text[-_TAIL_CHARACTERS:])
        return found[0] if found else ""

    def _probe(self, later: Messages, options: Options) -> str:
        """What the template writes after a first question, or "" if it cannot."""
        with suppress(Exception):  # a template is a program, and can raise anything
            return self._template.whole([_USER, *later], options).partition(_ASKED)[2]
        return ""

    def _header(self, prompt: str, plain: str) -> str:
        """What comes before every reply, from a probe's prompt and the same with a plain reply."""
        if tag := self._tag.search(prompt):
            return prompt[: tag.start()]
        return shared_start([prompt, plain]) if _SAID in plain else prompt

    def _silent_ids(self, tokenizer: Any, turns: str) -> Collection[int]:
        """The special tokens that only pad a text or frame its turns, and so say nothing."""
        named = {getattr(tokenizer, f"{kind}_token") for kind in ("bos", "eos", "pad", "unk")}
        marks = self.opening + self.closing
        return {
            id_
            for token, id_ in special_tokens(tokenizer).items()
            if token in named
            or (token in turns and token not in marks and not self._tag.match(token))
        }


def thought_of(message: Mapping[str, Any]) -> str:
    return str(next(filter(None, map(message.get, THOUGHT_FIELDS)), ""))


def _parsers_marks(tokenizer: Any) -> tuple[str, str] | None:
    fields = (getattr(tokenizer, "response_template", None) or {}).get("fields", {})
    field = next((fields[name] for name in THOUGHT_FIELDS if name in fields), {})
    opening, closing = _literal(field, "open"), _literal(field, "close")
    return (opening, closing) if opening and closing else None


def _literal(field: dict[str, Any], key: str) -> str:
    """A field's delimiter, if it is one text, perhaps with white space around it."""
    if isinstance(given := field.get(key), str):
        return given.strip()
    pattern = re.sub(r"\\[sn][*+?]?", "", field.get(f"{key}_pattern", ""))
    return "" if re.search(r"(?<!\\)[(\[|*+?$]", pattern) else pattern.replace("\\", "")


def _templates_marks(prompt: str, thought: str) -> tuple[str, str] | None:
    """From what the template writes around a thought, or from the tag that ends its prompt."""
    head, found, rest = thought.partition(_THOUGHT)
    tags = re.findall(_TAG, head if found else prompt)
    if tags and tags[0][1] not in "|/":
        paired = f"{tags[0][0]}/{tags[0][1:]}"
        if paired in rest or not found:
            return tags[0], paired
    opening = head.removeprefix(shared_start([prompt, head])).strip() or "".join(tags[:1])
    closing = rest.partition(_SAID)[0].strip()
    return (opening, closing) if opening and closing and _SAID in rest else None
