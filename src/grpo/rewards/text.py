"""The built-in rewards that judge an answer's wording, form or length."""

import json
import re
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any, NoReturn
from unicodedata import normalize

from grpo.errors import UserError
from grpo.records import Row
from grpo.rewards.answers import (
    Begun,
    Completions,
    after_thoughts,
    has_thought_tag,
    replies_of,
    tagged,
    wordings,
    written,
)

LogMetric = Callable[[str, float], None]

PATTERN_SECONDS = 0.5


def exact(completions: Completions, answer: Sequence[object], begun: Begun = None) -> list[float]:
    """1 where the reply's answer is `answer` as written, else 0."""
    pairs = zip(replies_of(completions, begun), answer, strict=True)
    # An accented letter has two encodings, which look the same.
    return [
        float(normalize("NFC", str(gold).strip()) in wordings(normalize("NFC", reply)))
        for reply, gold in pairs
    ]


def require_texts(rows: Sequence[Row]) -> None:
    """A blank answer would reward silence, and 0.10 or true has lost its spelling by now."""
    for row in rows:
        gold = row.columns.get("answer")
        is_text = isinstance(gold, str) and gold.strip() and not has_thought_tag(gold)
        if not is_text and (isinstance(gold, bool) or not isinstance(gold, Integral)):
            raise UserError(
                f"{row.source}: 'answer' is {gold!r:.80}, but the reward exact needs the reply "
                "there as text, without any thinking. Fix the row, or use another --reward."
            )


def think(completions: Completions, begun: Begun = None) -> list[float]:
    """1 for some thoughts, `</think>` and a reply. The template may have written `<think>`."""
    return [float(_has_thought(start + text)) for start, text in written(completions, begun)]


def tag_count(completions: Completions, begun: Begun = None) -> list[float]:
    """A quarter for each tag that stands exactly once, on a line of its own."""
    tags = "<think>\n", "\n</think>\n", "\n<answer>\n", "\n</answer>"
    texts = [start + text if text.strip() else "" for start, text in written(completions, begun)]
    return [sum(text.count(tag) == 1 for tag in tags) / 4 for text in texts]


def make_pattern(source: str) -> Callable[..., list[float]]:
    import regex  # type: ignore[import-untyped]  # unlike re, it can give up on a match

    try:
        compiled = regex.compile(source, regex.DOTALL)
    except (regex.error, ValueError, RecursionError) as error:
        raise UserError(f"The pattern {source!r} is no regular expression: {error}.") from None

    names_thought = re.search(
        r"(?i)(?:think(?:ing)?|thought|reasoning|channel)[\\)|]*[>\]▷]", source
    )

    def matches(start: str, text: str) -> bool | None:
        """A pattern may describe the reply with the start that the prompt wrote, or without."""
        if not names_thought:
            whole = after_thoughts(start + text)
            texts = [whole and after_thoughts(text), whole]
        else:
            texts = [text.strip(), (start + text).strip()]
        try:
            return bool(text.strip()) and any(
                each and compiled.fullmatch(each, timeout=PATTERN_SECONDS)
                for each in dict.fromkeys(texts)
            )
        except TimeoutError:
            return None

    def pattern(
        completions: Completions, log_metric: LogMetric, begun: Begun = None
    ) -> list[float]:
        """1 where the whole reply matches, with its thought if the pattern names the tags."""
        found = [matches(start, text) for start, text in written(completions, begun)]
        log_metric("pattern_timeouts", found.count(None) / len(found))
        return [float(bool(match)) for match in found]

    return pattern


def make_json(listed_keys: str) -> Callable[..., list[float]]:
    keys = {key.strip() for key in listed_keys.split(",")} if listed_keys else set()
    if "" in keys:
        raise UserError(f"json:{listed_keys} has an empty key. Write it as in json:name,age.")

    def valid_json(completions: Completions, begun: Begun = None) -> list[float]:
        """1 where the reply is one JSON object or array that is not empty and has the keys."""
        return [float(_is_filled(_json_of(*parts), keys)) for parts in written(completions, begun)]

    return valid_json


def make_length(tokens: str) -> Callable[..., list[float]]:
    if not (tokens.isdecimal() and len(tokens) <= 9 and int(tokens) > 0):
        raise UserError(f"length:{tokens} needs a number of tokens above 0, as in length:200.")
    limit = int(tokens)

    def length(
        completions: Completions,
        completion_ids: Sequence[Sequence[int]],
        truncated: Sequence[bool],
        begun: Begun = None,
    ) -> list[float]:
        """1 within the limit. It falls gradually beyond, so that long answers still differ."""
        return [
            min(1.0, limit / len(ids)) if reply and not cut else 0.0
            for reply, ids, cut in zip(
                replies_of(completions, begun), completion_ids, truncated, strict=True
            )
        ]

    return length


def _has_thought(text: str) -> bool:
    body = text.lstrip().removeprefix("<think>")
    parts = body.split("</think>")
    return len(parts) == 2 and all(part.strip() for part in parts) and "<think>" not in body


def _is_filled(value: object, keys: set[str]) -> bool:
    if isinstance(value, dict):
        return bool(value) and keys <= value.keys()
    return isinstance(value, list) and bool(value) and not keys


def _json_of(start: str, text: str) -> object:
    """The prompt may have begun the JSON, or only led up to it."""
    reply = after_thoughts(start + text)
    # The whole text comes first, since a string in it may hold "</think>".
    texts = [start + text, reply, reply and after_thoughts(text), tagged(reply) or ""]
    return next(filter(None, map(_read_json, texts)), None)


def _read_json(text: str) -> object:
    try:
        # float, because int takes quadratic time on a long run of digits.
        return json.loads(
            text, parse_int=float, parse_constant=_refuse, object_pairs_hook=_without_repeats
        )
    except (ValueError, RecursionError):
        return None


def _refuse(text: str) -> NoReturn:
    raise ValueError(text)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table = dict(pairs)
    return table if len(table) == len(pairs) else _refuse("a key appears twice")
