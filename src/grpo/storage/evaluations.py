"""The folder that `grpo eval --out` writes. It has a format of its own, apart from a run's.

The names here are stored, so they never change. A new field needs a default.
"""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from grpo.config.settings import Config
from grpo.errors import UserError, WriteError
from grpo.records import Group
from grpo.storage.files import new_folder
from grpo.storage.log import held_out_samples, json_lines
from grpo.storage.parsing import read_json, validated
from grpo.storage.schema import CONFIG, SAMPLES, Count, Measure, Sample, Scoring

EVALUATION_FORMAT = 1
EVALUATION = "evaluation.json"  # a SavedEvaluation, beside CONFIG and SAMPLES (SavedSamples)


class _Versioned(BaseModel):
    format_version: Annotated[int, Field(ge=1)] = EVALUATION_FORMAT


class SavedEvaluation(_Versioned):
    grpo: str  # the release that wrote it
    reward: Measure  # of the greedy answers
    sampled_reward: Measure
    pass_at_k: dict[int, float]
    pass_reward: Measure  # if it was given
    rows: Count
    group_size: Count
    held_out: str  # a hash of all the rows, as in a run's checkpoint
    scoring: Scoring
    not_held_out: list[str] = []  # as in the Fork of the branch whose rows these are


class SavedSample(Sample):
    decoding: Literal["greedy", "sampled"]
    row_hash: str  # these two are as in a HeldOutSample
    ids_hash: str


def free_folder(out: str) -> Path:
    """Its full path, if an evaluation can be saved there. It makes nothing."""
    folder = Path(os.path.realpath(out))
    nearest = (
        next(path for path in folder.parents if os.path.lexists(path)) if folder.name else folder
    )
    if os.path.lexists(folder) and not (folder.is_dir() and not any(folder.iterdir())):
        raise UserError(
            f"{out} is not an empty folder, and an evaluation overwrites nothing. "
            "Choose another --out, or leave it out to save nothing."
        )
    if folder.is_dir() and (os.path.ismount(folder) or folder.samefile(os.curdir)):
        raise UserError(f"{out} cannot be replaced whole. Give --out a new folder inside it.")
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise UserError(f"{nearest} is not a folder that can be written. Choose another --out.")
    return folder


def write_evaluation(
    folder: Path,
    scores: SavedEvaluation,
    config: Config,
    greedy: Sequence[Group],
    sampled: Sequence[Group],
) -> None:
    samples = held_out_samples(greedy, decoding="greedy")
    samples += held_out_samples(sampled, decoding="sampled")
    try:
        with new_folder(folder) as draft:
            (draft / CONFIG).write_bytes(config.to_toml().encode("utf-8", "backslashreplace"))
            (draft / SAMPLES).write_text(json_lines(samples), encoding="utf-8")
            (draft / EVALUATION).write_text(json_lines([scores.model_dump()]), encoding="utf-8")
    except WriteError as error:
        raise error.with_fix("Check the free space, or choose another --out.") from None


def read_evaluation(folder: Path) -> SavedEvaluation:
    content = read_json(path := folder / EVALUATION)
    if (version := validated(path, _Versioned, content).format_version) > EVALUATION_FORMAT:
        raise UserError(
            f"{folder} has format {version}, and this grpo reads evaluations up to format "
            f"{EVALUATION_FORMAT}. Upgrade grpo."
        )
    return validated(path, SavedEvaluation, content)
