"""The settings of a run. Each field is a flag of `grpo train` and a key of its TOML file."""

import tomllib
from pathlib import Path
from typing import Any, Literal

import tomli_w
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from grpo.errors import UserError

Precision = Literal["auto", "float32", "bfloat16"]
Device = Literal["auto", "cpu", "cuda", "mps"]

# Defaults that change when there is no `data`, and so the run trains on the built-in sums.
BUILT_IN_TASK = {"reward": ["number_then_stop"], "steps": 24, "max_new_tokens": 16}


class Config(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False)

    model: str = Field(
        "HuggingFaceTB/SmolLM2-135M-Instruct", description="Hub name or folder of a causal LM."
    )
    data: str | None = Field(
        None, description="JSONL file of rows to train on. Without it: built-in sums."
    )
    eval_data: str | None = Field(
        None, description="JSONL file of rows to evaluate on. Without it, some rows are held out."
    )
    prompt_column: str = Field("prompt", description="The column with text or chat messages.")
    chat: bool = Field(
        True, description="Put text prompts in the model's chat template, if it has one."
    )
    reward: list[str] = Field(
        ["number"],
        min_length=1,
        description="number, number_then_stop or FILE.py:NAME. Repeat it to add rewards up.",
    )
    out: str | None = Field(None, description="The run directory. Without it: runs/DATE-TIME.")
    steps: int = Field(100, ge=1, description="Batches to sample and learn from.")
    prompts_per_step: int = Field(4, ge=1, le=65_536, description="Prompts in each batch.")
    group_size: int = Field(8, le=4_096, description="Answers sampled for each prompt.")
    max_new_tokens: int = Field(256, ge=1, le=262_144, description="Answers are cut off here.")
    temperature: float = Field(1.0, ge=1e-3, le=1e3, description="Sampling temperature.")
    seed: int = Field(0, ge=0, lt=2**32, description="Decides the prompts' order and the samples.")
    beta: float = Field(0.04, ge=0, description="Weight of the KL penalty. 0 needs no reference.")
    lr: float = Field(5e-6, ge=0, description="AdamW's learning rate, which stays constant.")
    updates_per_batch: int = Field(1, ge=1, description="Optimiser steps on each sampled batch.")
    precision: Precision = Field("auto", description="Of the matrix work. Weights stay float32.")
    device: Device = Field("auto", description="auto takes CUDA, else MPS, else the CPU.")

    @field_validator("group_size")
    @classmethod
    def _needs_rivals(cls, size: int) -> int:
        if size < 2:
            raise ValueError("use 2 or more, since an answer needs others to be compared against")
        return size

    @field_validator("reward", mode="before")
    @classmethod
    def _one_or_many(cls, reward: object) -> object:
        return [reward] if isinstance(reward, str) else reward

    @field_validator("model", "data", "eval_data", "out")
    @classmethod
    def _expand_home(cls, name: str | None) -> str | None:
        if name == "":
            raise ValueError("give a name, or leave the setting out")
        return str(Path(name).expanduser()) if name and name.startswith("~/") else name

    def to_toml(self) -> str:
        return tomli_w.dumps(self.model_dump(exclude_none=True))


def resolve(flags: dict[str, Any], file: Path | None = None) -> Config:
    """A flag wins over the file, and the file over the defaults."""
    settings = (_read_toml(file) if file else {}) | flags
    try:
        return Config(**(settings if "data" in settings else BUILT_IN_TASK | settings))
    except ValidationError as error:
        problems = []
        for fault in error.errors():
            key = str(fault["loc"][0])
            place = flag(key) if key in flags else f"{key} in {file}"
            if fault["type"] == "extra_forbidden":
                problems.append(f"{place} is no setting. Use: {', '.join(Config.model_fields)}.")
            else:
                reason = fault["msg"].removeprefix("Value error, ").replace("Input should", "must")
                problems.append(f"{place} is {fault['input']!r}: {reason}.")
        raise UserError("\n".join(problems)) from None


def flag(key: str) -> str:
    return "--" + key.replace("_", "-")


def _read_toml(file: Path) -> dict[str, Any]:
    try:
        table = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UserError(f"Cannot read --config {file}: {error.strerror}. Check the path.") from None
    except ValueError as error:
        raise UserError(f"{file} must be TOML, saved as UTF-8: {error}.") from None
    settings = {key.replace("-", "_"): value for key, value in table.items()}
    if len(settings) < len(table):
        raise UserError(f"{file} sets one key twice, with - and with _. Remove one of the two.")
    return settings
