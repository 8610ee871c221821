"""Finds the tags around a model's reasoning, and how much of a reply the prompt has prefilled."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from grpo.chat.options import Options
from grpo.chat.template import ChatTemplate, as_text, is_begun, shared_start
from grpo.models.stops import special_tokens
from grpo.records import THOUGHT_FIELDS, Messages

THINK, END_THINK = "<think>", "</think>"
USUAL_FIELD = THOUGHT_FIELDS[0]

_ASKED, _THOUGHT, _SAID = "86751", "86752", "86753"  # stand for the texts of a probe
_USER = {"role": "user", "content": _ASKED}
_REPLY = {"role": "assistant", "content": _SAID}
_THOUGHT_NAME = "think|thought|reason|analysis"
_TAG = r"[<\[◁]\|?/?[\w:]*(?i:think|thought|reasoning)\w*\|?[>\]▷]"
# For the templates that write a thought only beside a tool call, or only strip one.
_KNOWN_MARKS = [
    (THINK, END_THINK),
    ("<|channel>thought", "<channel|>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
]
_IN_A_SENTENCE = re.compile(r"\b(?:and|or|in|inside|within|between|with|using|tags?) \Z")
_TAIL_CHARACTERS, _TAG_CHARACTERS = 200, 48  # every row is searched, so only at its end


class ReasoningParser:
    """Inferred from the tokenizer's `response_template`, and by rendering probe chats.

    `opening` and `closing` mark a thought. `field` is the key under which the template reads one.
    `before` and `after` frame a reply that has none, as `<|channel|>final<|message|>` does.
    `spellings` maps the model's own tags to `<think>`, `</think>` or nothing.
    """

    def __init__(self, tokenizer: Any, template: ChatTemplate, options: Options) -> None:
        self._template, self._starts = template, dict[str, str]()
        thinking = options | {"enable_thinking": True, "thinking": True}
        prompt, plain = self._probe([], thinking), self._probe([_REPLY], thinking)
        self.field, thought = self._thought_probe(thinking)
        parser = (getattr(tokenizer, "response_template", None) or {}).get("fields", {})

        parsed: Any = next((f for name, f in parser.items() if re.search(_THOUGHT_NAME, name)), {})
        found = [_delimiters(parsed), _templates_marks(prompt, thought)]
        found += [marks for marks in _KNOWN_MARKS if marks[1] in template.source]
        self.opening, self.closing = next(filter(all, found), (THINK, END_THINK))
        self.has_marks, self.shows_thoughts = any(map(all, found)), bool(thought)
        gap = thought.partition(_THOUGHT)[2].partition(_SAID)[0]
        self._gap = gap if self.closing in gap else ""
        tag = f"(?:{re.escape(self.opening)}|{re.escape(self.closing)}|<answer>|{_TAG})"
        self._tag, self._tail = re.compile(tag), re.compile(rf"(?:{tag}\s*)+\Z")
        self._after_role = re.compile(rf"(?i:assistant)(?![.,;!?])\S{{0,40}}?\s*(?={tag})")

        head, said, tail = plain.partition(_SAID)
        before = head.removeprefix(self._header(prompt, plain))
        self.before = before if said and not self._tag.search(before) else ""
        self.after = next((t for t in special_tokens(tokenizer) if tail.startswith(t)), "")
        followed = self._probe([_REPLY, _USER], options)
        self.endings = tail + followed.partition(_SAID)[2]  # of a last reply, then of any other
        self.silent_ids = self._silent_ids(tokenizer, plain + followed)

        frame = [each for each in _delimiters(parser.get("content", {})) if "answer>" not in each]
        marks = {self.opening: THINK, self._gap.strip(): END_THINK, self.closing: END_THINK}
        self.spellings = {own: to for own, to in (marks | dict.fromkeys(frame, "")).items() if own}

    def begun_in(self, text: str, options: Options, chat: Messages | None = None) -> str:
        """The start of the reply, with which this prompt from the template ends."""
        if chat and is_begun(chat):
            with suppress(Exception):  # a template may need more than the messages before it
                (prompt,) = self._template.render([chat[:-1]], options)
                head = prompt.removesuffix(self.begun_in(prompt, options))
                if text.startswith(head):
                    return text.removeprefix(head).removeprefix(self.before)
            return as_text(chat[-1]["content"])
        key = repr({name: value for name, value in options.items() if name != "tools"})
        if key not in self._starts:
            prompt = self._probe([], options)
            plain = self._probe([_REPLY], options)
            self._starts[key] = prompt.removeprefix(self._header(prompt, plain))
        own = self._starts[key]
        return own if own and text.endswith(own) else self._last_tags(text)

    def begun_in_bare(self, text: str) -> str:
        """Instructions name the tags too, so only those at the end or after a role's name count."""
        if headers := list(self._after_role.finditer(text)):
            start = text[headers[-1].end() :]
            if self.leaves_open(start) and self.closing not in start:
                return start
        tags = self._last_tags(text)
        return "" if _IN_A_SENTENCE.search(text.removesuffix(tags)[-20:]) else tags

    def leaves_open(self, begun: str) -> bool:
        """Whether the start that a prompt wrote ends inside a thought."""
        return self.opening in begun.rpartition(self.closing)[2]

    def is_thinking(self, reply: str, begun: str = "") -> bool:
        """Whether it ends inside a thought. Further on, the opening mark may be only mentioned."""
        _, closed, rest = reply.rpartition(self.closing)
        return rest.lstrip().startswith(self.opening) or (self.leaves_open(begun) and not closed)

    def end_of_thought(self, begun: str) -> str:
        """The closing mark, with the white space that the template puts around it."""
        return self._gap or (f"\n{self.closing}\n\n" if begun.endswith("\n") else self.closing)

    def split(self, reply: str) -> tuple[str, str, str]:
        """(the thought, its closing mark, the rest). A mark that is only mentioned is no split."""
        thought, closed, rest = reply.partition(self.closing)
        if not closed or (thought.strip() and self.opening not in thought and not self.field):
            return "", "", reply
        return thought, closed, rest

    def _last_tags(self, text: str) -> str:
        end = text[-_TAIL_CHARACTERS:]
        found = self._tag.search(end.rstrip()[-_TAG_CHARACTERS:]) and self._tail.search(end)
        return found[0] if found else ""

    def _probe(self, later: Messages, options: Options) -> str:
        """What the template writes after a first question, or "" if it cannot."""
        with suppress(Exception):  # a template is a program, and can raise anything
            return self._template.whole([_USER, *later], options).partition(_ASKED)[2]
        return ""

    def _thought_probe(self, options: Options) -> tuple[str | None, str]:
        """(the field, what the template writes for a reply with a thought in it)"""
        named = [field for field in THOUGHT_FIELDS if self._template.mentions(field)]
        # Of two names that it reads, the first is the model's own.
        first = re.findall(r"message\.(reasoning_content|thinking)\b", self._template.source)[:1]
        for field in dict.fromkeys(first + named):
            if _THOUGHT in (text := self._probe([_REPLY | {field: _THOUGHT}], options)):
                return field, text
        return USUAL_FIELD if USUAL_FIELD in named else None, ""

    def _header(self, prompt: str, plain: str) -> str:
        """What comes before every reply, from a probe's prompt and the same with a plain reply."""
        head = prompt.removesuffix(self._last_tags(prompt))
        shared = re.sub(r"<[^>]*\Z", "", shared_start([head, plain]))  # no part of a tag
        rest = self._tag.sub("", plain.removeprefix(shared))
        # Words after the header begin the reply. Those that only a last question gets do not.
        if shared != head and rest.lstrip().startswith(_SAID):
            return shared.removesuffix(self._last_tags(shared))
        return head

    def _silent_ids(self, tokenizer: Any, turns: str) -> Collection[int]:
        """The special tokens that only pad a text or frame its turns, and so say nothing."""
        named = {getattr(tokenizer, f"{kind}_token") for kind in ("bos", "eos", "pad", "unk")}
        marks = self.opening + self.closing + self._gap
        return {
            id_
            for token, id_ in special_tokens(tokenizer).items()
            if token in named
            or (token in turns and token not in marks and not self._tag.match(token))
        }


def thought_of(message: Mapping[str, Any]) -> str:
    return str(next(filter(None, map(message.get, THOUGHT_FIELDS)), ""))


def _delimiters(field: dict[str, Any]) -> tuple[str, str]:
    return _literal(field, "open"), _literal(field, "close")


def _literal(field: dict[str, Any], key: str) -> str:
    """A field's delimiter, if it is one text, perhaps with white space around it."""
    if isinstance(given := field.get(key), str):
        return given.strip()
    pattern = re.sub(r"\\[sn][*+?]?", "", field.get(f"{key}_pattern", ""))
    return "" if re.search(r"(?<!\\)[(\[|*+?$]", pattern) else pattern.replace("\\", "")


def _templates_marks(prompt: str, thought: str) -> tuple[str, str]:
    """From what the template writes around a thought, or from the tag that ends its prompt."""
    head, found, rest = thought.partition(_THOUGHT)
    tags = re.findall(_TAG, head if found else prompt)
    if tags and tags[0][1] not in "|/":
        paired = f"{tags[0][0]}/{tags[0][1:]}"
        if paired in rest or not found:
            return tags[0], paired
    opening = head.removeprefix(shared_start([prompt, head])).strip() or "".join(tags[:1])
    return opening, rest.partition(_SAID)[0].strip() if _SAID in rest else ""
