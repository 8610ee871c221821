"""One picture, from a file, from bytes or from a PIL image, to upright RGB pixels.

Pillow is imported only once there is a picture.
"""

import hashlib
import io
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from grpo.errors import UserError, describe
from grpo.records import Picture

MAX_PIXELS = 120_000_000
# Not all that Pillow reads: for some, such as EPS, it would start another program.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
CHECKING_THREADS = 4  # each holds a whole picture
THUMBNAIL_SIDE = 192


def checked(named: Sequence[tuple[Any, str]]) -> list[Picture]:
    """From (a path, bytes or a PIL image; where it stands). Each is decoded once, and let go."""
    if find_spec("PIL") is None:
        raise UserError("Images need Pillow. Run: pip install pillow")

    def check(source: Any, where: str) -> tuple[str, tuple[int, int]]:
        image = _decoded(source, where)
        return _digest(image), image.size

    def key(source: Any) -> object:
        return source if isinstance(source, Path) else id(source)

    first: dict[object, tuple[Any, str]] = {}
    for source, where in named:
        first.setdefault(key(source), (source, where))
    # Pillow warns of large pictures and of faulty metadata, with no row to name.
    with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(CHECKING_THREADS) as pool:
        found = dict(zip(first, pool.map(lambda pair: check(*pair), first.values()), strict=True))
    return [Picture(*found[key(source)], source, where) for source, where in named]


def pixels(picture: Picture) -> Any:
    """As a PIL image in RGB, read now."""
    with warnings.catch_warnings(action="ignore"):
        image = _decoded(picture.source, picture.where)
    if _digest(image) != picture.digest:
        raise UserError(f"{picture.where} has changed since the run began. Put the old one back.")
    return image


def thumbnail(picture: Picture) -> bytes:
    """A small JPEG file."""
    image, file = pixels(picture), io.BytesIO()
    image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    image.save(file, "JPEG", quality=85)
    return file.getvalue()


def opened(source: Any) -> Any:
    """As a PIL image, which reads its pixels only when they are asked for."""
    from PIL import Image

    if isinstance(source, Image.Image):
        return source
    return Image.open(source if isinstance(source, Path) else io.BytesIO(source), formats=FORMATS)


def _decoded(source: Any, where: str) -> Any:
    from PIL import Image, ImageOps, UnidentifiedImageError

    too_large = f"{where} has over {MAX_PIXELS // 10**6} million pixels. Scale it down."
    if isinstance(source, Path) and not source.is_file():
        raise UserError(f"{where} does not exist, at {source}. Mend the path, or remove the row.")
    image = None
    try:
        image = opened(source)
        if image.width * image.height > MAX_PIXELS:
            raise UserError(too_large)
        # A phone may store a second view, such as a depth map, in a JPEG file.
        if getattr(image, "is_animated", False) and image.format != "MPO":
            raise UserError(f"{where} has several frames or pages. Save the one that is meant.")
        if image.mode == "F" or not image.width * image.height:
            raise UserError(f"{where} has no pixels of a known range. Save it as PNG.")
        return _in_rgb(ImageOps.exif_transpose(image))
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


def _digest(image: Any) -> str:
    digest = hashlib.sha256(repr(image.size).encode())
    digest.update(image.tobytes())
    return digest.hexdigest()[:32]
