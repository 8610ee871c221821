"""Find a mark such as `<audio>` that stands for media in a prompt, and tell it from a mention."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from grpo.records import Row, as_parts

# The models' own placeholders, numbered marks, and a file's name between tags.
_PLACEHOLDER = re.compile(
    r"<\|(?:\w+_)?(?:image|img|vision|audio|speech|video|media)\w*\|>"
    r"|<start_of_(?:image|audio|video)>|\[BEGIN_AUDIO\]"
    r"|<(?:image|img|audio|video)(?:_(?:soft_token|placeholder|pad|context)|[ _]?\d+)>"
    r"|<(image|img|audio|video)>\s*(?:\./|[^\s<>]+\.[a-z]\w{2,3})\s*</\1>",
    re.IGNORECASE,
)
# These are also elements of HTML, and arguments in the usage of a command.
_TAG = re.compile(r"(?i:<(image|audio|video|speech|sound)>)|\[(IMG|AUDIO)\]")
_TYPE_ARGUMENT = re.compile(r"(?<=\w)<[A-Z][a-z]+\d*>", re.ASCII)  # as in List<Image>
_OF_IMAGE = re.compile(r"image|img|vision|media", re.IGNORECASE)
_NAMED_AFTER = re.compile(r"""[`"']| (?:tag|element|node|token|placeholder|argument)s?\b""")
_ABOUT_HTML = re.compile(
    r"\b(?:x?html5?|css|dom|javascript|jsx|markup|browsers?|web ?(?:page|site)s?|attributes?"
    r"|autoplay\w*|(?:tag|element)s\b)|<(?:source|track|div|body|script|canvas|iframe|p)\b",
    re.IGNORECASE,
)
_ABOUT_CODE = re.compile(r"\b(?:svg|xml|rss|docker|podman|kubectl|ffmpeg|usage:)", re.IGNORECASE)
_PERCEIVING = re.compile(
    r"\b(?:listen|hear|transcri|translat|summari[sz]|describ|caption|watch|look at|said|say|spoken"
    r"|speak|sound|recording|clip|happen|shown|picture|photo)",
    re.IGNORECASE,
)
_ENDS_A_SENTENCE = re.compile(r"(?:\A|[\n.:?!>。：？]) *\Z")  # noqa: RUF001
_STARTS_A_SENTENCE = re.compile(r"(?! [a-z]|[,.;?!])")


class Mark(NamedTuple):
    row: Row
    text: str


def marks_without_media(rows: Sequence[Row]) -> Iterator[Mark]:
    """Those that stand for something which the row does not give to the model."""
    tags: dict[str, list[tuple[Mark, bool | None]]] = {}
    for row in rows:
        chat = [{"content": row.prompt}] if isinstance(row.prompt, str) else row.prompt
        text = "\n".join(p.get("text") or "" for m in chat for p in as_parts(m.get("content")))
        for found in _PLACEHOLDER.finditer(text):
            is_argument = found[0][-2].isdigit() and _ABOUT_CODE.search(text)
            if not (_is_served(found[0], row) or _is_quoted(found) or is_argument):
                yield Mark(row, found[0])
        for found in _TAG.finditer(text):
            if not _is_served(found[0], row):
                tags.setdefault(found[0].lower(), []).append((Mark(row, found[0]), _is_mark(found)))
    for uses in tags.values():
        is_usual = 2 * len(uses) > len(rows)  # a data set that marks its media does so in most rows
        marks = [mark for mark, verdict in uses if verdict or (verdict is None and is_usual)]
        if len(marks) > sum(verdict is False for _, verdict in uses):
            yield marks[0]


def _is_served(mark: str, row: Row) -> bool:
    number = re.search(r"[ _e](\d+)\|?>", mark)
    needed = max(int(number[1][:9]), 1) if number else 1
    return bool(_OF_IMAGE.search(mark)) and len(row.images) >= needed


def _is_quoted(found: re.Match[str]) -> bool:
    text = found.string
    return bool(_NAMED_AFTER.match(text, found.end()) or _TYPE_ARGUMENT.match(text, found.start()))


def _is_mark(found: re.Match[str]) -> bool | None:
    """False if the text speaks about the tag, and None if nothing tells."""
    text, tag = found.string, found[0].lower()
    if _is_quoted(found) or f"{tag[0]}/{tag[1:]}" in text.lower() or _ABOUT_CODE.search(text):
        return False
    if tag in ("<audio>", "<video>") and _ABOUT_HTML.search(text):
        return False
    before = text[max(found.start() - 8, 0) : found.start()]
    stands_apart = _ENDS_A_SENTENCE.search(before) and _STARTS_A_SENTENCE.match(text, found.end())
    # In brackets it may be the label of a headline.
    is_clear = tag[0] == "<" and (stands_apart or _PERCEIVING.search(text.replace(found[0], "")))
    return True if is_clear else None
