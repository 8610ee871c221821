"""Prompts to token ids, and answers back to text."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from grpo.errors import UserError
from grpo.records import Messages, Prompt, Row, TokenIds, Turn

_CHUNK_ROWS = 512  # tokenised in one call, which runs on every core
_TEMPLATE_ERRORS = (TemplateError, ValueError, TypeError)


class Codec:
    """The tokenizer and its chat template, as a run uses them."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, chat: bool, system_prompt: str | None = None
    ) -> None:
        self.tokenizer = tokenizer
        self.wraps_text = chat and bool(tokenizer.chat_template)
        self._system_prompt = system_prompt
        self._bos = tokenizer.bos_token or ""
        self._markers = tuple(tokenizer.all_special_tokens)
        self._kept: set[tuple[str, ...]] = set()  # sequences of roles that were checked

    def encode(self, row: Row) -> Prompt:
        """The plain path, and the oracle for encode_all."""
        text = self._text(row)
        ids = self.tokenizer.encode(text, add_special_tokens=self._adds_special(row))
        return _prompt(row, tuple(ids))

    def encode_all(self, rows: Sequence[Row]) -> list[Prompt]:
        prompts = []
        for _, alike in groupby(rows, self._form):
            run = list(alike)
            for start in range(0, len(run), _CHUNK_ROWS):
                prompts += self._encode_chunk(run[start : start + _CHUNK_ROWS])
        return prompts

    def decode(self, turn: Turn) -> str:
        return str(self.tokenizer.decode(list(turn.text_ids), skip_special_tokens=True))

    def _encode_chunk(self, rows: Sequence[Row]) -> list[Prompt]:
        """Rows of one form. The first takes both paths, and the plain one wins if they differ."""
        first = self.encode(rows[0])  # this also clears the truncation that a tokenizer may ship
        if len(rows) > 1 and _is_stock(self.tokenizer):
            texts = self._texts(rows)
            ids = _batch_ids(self.tokenizer, texts, self._adds_special(rows[0]))
            if ids[0] == first.ids:
                return [*map(_prompt, rows, ids)]
        return [first, *map(self.encode, rows[1:])]

    def _form(self, row: Row) -> tuple[bool, bool, bool]:
        begun = not isinstance(row.prompt, str) and _is_begun(row.prompt)
        return self._is_bare(row), self._adds_special(row), begun

    def _is_bare(self, row: Row) -> bool:
        return isinstance(row.prompt, str) and not self.wraps_text

    def _adds_special(self, row: Row) -> bool:
        """A template writes its own BOS, and so may a bare text."""
        return self._is_bare(row) and not (self._bos and str(row.prompt).startswith(self._bos))

    def _texts(self, rows: Sequence[Row]) -> list[str]:
        if not self._is_bare(rows[0]):
            try:
                return self._render([self._messages(row) for row in rows])
            except _TEMPLATE_ERRORS:
                pass  # row by row, the one at fault is named
        return [*map(self._text, rows)]

    def _text(self, row: Row) -> str:
        if self._is_bare(row):
            return self._bare_text(str(row.prompt), row.source)
        try:
            return self._render([self._messages(row)])[0]
        except _TEMPLATE_ERRORS as error:
            fix = " If it takes no system message, put the system prompt's text in the prompts."
            raise UserError(
                f"{row.source} does not fit the model's chat template: {str(error).rstrip('.')}."
                + (fix if self._system_prompt else "")
            ) from None

    def _bare_text(self, text: str, source: str) -> str:
        if not self._system_prompt:
            return text
        body = text.removeprefix(self._bos)
        if body.lstrip().startswith(self._markers):
            raise UserError(
                f"{source} starts with a special token, so it seems to be in a chat template "
                "already. Write the system prompt into that text, and leave out --system-prompt."
            )
        return f"{text.removesuffix(body)}{self._system_prompt}\n\n{body}"

    def _messages(self, row: Row) -> Messages:
        if not self.tokenizer.chat_template:
            raise UserError(
                f"{row.source} holds chat messages, but the model has no chat template. "
                "Use text prompts, or an instruction-tuned model."
            )
        if not isinstance(row.prompt, str):
            messages = row.prompt
        elif row.prompt.lstrip().startswith(self._markers):
            raise UserError(
                f"{row.source} starts with a special token, so it seems to be in a chat template "
                "already. Pass --no-chat to use the text as it is."
            )
        else:
            messages = [{"role": "user", "content": row.prompt}]
        if self._system_prompt:
            messages = _with_system(self._system_prompt, messages)
        if (roles := tuple(message["role"] for message in messages)) not in self._kept:
            self._require_kept(messages)
            self._kept.add(roles)
        return messages

    def _require_kept(self, messages: Messages) -> None:
        """Many templates pass over a role that they do not know, and some over the system's."""
        marks = {i: f"8675{i}4309" for i, m in enumerate(messages) if m["role"] != "assistant"}
        marked = [m | {"content": marks[i]} if i in marks else m for i, m in enumerate(messages)]
        (text,) = self._render([marked])
        for role in (messages[i]["role"] for i, mark in marks.items() if mark not in text):
            usual = role in ("system", "user")
            fix = "" if usual else ". Use the roles system, user and assistant, in lower case"
            raise ValueError(f"it leaves out a message with the role {role!r}{fix}")

    def _render(self, chats: list[Messages]) -> list[str]:
        begun = _is_begun(chats[0])
        texts: Any = self.tokenizer.apply_chat_template(
            chats, tokenize=False, add_generation_prompt=not begun, continue_final_message=begun
        )
        return list(texts)


def require_room(prompts: Sequence[Prompt], max_new_tokens: int, context: int | None) -> None:
    """Refuse a prompt that leaves no room for its answer. Cutting it would change the task."""
    too_long = [p for p in prompts if context and len(p.ids) + max_new_tokens > context]
    if too_long:
        first = too_long[0]
        raise UserError(
            f"{first.row.source}: {len(first.ids)} prompt tokens and {max_new_tokens} new tokens "
            f"exceed the model's context of {context} (rows like this: {len(too_long)}). "
            "Lower --max-new-tokens, or shorten or remove those rows."
        )


def _prompt(row: Row, ids: TokenIds) -> Prompt:
    if not ids:
        raise UserError(f"{row.source} gives no tokens. Check the model's tokenizer files.")
    return Prompt(row, ids)


def _is_begun(messages: Messages) -> bool:
    """Then the answer continues the last message."""
    return bool(messages[-1]["role"] == "assistant")


def _with_system(text: str, messages: Messages) -> Messages:
    """Many templates take only one system message, so a chat's own is joined to it."""
    first, *rest = messages
    if first["role"] == "system":
        return [first | {"content": f"{text}\n\n{first['content']}"}, *rest]
    return [{"role": "system", "content": text}, *messages]


def _is_stock(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Whether encoding is all the Rust backend's work. Code Llama, for one, adds its own."""
    stock = getattr(PreTrainedTokenizerFast, "_encode_plus", None)
    return stock is not None and getattr(type(tokenizer), "_encode_plus", None) is stock


def _batch_ids(tokenizer: Any, texts: list[str], add_special: bool) -> list[TokenIds]:
    """No token spans a special token, so what all the texts share before one is encoded once."""
    shared = "" if add_special or tokenizer.split_special_tokens else _shared_start(texts)
    added = tokenizer.added_tokens_decoder.values()
    special = [token.content for token in added if token.special and not token.single_word]
    cut = max([0, *map(shared.rfind, special)])
    backend = tokenizer.backend_tokenizer
    opening = backend.encode(shared[:cut], add_special_tokens=False).ids
    rests = backend.encode_batch_fast([t[cut:] for t in texts], add_special_tokens=add_special)
    return [(*opening, *rest.ids) for rest in rests]


def _shared_start(texts: list[str]) -> str:
    low, high = min(texts), max(texts)  # all the others sort between these
    return next((low[:i] for i, letter in enumerate(low) if letter != high[i]), low)
