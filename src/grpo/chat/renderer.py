"""Prompts to token ids, and sampled ids back to text and messages."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from itertools import groupby
from typing import TYPE_CHECKING, Any

from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from grpo.chat.options import Options, checked_options, row_options
from grpo.chat.reasoning_parser import END_THINK, THINK, ReasoningParser, thought_of
from grpo.chat.template import ChatTemplate, as_text, is_begun, shared_start
from grpo.data.images import MARK, with_image_parts
from grpo.data.prompts import without_nulls
from grpo.errors import UserError
from grpo.models.stops import special_tokens
from grpo.records import Conventions, Episode, Messages, Prompt, Row, TokenIds, Turn, as_parts

if TYPE_CHECKING:
    from grpo.models.processor import Processor

_CHUNK_ROWS = 512  # tokenised in one call, which runs on every core


class Renderer:
    """The tokenizer and its chat template, as a run uses them."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        chat: bool,
        system_prompt: str | None = None,
        *,
        options: Mapping[str, Any] | None = None,
        time: datetime | None = None,
        conventions: Conventions | None = None,
        tools_for: Callable[[Row], list[Any]] | None = None,
        processor: "Processor | None" = None,
    ) -> None:
        """`tools_for` gives the tools of a row's episode, in place of its column `tools`."""
        self._tools_for, self._processor = tools_for, processor
        self.tokenizer, self.system_prompt = tokenizer, system_prompt
        self.template = ChatTemplate(tokenizer, time or datetime.now())
        self.wraps_text = chat and bool(tokenizer.chat_template)
        self._run_options = checked_options(options or {}, "chat_template_kwargs")
        self.reasoning = ReasoningParser(tokenizer, self.template, self._run_options)
        self._conventions = conventions or Conventions()
        self._bos = tokenizer.bos_token or ""
        self._markers = tuple(tokenizer.all_special_tokens)
        self._special = tuple(special_tokens(tokenizer))  # those, and any that no config names
        self.response_template: Any = getattr(tokenizer, "response_template", None)
        self._parses = self.response_template is not None and self._conventions.parses_replies
        self._content_only = self._parses and self._special_tokens_mark_fields()

    def encode(self, row: Row) -> Prompt:
        """The plain path, and the oracle for encode_all."""
        options = self._options(row)
        text = self._text(row, options)
        if self._processor and (row.images or self._processor.mark in text):
            adds_special = self._adds_special(row)
            seen = self._processor.encode_prompt(text, adds_special, row.images, row.source)
            return self._prompt(row, text, seen, options)
        ids = self.tokenizer.encode(text, add_special_tokens=self._adds_special(row))
        return self._prompt(row, text, tuple(ids), options)

    def encode_all(self, rows: Sequence[Row]) -> list[Prompt]:
        prompts = []
        for _, alike in groupby(rows, self._kind):
            run = list(alike)
            for start in range(0, len(run), _CHUNK_ROWS):
                prompts += self._encode_chunk(run[start : start + _CHUNK_ROWS])
        return prompts

    def decode(self, turn: Turn) -> str:
        """A special token such as `</think>` stays, or the texts on its two sides would join."""
        ids = [token for token in turn.text_ids if token not in self.reasoning.silent_ids]
        skips = not self._conventions.parses_replies
        return str(self.tokenizer.decode(ids, skip_special_tokens=skips))

    def episode(self, prompt: Prompt, turn: Turn) -> Episode:
        """An episode of one turn, with what the rewards will read."""
        text, begun, messages = self.decode(turn), prompt.begun, []
        completion, reply = text, {"role": "assistant", "content": text}
        if self._parses and not self.is_bare(prompt.row):
            with suppress(Exception):  # a model can write anything, and that must not end the run
                context = [token for token in turn.context_ids if token >= 0]  # without images
                reply = self.parse(list(turn.sampled_ids), context, prompt.options.get("tools"))
            messages = [reply]
            if self._content_only and isinstance(reply["content"], str):
                completion = reply["content"]
        tagged = self.tagged(begun, text, reply)
        return Episode((turn,), completion, messages=messages, begun=begun, tagged=tagged)

    def parse(
        self, reply: str | Sequence[int], prompt: str | Sequence[int], tools: list[Any] | None
    ) -> dict[str, Any]:
        """A message, by the `response_template`. A reply that does not parse raises."""
        tokenizer: Any = self.tokenizer
        message = dict(tokenizer.parse_response(reply, prefix=prompt, tools=tools or None))
        message["content"] = content = message.get("content") or ""
        if isinstance(content, str):  # a template may ask for JSON
            message["content"] = content.removesuffix(tokenizer.eos_token or "")
        if not isinstance(calls := message.get("tool_calls"), list | None):
            raise ValueError("tool calls that are no list")
        for call in calls or []:
            function = call.get("function", call)
            if not isinstance(function["name"], str):
                raise ValueError("a tool call without a name")
            if function.get("arguments") is None:
                function["arguments"] = {}
        return message

    def tagged(self, begun: str, text: str, message: Mapping[str, Any]) -> tuple[str, str]:
        """`Episode.tagged`. Parsing strips white space, so `message` only serves to omit calls."""
        start, rest = self._with_think_tags(begun), self._with_think_tags(text)
        start = start[max(start.find(THINK), 0) :]  # a template may lead up to the thought
        if not (message.get("tool_calls") and isinstance(content := message["content"], str)):
            return start, rest
        thought, content = thought_of(message), self._with_think_tags(content)
        return "", f"{THINK}{thought}{END_THINK}{content}" if thought else content

    def end_of_turn_ids(self, prompts: Sequence[Prompt]) -> set[int]:
        """The token that closes a turn in the template, if these prompts are in the template."""
        if not (self._conventions.ends_at_template_token and self.tokenizer.chat_template):
            return set()
        kinds = {tuple(prompt.options): prompt.options for prompt in prompts}
        ids = {id_ for id_ in map(self.template.end_of_turn, kinds.values()) if id_ is not None}
        in_use = any(not self.is_bare(p.row) or not ids.isdisjoint(p.ids) for p in prompts)
        return ids if in_use else set()

    def is_bare(self, row: Row) -> bool:
        """Whether its prompt is text that does not go through the chat template."""
        return isinstance(row.prompt, str) and not self.wraps_text

    def is_formatted_by_hand(self, row: Row) -> bool:
        """Whether it is a bare text that its author has put in a template."""
        return self.is_bare(row) and str(row.prompt).lstrip().startswith(self._special)

    def _with_think_tags(self, text: str) -> str:
        """Without the reply's frame, and with `<think>` and `</think>` for the model's own tags."""
        for own, usual in self.reasoning.spellings.items():
            text = text.replace(own, usual)
        text = text.removeprefix(self.reasoning.before) if self.reasoning.before.strip() else text
        return text.removesuffix(self.reasoning.after)

    def _special_tokens_mark_fields(self) -> bool:
        """If so, text decoded without them would run the thought into the content."""
        fields = self.response_template.get("fields", {})
        others = [field for name, field in fields.items() if name != "content"]
        delimiters = str(others).replace("\\", "")  # some are regular expressions
        return any(token in delimiters for token in self._special)

    def _encode_chunk(self, rows: Sequence[Row]) -> list[Prompt]:
        """Rows of one kind. The first takes both paths, and the plain one wins if they differ."""
        first = self.encode(rows[0])  # this also clears the truncation that a tokenizer may ship
        if len(rows) > 1 and not self._processor and _is_stock(self.tokenizer):
            texts = self._texts(rows, first.options)
            ids = _batch_ids(self.tokenizer, texts, self._adds_special(rows[0]))
            if ids[0] == first.ids:
                each = zip(rows, texts, ids, strict=True)
                return [self._prompt(*parts, first.options) for parts in each]
        return [first, *map(self.encode, rows[1:])]

    def _prompt(self, row: Row, text: str, ids: TokenIds, options: Options) -> Prompt:
        if not ids:
            raise UserError(f"{row.source} gives no tokens. Check the model's tokenizer files.")
        if self.is_bare(row):
            return Prompt(row, ids, options, self.reasoning.begun_in_bare(text))
        chat = self._messages(row) if is_begun(row.prompt) else None
        return Prompt(row, ids, options, self.reasoning.begun_in(text, options, chat))

    def _kind(self, row: Row) -> tuple[bool, bool, bool, str]:
        begun = is_begun(row.prompt)
        return self.is_bare(row), self._adds_special(row), begun, repr(self._options(row))

    def _adds_special(self, row: Row) -> bool:
        """A template writes its own BOS, and so may a bare text."""
        return self.is_bare(row) and not (self._bos and str(row.prompt).startswith(self._bos))

    def _options(self, row: Row) -> Options:
        if self._tools_for:
            row = replace(row, columns=row.columns | {"tools": self._tools_for(row)})
        own = row_options(row) if self._conventions.reads_row_options else {}
        options = self._run_options | own
        if options and self.is_bare(row):
            cause, fix = "the model has no chat template", "use an instruction-tuned model"
            if self.tokenizer.chat_template:
                cause, fix = "--no-chat leaves its text bare", "leave out --no-chat"
            raise UserError(
                f"The chat template's option {next(iter(options))!r} cannot apply to {row.source}, "
                f"since {cause}. Remove it from chat_template_kwargs or the data, or {fix}."
            )
        return options

    def _texts(self, rows: Sequence[Row], options: Options) -> list[str]:
        if not self.is_bare(rows[0]):
            with suppress(Exception):  # row by row, the one that fails is named
                return self.template.render([self._messages(row) for row in rows], options)
        return [self._text(row, options) for row in rows]

    def _text(self, row: Row, options: Options) -> str:
        if self.is_bare(row):
            return self._bare_text(str(row.prompt), row.source)
        messages = self._messages(row)
        try:
            return self.template.render([messages], options)[0]
        except Exception as error:  # a template is a program, and can raise anything
            fix = " If it takes no system message, put the system prompt's text in the prompts."
            raise UserError(
                f"{row.source} does not fit the model's chat template: {str(error).rstrip('.')}."
                + (fix if self.system_prompt else "")
            ) from None

    def _bare_text(self, text: str, source: str) -> str:
        if not self.system_prompt:
            return text
        body = text.removeprefix(self._bos)
        if body.lstrip().startswith(self._markers):
            raise UserError(
                f"{source} starts with a special token, so it seems to be in a chat template "
                "already. Write the system prompt into that text, and leave out --system-prompt."
            )
        return f"{text.removesuffix(body)}{self.system_prompt}\n\n{body}"

    def _messages(self, row: Row) -> Messages:
        if not self.tokenizer.chat_template:
            raise UserError(
                f"{row.source} holds chat messages, but the model has no chat template. "
                "Use text prompts, or an instruction-tuned model."
            )
        own = row.prompt
        if not isinstance(own, str):
            messages = without_nulls(own) if self._conventions.reads_row_options else own
        elif (own.replace(MARK, "") if row.images else own).lstrip().startswith(self._markers):
            raise UserError(
                f"{row.source} starts with a special token, so it seems to be in a chat template "
                "already. Pass --no-chat to use the text as it is."
            )
        else:
            messages = [{"role": "user", "content": own}]
        messages = with_image_parts(messages, len(row.images))
        return with_system(self.system_prompt, messages) if self.system_prompt else messages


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


def with_system(text: str, messages: Messages) -> Messages:
    """Many templates take only one system message, so a chat's own is joined to it."""
    first, *rest = messages
    if first["role"] != "system":
        return [{"role": "system", "content": text}, *messages]
    parts = as_parts(f"{text}\n\n") + as_parts(first.get("content"))
    is_text = all(part["type"] == "text" for part in parts)
    return [first | {"content": as_text(parts) if is_text else parts}, *rest]


def _is_stock(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Whether encoding is all the Rust backend's work. Code Llama, for one, adds its own."""
    stock = getattr(PreTrainedTokenizerFast, "_encode_plus", None)
    return stock is not None and getattr(type(tokenizer), "_encode_plus", None) is stock


def _batch_ids(tokenizer: Any, texts: list[str], add_special: bool) -> list[TokenIds]:
    """No token spans a special token, so what all the texts share before one is encoded once."""
    shared = "" if add_special or tokenizer.split_special_tokens else shared_start(texts)
    added = tokenizer.added_tokens_decoder.values()
    special = [token.content for token in added if token.special and not token.single_word]
    cut = max([0, *map(shared.rfind, special)])
    backend = tokenizer.backend_tokenizer
    opening = backend.encode(shared[:cut], add_special_tokens=False).ids
    rests = backend.encode_batch_fast([t[cut:] for t in texts], add_special_tokens=add_special)
    return [(*opening, *rest.ids) for rest in rests]
