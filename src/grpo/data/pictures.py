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
from grpo.records import ImageRef

MAX_PIXELS = 120_000_000
# Not all that Pillow reads: for some, such as EPS, it would start another program.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
CHECKING_THREADS = 4  # each holds a whole picture
THUMBNAIL_SIDE = 192
NEARLY_WHITE = 240
DARK = 64  # of 256: the brightest that data of 14 bits gets, when it is read as 16
FLAT = 32  # of 256: the span of data of 13 bits, wherever it starts
_RESCALE = "Scale its values to 0..255, as the model should see them, and save it with 8 bits"


def checked(named: Sequence[tuple[Any, str]], allow_faint: bool = False) -> list[ImageRef]:
    """From (a path, bytes or a PIL image; where it stands). Each is decoded once, and let go."""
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
    # Pillow warns of large pictures and of faulty metadata, with no row to name.
    with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(CHECKING_THREADS) as pool:
        found = dict(zip(first, pool.map(lambda pair: check(*pair), first.values()), strict=True))
    return [ImageRef(*found[key(source)], source, where) for source, where in named]


def pixels(picture: ImageRef) -> Any:
    """As a PIL image in RGB, read now."""
    with warnings.catch_warnings(action="ignore"):
        image = _decoded(picture.source, picture.where, allow_faint=True)
    if _digest(image) != picture.digest:
        raise UserError(f"{picture.where} has changed since the run began. Put the old one back.")
    return image


def thumbnail(picture: ImageRef) -> bytes:
    """A small JPEG file."""
    image, file = pixels(picture), io.BytesIO()
    image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    image.save(file, "JPEG", quality=85)
    return file.getvalue()


def upright(picture: ImageRef) -> Any:
    """In its own mode, but turned as the model sees it, so that a reward's coordinates agree."""
    from PIL import ExifTags, ImageOps

    image = opened(picture.source)
    is_turned = image.getexif().get(ExifTags.Base.Orientation, 1) != 1
    return ImageOps.exif_transpose(image) if is_turned else image


def opened(source: Any) -> Any:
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
        image = opened(source)
        if image.width * image.height > MAX_PIXELS:
            raise UserError(too_large)
        # A phone may store a second view, such as a depth map, in a JPEG file.
        if getattr(image, "is_animated", False) and image.format != "MPO":
            raise UserError(f"{where} has several frames or pages. Save the one that is meant.")
        if image.mode == "F" or not image.width * image.height:
            raise UserError(f"{where} has no pixels of a known range. {_RESCALE}.")
        is_deep_colour = _is_deep_colour(image)  # which loading it would hide
        shown = _in_rgb(ImageOps.exif_transpose(image))
        if not allow_faint and (fault := _lost_in_conversion(image, shown, is_deep_colour)):
            raise UserError(f"{where} {fault}.")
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
    elif is_deep_colour and _brightest_colour(image) < DARK:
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


def _brightest_colour(image: Any) -> int:
    return int(max(high for _, high in image.getextrema()[:3]))


def _digest(image: Any) -> str:
    digest = hashlib.sha256(repr(image.size).encode())
    digest.update(image.tobytes())
    return digest.hexdigest()[:32]
