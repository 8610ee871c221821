"""Whether a job has images for its model, and if so, its rows with them."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from grpo.config import NO_IMAGES, Config
from grpo.data.columns import columns_of
from grpo.data.images import MARK, asks_for_images, image_columns, with_images
from grpo.errors import UserError
from grpo.records import Row

Table = tuple[Any, list[Row]]  # what the user named or passed, and its rows


def with_their_images(
    tables: list[Table], config: Config, model: Callable[[], Any]
) -> tuple[list[list[Row]], list[str]]:
    """(each table's rows, warnings). A job without images passes through, and imports nothing."""
    wanted, rows = config.image_column, [row for _, own in tables for row in own]
    folders = [_folder_of(source) for source, _ in tables]
    columns = [
        [] if wanted == NO_IMAGES else image_columns(own, wanted, folder)
        for (_, own), folder in zip(tables, folders, strict=True)
    ]
    is_named = wanted not in (None, NO_IMAGES)
    if is_named and not any(columns):
        raise UserError(
            f"--image-column is {wanted!r}, but beside the prompt the rows have only "
            f"{columns_of(rows)!r:.400}. Name one of those."
        )
    asking = next(filter(asks_for_images, rows), None)
    if (asking or any(columns)) and _reads_images(model(), config):
        _require_supported(config)
        found = zip(tables, columns, folders, strict=True)
        return [with_images(own, names, folder) for (_, own), names, folder in found], []

    if any(columns):
        asking = asking or next((row for row in rows if MARK in str(row.prompt)), None)
    if asking or is_named:
        raise UserError(
            f"{asking.source if asking else '--image-column'} asks for an image, and this model "
            "reads only text. Use a vision-language --model."
        )
    if config.processor_kwargs:
        raise UserError("processor_kwargs is for images, and the model is shown none. Remove it.")
    warnings = [
        f"The column {name!r} holds images, and this model reads only text, so it never sees them. "
        f"Use a vision-language --model or, if they are for a reward, --image-column {NO_IMAGES}."
        for name in dict.fromkeys(name for names in columns for name in names)
    ]
    return [own for _, own in tables], warnings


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
            f"not see them, pass --image-column {NO_IMAGES}."
        )
    if config.shard:
        raise UserError("Images cannot be combined with --shard. Leave it out, or use --lora-rank.")
