"""Records from JSON text: one object on each line, or an array of objects."""

import json
import re
from collections.abc import Iterator
from typing import Any

from grpo.data.rows import Record
from grpo.errors import UserError

_BETWEEN_ITEMS = re.compile(r"[\s,]*")
_COMMENT_LINE = re.compile(r"^[ \t]*(//|#).*", re.MULTILINE)  # no JSON string spans lines
_STRING_OR_TRAILING_COMMA = re.compile(r'("(?:[^"\\\n]+|\\.)*+"?)|,(?=\s*[}\]])')
_ESCAPED_SURROGATE = re.compile(r"\\u[dD]")


def json_records(text: str, name: str) -> Iterator[Record]:
    text = _without_extras(text)
    pieces = _array_items(text, name) if re.match(r"\s*\[", text) else _lines(text, name)
    for source, piece in pieces:
        try:
            record = _DECODER.decode(piece)
            if _ESCAPED_SURROGATE.search(piece):  # a lone one cannot be printed or logged
                json.dumps(record, ensure_ascii=False).encode()
        except json.JSONDecodeError as error:
            raise _syntax_error(source, error) from None
        except (ValueError, RecursionError) as error:
            raise UserError(f"{source}: {error}. Mend or remove the row.") from None
        yield source, record


def _without_extras(text: str) -> str:
    """Without comment lines and trailing commas. All else stays on its line and in its column."""
    text = _COMMENT_LINE.sub("", text)
    if re.search(r",\s*[}\]]", text):
        return _STRING_OR_TRAILING_COMMA.sub(lambda found: found[1] or " ", text)
    return text


def _lines(text: str, name: str) -> Iterator[tuple[str, str]]:
    # Not splitlines(), which also splits at characters that a JSON string may hold.
    for number, line in enumerate(text.split("\n"), start=1):
        if line.strip():
            # Joined files leave a byte-order mark, and the items of an array a comma.
            yield f"{name}, line {number}", line.removeprefix("\ufeff").rstrip().removesuffix(",")


def _array_items(text: str, name: str) -> Iterator[tuple[str, str]]:
    """The text of each item. json.loads alone could not tell on which line it stands."""
    try:
        count = len(json.loads(text))
    except json.JSONDecodeError as error:
        raise _syntax_error(f"{name}, line {error.lineno}", error) from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{name}: {error}. Mend or remove that value.") from None
    decoder, line, counted, end = json.JSONDecoder(), 1, 0, text.index("[") + 1
    for number in range(1, count + 1):
        gap: Any = _BETWEEN_ITEMS.match(text, end)  # never None: it may be empty
        start = gap.end()
        end = decoder.raw_decode(text, start)[1]
        line, counted = line + text.count("\n", counted, start), start
        yield f"{name}, line {line}, row {number}", text[start:end]


def _syntax_error(source: str, error: json.JSONDecodeError) -> UserError:
    found = error.doc[error.pos : error.pos + 20]
    return UserError(
        f"{source}, column {error.colno}: {error.msg.removesuffix(' at')} at "
        f"{repr(found) if found else 'the end'}. "
        "Write one whole {...} object on each line, or one [...] array of them."
    )


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table = dict(pairs)
    if len(table) < len(pairs):
        raise ValueError(f"a key appears twice in {[key for key, _ in pairs]!r:.400}")
    return table


_DECODER = json.JSONDecoder(object_pairs_hook=_unique_keys)
