"""Detect images, audio and video in rows: in any column, or as a mark such as `<audio>`."""

import base64
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from grpo.data.prompts import IMAGE_PARTS, as_chat, is_blank, parse_literal, texts_of
from grpo.data.tables import is_a
from grpo.records import Row, as_parts

IMAGES, AUDIO, VIDEO = "images", "audio", "video"
FILES = "files"  # of no known kind

_SUFFIXES = {
    IMAGES: "png jpg jpeg jfif webp gif bmp tif tiff avif ppm pgm pbm heic heif dcm",
    AUDIO: "wav mp3 flac ogg oga opus m4a aac wma aif aiff amr sph pcm",
    VIDEO: "mp4 m4v mov avi mkv webm mpg mpeg wmv flv 3gp ogv",
}
_WORDS = {
    IMAGES: "image img picture pic photo screenshot figure diagram chart scan pixel",
    AUDIO: "audio wav waveform speech sound voice recording music",
    VIDEO: "video vid clip movie frame",
}
# The rest of a name such as audio_path, which says only how the thing is stored.
_STORAGE = "path file filepath filename name url uri link src byte data array value base b list"
_FIRST_BYTES = {
    IMAGES: rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF....WEBP|II\*\0|MM\0\*|BM....\0{4}"
    rb"|....ftyp(avif|hei|mif1)",
    AUDIO: rb"RIFF....WAVE|ID3[\x02-\x04]|fLaC|OggS|FORM....AIF|....ftypM4A",
    VIDEO: rb"RIFF....AVI |\x1aE\xdf\xa3|....ftyp|FLV\x01|\0\0\x01\xba",
    FILES: rb"%PDF-",
}
_BY_SUFFIX = {suffix: kind for kind, listed in _SUFFIXES.items() for suffix in listed.split()}
_BY_WORD = {word: kind for kind, listed in _WORDS.items() for word in listed.split()}
_BY_CLASS = {"AudioDecoder": AUDIO, "AudioSegment": AUDIO, "VideoDecoder": VIDEO}
_SUFFIX = re.compile(r"\S\.(\w{3,4})(?:[?#]\S*)?\s*\Z")
_DATA_URI = re.compile(r"\s*data:(image|audio|video)/", re.IGNORECASE)
_BASE64 = re.compile(r"[A-Za-z0-9+/]{32}")
_ADDRESS = re.compile(r"\s*(?:https?|s3|gs|hf|file)://\S+\s*\Z", re.IGNORECASE)
_LONGEST_NAME = 2048
_FEWEST_SAMPLES = 17  # fewer whole numbers may be a size, a box or a list of ids
# Under these names, a few numbers are what they seem.
_ALSO_NUMBERS, _FEWEST_PIXELS = ("figure", "diagram", "chart", "scan", "frame", "clip"), 64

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


class Media(NamedTuple):
    kind: str
    is_sure: bool  # the content is there, and not only a name that suggests it


class MediaColumn(NamedTuple):
    name: str
    row: Row  # the first that shows it
    media: Media


def media_columns(rows: Sequence[Row], names: Iterable[str], folder: Path) -> Iterator[MediaColumn]:
    """Columns with media. A mere file name counts only if most cells have one."""
    for name in names:
        likely, filled = [], 0
        for row in rows:
            if not is_blank(cell := row.columns.get(name)):
                filled += 1
                media = media_in(cell, name, folder)
                if media and media.is_sure:
                    yield MediaColumn(name, row, media)
                    break
                # A task about a file's name spells that name in its prompt.
                if media and (_kind_named(name) != FILES or str(cell) not in str(row.prompt)):
                    likely.append(MediaColumn(name, row, media))
        else:
            yield from likely[:1] if 2 * len(likely) > filled else ()


def media_in_messages(row: Row, folder: Path) -> tuple[str, str] | None:
    """(where, the kind) of media in a prompt that a chat template would ignore."""
    for message in as_chat(row.prompt):
        parts = [p for p in as_parts(message.get("content")) if p["type"] == "text"]
        for holder in (message, *parts):
            for key, value in holder.items():
                if key in ("role", "content", "type", "tool_calls") or is_blank(value):
                    continue
                media = media_in(value, key, folder)
                if key == "text" and media and media.is_sure:
                    return "its text", media.kind
                if key != "text" and (media or key.rstrip("s") in (*IMAGE_PARTS, AUDIO, VIDEO)):
                    return f"a message's key {key!r}", media.kind if media else _BY_WORD[_stem(key)]
    return None


def media_in(value: Any, name: str, folder: Path) -> Media | None:
    """What a cell holds, at any depth. `name` is its column's, or its key's."""
    named = _kind_named(name)
    if isinstance(value, str | os.PathLike):
        return _in_text(os.fsdecode(value), name, folder)
    if value is None or isinstance(value, Real):
        return None
    if isinstance(value, bytes | bytearray) or is_a(value, "pyarrow", "Buffer"):
        kind = _kind_of_bytes(bytes(value[:16])) or (named if named != FILES else None)
        return Media(kind, True) if kind and len(value) else None
    if isinstance(value, Mapping):
        return _in_mapping(value, name, folder)
    if is_a(value, "PIL.Image", "Image"):
        return Media(IMAGES, True)
    if kind := _BY_CLASS.get(type(value).__name__):
        return Media(kind, True)
    if _is_samples(value):
        is_rgb = getattr(value, "dtype", None) == np.uint8 and value.shape[2:] in ((3,), (4,))
        kind = named if named not in (None, FILES) else IMAGES if is_rgb else None
        is_data = _stem(name) in _ALSO_NUMBERS and not is_rgb and _count(value) < _FEWEST_PIXELS
        return Media(kind, True) if kind and not is_data else None
    items = value.tolist() if isinstance(value, np.ndarray) else value
    is_list = isinstance(items, list | tuple)
    return _surest(media_in(item, name, folder) for item in items) if is_list else None


def in_base64(text: str) -> str | None:
    """The kind of the file that a text encodes, if it does."""
    return _kind_of_bytes(base64.b64decode(text[:32])) if _BASE64.match(text) else None


def _in_text(text: str, name: str, folder: Path) -> Media | None:
    if start := _DATA_URI.match(text):
        return Media(_BY_WORD[start[1].lower()], True)
    if kind := in_base64(text):
        return Media(kind, True)
    named = _kind_named(name)
    if named and text.startswith(("[", "{")) and (spelled := parse_literal(text)):  # in a CSV file
        return media_in(spelled, name, folder)
    if len(text) > _LONGEST_NAME:
        return None
    suffix = _SUFFIX.search(text if named else text[-8:])
    if kind := _BY_SUFFIX.get(suffix[1].lower()) if suffix else None:
        is_there = os.path.isfile(folder / os.path.expanduser(text.strip().replace("\\", "/")))
        return Media(kind, is_there) if is_there or named else None
    if not named or named == FILES or not text.strip():
        return None
    return Media(named, False) if _ADDRESS.match(text) or os.path.exists(folder / text) else None


def _in_mapping(table: Mapping[Any, Any], name: str, folder: Path) -> Media | None:
    if not is_blank(table.get("array")) and "sampling_rate" in table:
        return Media(AUDIO, True)
    # A key such as `path` says nothing of the kind, so the column's name still does.
    keys = {key: str(key) for key in table}
    if _kind_named(name):
        keys |= {key: name for key in table if _kind_named(str(key)) == FILES}
    found = _surest(media_in(value, keys[key], folder) for key, value in table.items())
    if table.keys() == {"bytes", "path"} and not is_blank(table):  # as `datasets` stores media
        return Media(found.kind if found else FILES, True)
    return found


def _surest(found: Iterable[Media | None]) -> Media | None:
    return max(filter(None, found), key=lambda media: media.is_sure, default=None)


def _is_samples(value: Any) -> bool:
    """Whether it is an array of pixels or of sound."""
    if hasattr(value, "shape"):  # numpy's or torch's
        return bool(re.search("float|int", str(getattr(value, "dtype", ""))))
    if not (isinstance(value, list | tuple) and value):
        return False
    first = value[0]
    if isinstance(first, Real):  # two may be the start and the end of a clip
        return len(value) >= _FEWEST_SAMPLES or (len(value) > 2 and isinstance(value[-1], float))
    while isinstance(first, list | tuple) and first:
        first = first[0]
    return isinstance(first, Real)


def _count(value: Any) -> int:
    if isinstance(value, list | tuple):
        return sum(map(_count, value))
    return int(np.prod(getattr(value, "shape", 1)))


def _kind_of_bytes(start: bytes) -> str | None:
    return next((k for k, first in _FIRST_BYTES.items() if re.match(first, start, re.DOTALL)), None)


@lru_cache(maxsize=4096)
def _kind_named(name: str) -> str | None:
    """What `input_audio` or `imagePath2` would hold. `video_title` holds none, and `path` FILES."""
    return _BY_WORD.get(stem) if (stem := _stem(name)) else FILES


def _stem(name: str) -> str:
    words = [word.lower().removesuffix("s") for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)]
    return next((word for word in reversed(words) if word not in _STORAGE.split()), "")


class Mark(NamedTuple):
    row: Row
    text: str


def marks_without_media(rows: Sequence[Row]) -> Iterator[Mark]:
    """Marks whose media the row does not give to the model. Mere mentions of a tag are skipped."""
    tags: dict[str, list[tuple[Mark, bool | None]]] = {}
    for row in rows:
        text = "\n".join(texts_of(as_chat(row.prompt)))
        for found in _PLACEHOLDER.finditer(text):
            is_argument = found[0][-2].isdigit() and _ABOUT_CODE.search(text)
            if not (_has_its_image(found[0], row) or _is_quoted(found) or is_argument):
                yield Mark(row, found[0])
        for found in _TAG.finditer(text):
            if not _has_its_image(found[0], row):
                tags.setdefault(found[0].lower(), []).append((Mark(row, found[0]), _is_mark(found)))
    for uses in tags.values():
        is_usual = 2 * len(uses) > len(rows)  # a data set that marks its media does so in most rows
        marks = [mark for mark, verdict in uses if verdict or (verdict is None and is_usual)]
        if len(marks) > sum(verdict is False for _, verdict in uses):
            yield marks[0]


def _has_its_image(mark: str, row: Row) -> bool:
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
