"""A row's images: which cells hold them, where they go in its prompt, and their RGB pixels.

Pillow is imported only once there is an image.
"""

import base64
import hashlib
import io
import os
import re
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from grpo.data.columns import columns_of
from grpo.data.media import in_base64
from grpo.data.prompts import IMAGE_PARTS, as_chat, is_blank, parse_literal, plain, texts_of
from grpo.data.rows import matching
from grpo.data.tables import is_a
from grpo.errors import UserError, describe
from grpo.records import ImageRef, Messages, Row, as_parts

USUAL_COLUMNS = "image", "images"
MARK = "<image>"  # in a text, as LLaVA's and verl's data have it
_ADDRESS = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_DATA_URI = re.compile(r"data:image/[\w.+-]+;base64,", re.IGNORECASE)
_PNG_URI = "data:image/png;base64,"
_FILE_NAME = re.compile(r"\.(png|jpe?g|jfif|webp|gif|bmp|tiff?|avif|p[pgb]m|hei[cf]|svg)\b", re.I)

MAX_PIXELS = 120_000_000
# Not all that Pillow reads: for some, such as EPS, it would start another program.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
CHECKING_THREADS = 4  # each holds a whole image
THUMBNAIL_SIDE = 192
NEARLY_WHITE = 240
DARK = 64  # of 256: the brightest that data of 14 bits gets, when it is read as 16
FLAT = 32  # of 256: the span of data of 13 bits, wherever it starts
_RESCALE = "Scale its values to 0..255, as the model should see them, and save it with 8 bits"


def image_columns(rows: Sequence[Row], wanted: str | None, folder: Path) -> list[str]:
    """The columns to show. One named `image` is skipped if it holds, say, Docker images."""
    if wanted:
        return matching(columns_of(rows), wanted)
    usual = usual_columns(rows)
    return [c for c in usual if any(_is_like_images(row.columns.get(c), folder) for row in rows)]


def usual_columns(rows: Sequence[Row]) -> list[str]:
    columns = columns_of(rows)
    return [column for name in USUAL_COLUMNS for column in matching(columns, name)]


def has_image_parts(prompt: str | Messages) -> bool:
    return any(map(_image_parts, as_chat(prompt)))


def with_images(
    rows: Sequence[Row], columns: Sequence[str], folder: Path, allow_faint: bool = False
) -> list[Row]:
    """The rows with `images` set, each checked. Relative paths start in `folder`."""
    cells = [_cell_of(row, columns) for row in rows]
    placed = [_placed(row, items) for row, (_, items) in zip(rows, cells, strict=True)]
    named = [_source(item, row.source, folder) for row, items in placed for item in items]
    found, result = iter(checked(named, allow_faint)), []
    for (row, items), (column, own) in zip(placed, cells, strict=True):
        images = tuple(next(found) for _ in items)
        if not all(isinstance(item, str | os.PathLike) for item in own):
            by_item = dict(zip(map(id, items), images, strict=True))
            shown = [by_item[id(item)] for item in own]
            is_list = isinstance(plain(row.columns[column]), list | tuple)
            row = replace(row, columns=row.columns | {column: shown if is_list else shown[0]})
        result.append(replace(row, images=images))
    return result


def repeats_images(row: Row, column: str, folder: Path) -> bool:
    """Whether the column has only images that the row shows to the model anyway."""
    try:
        named = [_source(item, row.source, folder) for item in _items(row.columns[column])]
        return bool(named) and set(checked(named)) <= set(row.images)
    except UserError:
        return False


def for_users(cell: Any) -> Any:
    """A cell as users' code gets it: with PIL images, as in TRL, and with bytes for Arrow's."""
    if isinstance(cell, list) and any(isinstance(each, ImageRef | dict) for each in cell):
        return list(map(for_users, cell))
    if isinstance(cell, dict) and is_a(cell.get("bytes"), "pyarrow", "Buffer"):
        return cell | {"bytes": cell["bytes"].to_pybytes()}
    return _upright(cell) if isinstance(cell, ImageRef) else cell


def with_image_parts(messages: Messages, count: int) -> Messages:
    """Add a part for each image, unless they are there: at the marks, or before the question."""
    if not count or has_image_parts(messages):
        return messages
    if any(MARK in text for text in texts_of(messages)):
        return [m | {"content": _split_at_marks(m.get("content"))} for m in messages]
    index = next((i for i, message in enumerate(messages) if message["role"] == "user"), 0)
    parts = [{"type": "image"}] * count + _split_at_marks(messages[index].get("content"))
    return [*messages[:index], messages[index] | {"content": parts}, *messages[index + 1 :]]


def with_data_urls(prompt: str | Messages, images: Sequence[ImageRef]) -> str | Messages:
    """The image parts of a row's prompt, as OpenAI's API takes them."""
    if isinstance(prompt, str) or not images:
        return prompt
    files = (base64.b64encode(as_file(pixels(image))).decode() for image in images)
    rest = ({"type": "image_url", "image_url": {"url": _PNG_URI + file}} for file in files)
    return [
        m | {"content": [next(rest) if p["type"] == "image" else p for p in m["content"]]}
        if _image_parts(m)
        else m
        for m in prompt
    ]


def with_pil_images(message: dict[str, Any]) -> dict[str, Any]:
    """A message of an episode as rewards get it, as in TRL."""
    if not any("image" in part for part in _image_parts(message)):
        return message
    parts = [{key: for_users(value) for key, value in p.items()} for p in message["content"]]
    return message | {"content": parts}


def as_file(image: Any) -> bytes:
    """The pixels that the model would see of a PIL image, as a PNG file."""
    shown, file = _decoded(image, "it", allow_faint=False), io.BytesIO()
    shown.save(file, "PNG", compress_level=1)
    return file.getvalue()


def _cell_of(row: Row, columns: Sequence[str]) -> tuple[str, list[Any]]:
    """(the column that has the row's images, its items)"""
    filled = [(column, items) for column in columns if (items := _items(row.columns.get(column)))]
    if len(filled) > 1:
        raise UserError(
            f"{row.source} has images in both {filled[0][0]!r} and {filled[1][0]!r}. "
            "Name one with --image-column, or put them all in one list."
        )
    return filled[0] if filled else ("", [])


def _placed(row: Row, items: list[Any]) -> tuple[Row, list[Any]]:
    """(the row, whose image parts are bare; all its images, in the order of its prompt)"""
    chat = as_chat(row.prompt)
    inline = [_payload(part) for message in chat for part in _image_parts(message)]
    slots = sum(each is None for each in inline)
    if not inline:
        slots = sum(text.count(MARK) for text in texts_of(chat)) or len(items)
    if slots != len(items):
        raise UserError(
            f"{row.source} has {len(items)} image{'s' * (len(items) != 1)}, and its prompt has a "
            f"place for {slots}. Give each image one {'image part' if inline else MARK}. If they "
            "are in another column, name it with --image-column."
        )
    if not inline:
        return row, items
    bare, rest = {"type": "image"}, iter(items)
    prompt = [
        m | {"content": [bare if p["type"] in IMAGE_PARTS else p for p in m["content"]]}
        if _image_parts(m)
        else m
        for m in chat
    ]
    return replace(row, prompt=prompt), [next(rest) if each is None else each for each in inline]


def _image_parts(message: dict[str, Any]) -> list[dict[str, Any]]:
    content = message.get("content")
    return [p for p in content if p["type"] in IMAGE_PARTS] if isinstance(content, list) else []


def _payload(part: dict[str, Any]) -> Any:
    """The image that a part holds itself, as transformers or OpenAI write it."""
    found = (part.get(key) for key in ("image", "path", "url", "image_url", "base64"))
    value = next((each for each in found if not is_blank(each)), None)
    return value["url"] if isinstance(value, dict) and "url" in value else value


def _split_at_marks(content: Any) -> list[dict[str, Any]]:
    parts: list[dict[str, Any]] = []
    for part in as_parts(content):
        if part["type"] != "text":
            parts.append(part)
            continue
        for piece in filter(None, re.split(f"({MARK})", part["text"])):
            parts.append({"type": "image"} if piece == MARK else {"type": "text", "text": piece})
    return parts


def _items(cell: Any) -> list[Any]:
    """A CSV file has only text, which may spell a list."""
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        spelled = parse_literal(cell)
        cell = spelled if isinstance(spelled, list) else cell
    listed = cell if isinstance(cell, list | tuple) else [cell]
    return [item for item in listed if not is_blank(item)]


def _is_stored(item: Any) -> bool:
    """Whether it is an image as `datasets` stores one."""
    return isinstance(item, dict) and bool(item) and item.keys() <= {"bytes", "path"}


def _unwrapped(item: Any) -> Any:
    """verl's data has image parts in its column of images."""
    return (_payload(item) or item) if isinstance(item, dict) and not _is_stored(item) else item


def _is_like_images(cell: Any, folder: Path) -> bool:
    for item in map(_unwrapped, _items(cell)):
        if isinstance(item, str):
            text = item.strip()
            is_file = _FILE_NAME.search(text) or os.path.isfile(folder / text)
            is_encoded = _DATA_URI.match(text) or in_base64(text)
            if is_file or is_encoded or text.lower().startswith(("http://", "https://")):
                return True
        elif _is_stored(item) or not isinstance(item, int | float | dict):
            return True
    return False


def _source(item: Any, row: str, folder: Path) -> tuple[Any, str]:
    """(a path, bytes or a PIL image; its name in messages)"""
    item = _unwrapped(item)
    if _is_stored(item):
        item = item["path"] if item.get("bytes") is None else item["bytes"]
    if (
        isinstance(item, bytes)
        or is_a(item, "pyarrow", "Buffer")
        or is_a(item, "PIL.Image", "Image")
    ):
        return item, f"{row}: its image"
    if not isinstance(item, str | os.PathLike):
        raise UserError(f"{row} has {item!r:.80} as an image. Give a file's path, or a PIL image.")
    name = os.fsdecode(item).strip()
    if _DATA_URI.match(name) or in_base64(name):
        try:
            return base64.b64decode(name.rpartition(",")[2]), f"{row}: its image"
        except ValueError:
            raise UserError(f"{row}: its image is not valid base64. Encode it again.") from None
    if _ADDRESS.match(name := name.removeprefix("file://")):
        raise UserError(
            f"{row}: the image {name!r:.200} is an address, and nothing is fetched. Download it, "
            "and give its path."
        )
    path = folder / os.path.expanduser(name)
    if not os.path.exists(path):  # the data may have been written on Windows
        path = folder / os.path.expanduser(name.replace("\\", "/"))
    return path, f"{row}: the image {name!r:.200}"


# From a file, bytes or a PIL image to upright RGB pixels


def checked(named: Sequence[tuple[Any, str]], allow_faint: bool = False) -> list[ImageRef]:
    """Check and hash each (path, bytes or PIL image; name in messages). No pixels are kept."""
    if find_spec("PIL") is None:
        raise UserError("Images need Pillow. Run: pip install pillow")

    def check(source: Any, where: str) -> tuple[str, tuple[int, int]]:
        image = _decoded(source, where, allow_faint)
        return _digest(image), image.size

    def key(source: Any) -> object:
        return source if isinstance(source, Path) else id(source)

    first: dict[object, tuple[Any, str]] = {}
    for source, where in named:
        first.setdefault(key(source), (source, where))
    # Pillow warns of large images and of faulty metadata, with no row to name.
    with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(CHECKING_THREADS) as pool:
        found = dict(zip(first, pool.map(lambda pair: check(*pair), first.values()), strict=True))
    return [ImageRef(*found[key(source)], source, where) for source, where in named]


def pixels(ref: ImageRef) -> Any:
    """As a PIL image in RGB, read now."""
    with warnings.catch_warnings(action="ignore"):
        image = _decoded(ref.source, ref.where, allow_faint=True)
    if _digest(image) != ref.digest:
        raise UserError(f"{ref.where} has changed since the run began. Put the old one back.")
    return image


def thumbnail(ref: ImageRef) -> bytes:
    """A small JPEG file."""
    image, file = pixels(ref), io.BytesIO()
    image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    image.save(file, "JPEG", quality=85)
    return file.getvalue()


def _upright(ref: ImageRef) -> Any:
    """In its own mode, but turned as the model sees it, so that a reward's coordinates agree."""
    from PIL import ExifTags, ImageOps

    image = _opened(ref.source)
    is_turned = image.getexif().get(ExifTags.Base.Orientation, 1) != 1
    return ImageOps.exif_transpose(image) if is_turned else image


def _opened(source: Any) -> Any:
    """As a PIL image, which reads its pixels only when they are asked for."""
    from PIL import Image

    if isinstance(source, Image.Image):
        return source
    return Image.open(source if isinstance(source, Path) else io.BytesIO(source), formats=FORMATS)


def _decoded(source: Any, where: str, allow_faint: bool) -> Any:
    from PIL import Image, ImageOps, UnidentifiedImageError

    too_large = f"{where} has over {MAX_PIXELS // 10**6} million pixels. Scale it down."
    if isinstance(source, Path) and not source.is_file():
        raise UserError(f"{where} does not exist, at {source}. Mend the path, or remove the row.")
    image = None
    try:
        image = _opened(source)
        if image.width * image.height > MAX_PIXELS:
            raise UserError(too_large)
        # A phone may store a second view, such as a depth map, in a JPEG file.
        if getattr(image, "is_animated", False) and image.format != "MPO":
            raise UserError(f"{where} has several frames or pages. Save the one that is meant.")
        if image.mode == "F" or not image.width * image.height:
            raise UserError(f"{where} has no pixels of a known range. {_RESCALE}.")
        is_deep_colour = _is_deep_colour(image)  # which loading it would hide
        shown = _in_rgb(ImageOps.exif_transpose(image))
        if not allow_faint and (loss := _lost_in_conversion(image, shown, is_deep_colour)):
            raise UserError(f"{where} {loss}.")
        return shown
    except UserError:
        raise
    except Image.DecompressionBombError:
        raise UserError(too_large) from None
    except UnidentifiedImageError:
        raise UserError(
            f"{where} is damaged, or in none of the formats {', '.join(FORMATS)}. Save it again."
        ) from None
    except Exception as error:  # each decoder raises its own kinds
        raise UserError(
            f"{where} cannot be read, and may be damaged: {describe(error).rstrip('.'):.200}. "
            "Copy or save it again."
        ) from None
    finally:
        if image is not None and image is not source:
            image.close()


def _in_rgb(image: Any) -> Any:
    """As a viewer shows it. Pillow's own conversion drops transparency, and clips 16-bit grey."""
    from PIL import Image

    if image.mode.startswith("I"):
        levels = np.asarray(image)
        is_deep = image.mode != "I" or levels.max() > 255
        image = Image.fromarray((levels.clip(0, 65535) >> 8 * int(is_deep)).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    image.info = {}  # or a library might turn it upright again
    return image


def _is_deep_colour(image: Any) -> bool:
    """Whether its file has 16 bits for each colour, of which Pillow keeps the upper 8."""
    layouts = [str(tile.args) for tile in getattr(image, "tile", ())]
    return len(image.getbands()) > 1 and any(";16" in x or "65535" in x for x in layouts)


def _lost_in_conversion(image: Any, shown: Any, is_deep_colour: bool) -> str | None:
    """Why the model would not see what is in the file, and the fix.

    A file does not say how many of its bits are in use, and a guess from each image's brightest
    pixel would give one grey a different meaning from row to row.
    """
    lows, highs = zip(*shown.getextrema(), strict=True)
    if image.mode.startswith("I"):
        levels = np.asarray(image)
        low, high = int(levels.min()), int(levels.max())
        # 65535 may mark a dead pixel, and CT scans are stored around 32768.
        top = int(levels.max(initial=low, where=levels < 65535))
        is_faint = top < DARK * 256 or 0 < high - low < FLAT * 256
        is_widened = not (levels % 257).any()  # from 8 bits, and so dark on purpose
        is_deep = (image.mode != "I" or high > 255) and not is_widened
        if low < 0 or high > 65535 or (is_deep and is_faint):
            values = f"{low} to {top if is_faint and high == 65535 else high}"
            return f"has values from {values}, where 16 bits run from 0 to 65535. {_RESCALE}"
    elif is_deep_colour and max(top for _, top in image.getextrema()[:3]) < DARK:
        return f"uses at most 14 of its 16 bits, and would look black. {_RESCALE}"
    # Pillow inverts such a TIFF file only if it has 8 bits or fewer.
    if image.mode.startswith("I") and image.format == "TIFF" and image.tag_v2.get(262) == 0:
        return f"stores white as 0, and would look like its negative. {_RESCALE}"
    if max(highs) == 1 and min(lows) == 0:
        return f"has only the values 0 and 1, and would look black. {_RESCALE}"
    if image.has_transparency_data and min(lows) >= NEARLY_WHITE:
        *colours, (clearest, most_opaque) = image.convert("RGBA").getextrema()
        if clearest < 255 and (clearest < most_opaque or any(a < b for a, b in colours)):
            return (
                "is blank on white, which is put where it is transparent. Save it on a dark "
                "background, or without its alpha channel"
            )
    return None


def _digest(image: Any) -> str:
    digest = hashlib.sha256(repr(image.size).encode())
    digest.update(image.tobytes())
    return digest.hexdigest()[:32]
