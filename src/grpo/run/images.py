"""A job's rows with their images. Media that the model would never see are refused."""

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import Any

from grpo.config.settings import NO_IMAGES, Config
from grpo.data.columns import columns_of
from grpo.data.images import (
    has_image_parts,
    image_columns,
    repeats_images,
    usual_columns,
    with_image_parts,
    with_images,
)
from grpo.data.media import IMAGES, marks_without_media, media_columns, media_in_messages
from grpo.data.prompts import as_chat, is_blank, plain, strings_in
from grpo.data.rows import matching
from grpo.errors import UserError
from grpo.records import Row
from grpo.storage.checkpoints import latest_checkpoint

TEXT_ONLY = f"--image-column {NO_IMAGES}"
FOR_REWARDS = "reward_"  # a column whose name starts so is not meant for the model
# Columns that published data sets keep apart from the question, though the model needs them.
PARTS_OF_A_TASK = (
    *("system", "system_prompt", "history", "context", "passage", "documents"),
    *("choices", "options", "audio", "audios", "video", "videos"),
)
SURVEYED_ROWS = 50
Table = tuple[Any, list[Row]]  # what the user named or passed, and its rows


def with_their_images(
    tables: list[Table], config: Config, model: Callable[[], Any]
) -> tuple[list[list[Row]], list[str]]:
    """(each table's rows, warnings). A job without images passes through, and imports nothing."""
    wanted, found = config.image_column, [own for _, own in tables]
    folders, rows = [_folder_of(source) for source, _ in tables], list(chain(*found))
    asking = next((row for row in rows if has_image_parts(row.prompt)), None)
    if wanted == NO_IMAGES:
        if asking:
            raise UserError(
                f"{asking.source} has an image part. Remove it, or leave out {TEXT_ONLY}."
            )
        _require_no_processor_options(config)
        return found, []
    columns = [image_columns(own, wanted, at) for own, at in zip(found, folders, strict=True)]
    if wanted and not any(columns):
        raise UserError(
            f"--image-column is {wanted!r}, but beside the prompt the rows have only "
            f"{columns_of(rows)!r:.400}. Name one of those."
        )
    can_see = cache(lambda: _reads_images(model(), config))
    if (wanted or asking) and not can_see():
        raise UserError(
            f"{asking.source if asking else '--image-column'} asks for an image, and this "
            f"model reads only text. Use a vision-language --model, or {TEXT_ONLY}."
        )
    # A resumed run cannot change its rows, so it gets warnings where a new run gets errors.
    resumes = bool(config.resume and config.out and latest_checkpoint(Path(config.out)))
    shows = bool(asking or any(columns)) and can_see()
    if shows:
        _require_supported(config)
        try:
            found = [
                with_images(own, read, folder, allow_faint=resumes)
                for own, read, folder in zip(found, columns, folders, strict=True)
            ]
        except UserError as error:
            other_way = (
                "" if wanted or asking else f" If the model need not see any, pass {TEXT_ONLY}."
            )
            raise UserError(f"{error}{other_way}") from None

    errors: list[str] = []
    for own, read, folder in zip(found, columns, folders, strict=True):
        errors += _unseen_columns(own, read if shows else [], folder, config, can_see)
        errors += _unseen_in_prompts(own, folder)
    errors += _images_on_one_side(found, config) if shows else ()
    if errors and not resumes:
        raise UserError(errors[0])
    if not (shows or (config.has_episodes and config.processor_kwargs and can_see())):
        _require_no_processor_options(config)
    if not (errors or shows) and (usual := usual_columns(rows)) and can_see():
        errors.append(
            f"The model is shown no image, since the column {usual[0]!r} holds nothing like one. "
            f"If it should, give each file's path with its suffix. If not, {TEXT_ONLY} says so."
        )
    if config.has_episodes and not config.agent:  # before other messages join the prompt
        found = [list(map(_with_parts, own)) for own in found]
    return found, [*errors, *_unread_text(rows, config)]


def why_no_images(config: Config, model: Any) -> str:
    """Why an episode's tools or agent cannot show the model any, and the fix. Or ""."""
    if not _reads_images(model, config):
        return "It reads only text. Use a vision-language --model, or give it text."
    if config.image_column == NO_IMAGES:
        return f"Leave out {TEXT_ONLY}."
    if config.engine == "vllm":
        return "Images do not work with vLLM as the engine. Use --engine local."
    if config.shard:
        return "Images cannot be combined with --shard. Leave it out, or use --lora-rank."
    return "" if find_spec("PIL") else "Images need Pillow. Run: pip install pillow"


def _with_parts(row: Row) -> Row:
    count = len(row.images)
    return replace(row, prompt=with_image_parts(as_chat(row.prompt), count)) if count else row


def _unseen_columns(
    rows: list[Row], read: list[str], folder: Path, config: Config, can_see: Callable[[], bool]
) -> Iterator[str]:
    names = [name for name in columns_of(rows) if not name.lower().startswith(FOR_REWARDS)]
    answers = matching(names, config.answer_column.partition(".")[0])
    unread = [name for name in names if name not in read + answers]
    for name, row, (kind, is_sure) in media_columns(rows, unread, folder):
        holds = f"{row.source}: the column {name!r} holds {kind}"
        for_rewards = f"If only the rewards need it, rename it to '{FOR_REWARDS}{name}'"
        for_rewards += "." if read else f", or pass {TEXT_ONLY}."
        if kind != IMAGES:
            yield (
                f"{holds}, and a model can be shown only text and images. Remove the column, and "
                f"put what the model needs in the prompt. {for_rewards}"
            )
        elif not can_see():
            fix = "Use a vision-language --model"
            yield f"{holds}, and this model reads only text. {fix}. {for_rewards}"
        elif not read:
            fix = "Name it with --image-column"
            yield f"{holds}, which the model is not shown. {fix}. {for_rewards}"
        elif not config.image_column:
            # Many data sets keep an image's file name, its address or a copy beside it.
            if row.images and (not is_sure or repeats_images(row, name, folder)):
                continue
            yield (
                f"{holds}, and the model is shown only those of {read[0]!r}. Put them all in one "
                f"list there. If only the rewards need it, name {read[0]!r} with --image-column."
            )


def _unseen_in_prompts(rows: list[Row], folder: Path) -> Iterator[str]:
    if mark := next(marks_without_media(rows), None):
        yield (
            f"{mark.row.source}: {mark.text!r:.80} in its prompt stands for something that the "
            "model is not shown. Give the row its image, in the column that --image-column names. "
            f"Audio and video cannot be trained on. If it is only text, pass {TEXT_ONLY} or put it "
            "in backticks."
        )
    for row in rows:
        if found := media_in_messages(row, folder):
            where, kind = found
            fix = 'Move them to {"type": "image"} parts of the content, or to a column `image`'
            if kind != IMAGES:
                fix = "Only text and images can be trained on, so remove that or the row"
            yield f"{row.source} has {kind} in {where}, which the model is not shown. {fix}."
            return


def _unread_text(rows: list[Row], config: Config) -> Iterator[str]:
    """Warnings, not errors, since such a column may be meant for a reward."""
    if config.environment or config.agent:  # which read the row, and write the messages
        return
    names = [*PARTS_OF_A_TASK, *["input"] * (config.prompt_column.lower() == "instruction")]
    for name in (n for n in columns_of(rows) if n.strip().lower() in names):
        filled = [row for row in rows if not is_blank(row.columns.get(name))][:SURVEYED_ROWS]
        unread = [
            row for row in filled if not _prompt_contains(row, name, config.system_prompt or "")
        ]
        if 2 * len(unread) > len(filled):
            yield (
                f"The model never reads the column {name!r}, first at {unread[0].source}. If it is "
                f"part of the task, put it in the prompt. If not, name it '{FOR_REWARDS}{name}'."
            )


def _prompt_contains(row: Row, column: str, system_prompt: str) -> bool:
    """Whether the prompt has most of the cell's words, in whatever layout."""
    wanted, read = (
        set(re.findall(r"\w+", " ".join(strings_in(value)).lower()))
        for value in (plain(row.columns[column]), [system_prompt, row.prompt])
    )
    return len(wanted & read) >= 0.8 * len(wanted)


def _images_on_one_side(tables: list[list[Row]], config: Config) -> Iterator[str]:
    """Where rows with and without images are mixed, a small table may have none by chance."""
    with_any = [rows for rows in tables if any(row.images for row in rows)]
    is_mixed = not all(row.images for rows in with_any for row in rows)
    for rows in tables:
        has_column = matching(columns_of(rows), config.image_column or "") or usual_columns(rows)
        if not any(row.images for row in rows) and not (is_mixed and has_column):
            yield (
                f"No row has an image from {rows[0].source} on, so the model would be trained or "
                "judged without any. Give --data and --eval-data their images in a column of the "
                "same name. To judge a model on text alone, use grpo eval."
            )


def _require_no_processor_options(config: Config) -> None:
    if config.processor_kwargs:
        raise UserError(
            "processor_kwargs is for images, and the model is shown none. Remove it, or name "
            "their column with --image-column."
        )


def _folder_of(source: Any) -> Path:
    """Where relative paths start."""
    if not (isinstance(source, str | os.PathLike) and os.path.exists(source)):
        return Path.cwd()
    path = Path(source).absolute()
    return path if path.is_dir() else path.parent if path.is_file() else Path.cwd()  # or a pipe


def _reads_images(model: Any, config: Config) -> bool:
    from grpo.models.families import reads_images
    from grpo.models.hub import Source

    if isinstance(model, str):
        return reads_images(Source(model, config.trust_remote_code).base().config())
    return reads_images(getattr(model, "config", None))


def _require_supported(config: Config) -> None:
    if config.shard:
        raise UserError("Images cannot be combined with --shard. Leave it out, or use --lora-rank.")
