"""Whether a job has images for its model, and if so, its rows with them."""

import os
from collections.abc import Callable
from itertools import chain
from pathlib import Path
from typing import Any

from grpo.config import NO_IMAGES, Config
from grpo.data.columns import columns_of
from grpo.data.images import MARK, asks_for_images, image_columns, other_image_columns, with_images
from grpo.errors import UserError
from grpo.records import Row

BLIND = f"--image-column {NO_IMAGES}"
Table = tuple[Any, list[Row]]  # what the user named or passed, and its rows


def with_their_images(
    tables: list[Table], config: Config, model: Callable[[], Any]
) -> tuple[list[list[Row]], list[str]]:
    """(each table's rows, warnings). A job without images passes through, and imports nothing."""
    wanted, plain = config.image_column, [own for _, own in tables]
    folders, rows = [_folder_of(source) for source, _ in tables], list(chain(*plain))
    asking = next(filter(asks_for_images, rows), None)
    if wanted == NO_IMAGES:
        if asking:
            raise UserError(f"{asking.source} has an image part. Remove it, or leave out {BLIND}.")
        return _without_images(plain, config), []
    columns = [image_columns(own, wanted, at) for own, at in zip(plain, folders, strict=True)]
    if wanted and not any(columns):
        raise UserError(
            f"--image-column is {wanted!r}, but beside the prompt the rows have only "
            f"{columns_of(rows)!r:.400}. Name one of those."
        )
    marked = next((row for row in rows if MARK in str(row.prompt)), None)
    others = list(chain(*map(other_image_columns, plain, folders)))
    if not (asking or marked or others or any(columns)):
        return _without_images(plain, config), []

    if not _reads_images(model(), config):
        if wanted or (asking := asking or (marked if any(columns) else None)):
            raise UserError(
                f"{asking.source if asking else '--image-column'} asks for an image, and this "
                f"model reads only text. Use a vision-language --model, or {BLIND}."
            )
        return _without_images(plain, config), [
            f"The column {name!r} holds images, and this model reads only text, so it never sees "
            f"them. Use a vision-language --model or, if they are for a reward, {BLIND}."
            for name in dict.fromkeys(chain(*columns))
        ]
    if not (asking or any(columns)):
        hint = f"{marked.source} has {MARK}" if marked else f"there is a column {others[0]!r}"
        return _without_images(plain, config), [
            f"The model is shown no image, though {hint}. Name the column of images with "
            f"--image-column, or pass {BLIND}."
        ]
    _require_supported(config)
    try:
        found = list(map(with_images, plain, columns, folders))
    except UserError as error:
        other_way = "" if wanted or asking else f" If the model need not see any, pass {BLIND}."
        raise UserError(f"{error}{other_way}") from None
    return found, [
        f"No row has an image from {own[0].source} on, so the model is judged or trained without "
        "any there. Check that --data and --eval-data give the column of images one name."
        for own in found
        if not any(row.images for row in own)
    ]


def _without_images(tables: list[list[Row]], config: Config) -> list[list[Row]]:
    if config.processor_kwargs:
        raise UserError(
            "processor_kwargs is for images, and the model is shown none. Remove it, or name "
            "their column with --image-column."
        )
    return tables


def _folder_of(source: Any) -> Path:
    """Where relative paths start."""
    if not (isinstance(source, str | os.PathLike) and os.path.exists(source)):
        return Path.cwd()
    path = Path(source).absolute()
    return path if path.is_dir() else path.parent if path.is_file() else Path.cwd()  # or a pipe


def _reads_images(model: Any, config: Config) -> bool:
    from grpo.model.families import reads_images
    from grpo.model.sources import Source

    if isinstance(model, str):
        return reads_images(Source(model, config.trust_remote_code).base().config())
    return reads_images(getattr(model, "config", None))


def _require_supported(config: Config) -> None:
    if config.has_episodes:
        raise UserError(
            "Images cannot be combined with --tool, --environment or --agent. If the model need "
            f"not see them, pass {BLIND}."
        )
    if config.shard:
        raise UserError("Images cannot be combined with --shard. Leave it out, or use --lora-rank.")
