"""The settings of a run. Each field is a key of the TOML file and, unless a table, a flag."""

import json
import math
import os
import re
import tomllib
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Self
from urllib.parse import urlsplit

import tomli_w
from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator

from grpo.config.names import PYTHON_OBJECT as PYTHON_OBJECT
from grpo.config.names import SPELLED, meant_by
from grpo.config.names import flag as flag
from grpo.config.trl import is_recipe, read_recipe
from grpo.core.objective import Objective
from grpo.core.settings import PRESETS
from grpo.errors import UserError

Precision = Literal["auto", "float32", "bfloat16"]
BasePrecision = Literal["auto", "float32", "bfloat16", "nf4"]
Device = Literal["auto", "cpu", "cuda", "mps"]

RUN_CONFIG = "config.toml"  # in a run directory, where --resume finds its settings
NO_IMAGES = "none"  # as --image-column
JUDGE, JUDGE_KEY = "judge", "JUDGE_API_KEY"  # the reward; the environment variable with its key
GYM = "reasoning-gym"  # a source of rows, before a colon; and the reward for those
MAX_RUBRIC = 100_000  # characters
_LIKE_A_PATH = re.compile(r"[!-~]*[/\\][!-~]*|(\S+ ){0,2}\S+\.(txt|md)|\S+\.[a-z]{2,4}")
FULL_LR, LORA_LR = 5e-6, 5e-5
FIRST_LR_FACTOR = 3  # the default rate falls from this many times FULL_LR
WARM_START_LR_FACTOR = 4
# Defaults that change when there is no `data`, and so the run trains on the built-in sums.
BUILT_IN_TASK = {
    "reward": ["number_then_stop"],
    "steps": 24,
    "max_new_tokens": 16,
    "eval_every": 12,
}
TABLES = ("objective", "chat_template_kwargs", "processor_kwargs")
NO_FLAG = (*TABLES, "objective_class")
SEVERAL_WORDS = ("adam_betas", "lora_targets")  # given as "a b" or "a,b", or by repeating the flag
REPEATABLE = (
    *("reward", "reward_weight", "eval_reward", "tools", "stop", "log_to", "eval_by"),
    *("engine_url", "engine_arg"),
)
FOR_VLLM = ("engine_url", "engine_arg", "engine_dir", "engine_timeout", "max_staleness")
FOR_JUDGE = (
    *("judge_url", "judge_model", "judge_rubric"),
    *("judge_concurrency", "judge_rate", "judge_timeout"),
)
# Beside users' code, the judge and the rows: what a held-out score depends on.
SCORING = ("answer_column", "failure_reward")
LIMITS = ("max_new_tokens", "stop", "max_turns", "tool_timeout")
PROMPTING = ("system_prompt", "chat", "chat_template", "chat_template_kwargs", "processor_kwargs")
JUDGE_CODE = ("judge_model", "judge_rubric")
# For an engine whose probabilities are not the learner's: truncated importance sampling.
VLLM_CORRECTION = {"correction": "token_truncate", "correction_max": 2.0}
ONE_COMMAND = ("resume", "from_", "restart_schedule")  # they describe no run, and are never stored
# Settings that would have no effect without another.
NEEDS = {
    "lora_alpha": "lora_rank",
    "lora_targets": "lora_rank",
    "warm_start_steps": "warm_start_column",
    "warm_start_lr": "warm_start_column",
    "patience": "eval_every",
}
# Fields of `Objective` that are also settings, under these names.
OWN_SETTINGS = {"beta": "beta", "reward_weights": "reward_weight"}


class Config(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False)

    model: str = Field(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        description="Hub name or folder of a causal LM or of a LoRA adapter.",
    )
    trust_remote_code: bool = Field(False, description="Run Python code that comes with the model.")
    data: str | None = Field(
        None,
        description=f"A JSONL, CSV or Parquet file, hf:NAME or {GYM}:TASK. Without it: sums.",
    )
    eval_data: str | None = Field(
        None, description="Rows to evaluate on. Without it, some rows are held out."
    )
    prompt_column: str = Field("prompt", description="The column with text or chat messages.")
    answer_column: str = Field(
        "answer", description="Where built-in rewards find the answer. A.B reaches into a column."
    )
    image_column: str | None = Field(
        None, description=f"The column with images, or {NO_IMAGES}. Without it: image, or images."
    )
    chat: bool = Field(
        True, description="Put text prompts in the model's chat template, if it has one."
    )
    system_prompt: str | None = Field(None, description="Text to put before every prompt.")
    chat_template: str | None = Field(None, description="Jinja text, in place of the model's.")
    reward: list[str] = Field(
        ["number"],
        description="FILE.py:NAME, or a built-in such as number, exact or judge. Repeatable.",
    )
    reward_weight: list[float] = Field([], description="One for each --reward. Without it: 1.")
    eval_reward: list[str] = Field(
        [], description="Rewards for the held-out rows, in place of --reward. Repeatable."
    )
    failure_reward: float | None = Field(
        None, description="For an episode that fails after a reply. Without it: last in its group."
    )
    reward_retries: int | None = Field(
        None,
        ge=0,
        le=100,
        description="Retry a reward that raises, then leave it unscored. Without it: stop the run.",
    )
    judge_url: str | None = Field(
        None, description=f"For --reward judge: an OpenAI-style address. Its key: {JUDGE_KEY}."
    )
    judge_model: str | None = Field(None, description="The judge's name at that address.")
    judge_rubric: str | None = Field(
        None, description="What makes an answer good: text, or a file that holds it."
    )
    judge_concurrency: int = Field(8, ge=1, le=512, description="Requests to the judge at a time.")
    judge_rate: float | None = Field(
        None, ge=0.1, le=1e9, description="The most requests to the judge in a minute."
    )
    judge_timeout: float = Field(120.0, gt=0, le=1e6, description="Seconds for the judge's reply.")
    tools: list[str] = Field([], description="FILE.py:NAME of a function to call. Repeatable.")
    mcp: str | None = Field(None, description="A JSON file of MCP servers, whose tools to offer.")
    environment: str | None = Field(
        None, description="FILE.py:NAME of a class with reset, and tools or step; or openenv:URL."
    )
    agent: str | None = Field(
        None, description="FILE.py:NAME of a function that plays an episode through OpenAI's API."
    )
    max_turns: int = Field(8, ge=1, le=1_000, description="Calls of the model in an episode.")
    tool_timeout: float = Field(60.0, gt=0, le=1e6, description="Seconds for one tool call.")
    tool_isolation: Literal["auto", "process", "thread"] = Field(
        "auto", description="Where each episode's tools run. auto: a process on Linux."
    )
    out: str | None = Field(None, description="The run directory. Without it: runs/DATE-TIME.")
    steps: int = Field(100, ge=1, description="Batches to sample and learn from.")
    epochs: float | None = Field(
        None, gt=0, le=1e6, description="Passes over the data, in place of --steps."
    )
    shuffle: bool = Field(True, description="Take the rows in a new order in each epoch.")
    prompts_per_step: int = Field(4, ge=1, le=65_536, description="Prompts in each batch.")
    group_size: int = Field(8, ge=1, le=4_096, description="Answers sampled for each prompt.")
    subset_size: int | None = Field(
        None, ge=2, description="Train on this many of a group: those whose rewards differ most."
    )
    max_new_tokens: int = Field(256, ge=1, le=262_144, description="A turn is truncated here.")
    stop: list[str] = Field([], description="A string that ends an answer. Repeatable.")
    temperature: float = Field(1.0, ge=1e-3, le=1e3, description="Sampling temperature.")
    top_p: float = Field(1.0, gt=0, le=1, description="Sample within this share of probability.")
    top_k: int = Field(0, ge=0, description="Sample among this many tokens. 0: all.")
    seed: int = Field(0, ge=0, lt=2**32, description="Decides the prompts' order and the samples.")
    method: str = Field("grpo", description=f"One of {', '.join(PRESETS)}.")
    beta: float | None = Field(
        None, ge=0, description="Weight of the KL penalty. Without it: the method's, 0.04 for grpo."
    )
    lr: float | None = Field(
        None,
        ge=0,
        description=f"AdamW's peak rate. Without it: from {FIRST_LR_FACTOR * FULL_LR:g} down to "
        f"{FULL_LR:g}, or {LORA_LR:g} for LoRA, and lower if an update would "
        "change the model too much.",
    )
    lr_schedule: Literal["constant", "linear", "cosine"] = Field(
        "constant", description="How the rate falls after the warm-up."
    )
    warmup_steps: float = Field(
        0.0, ge=0, le=1e9, description="The rate rises from 0 over these. Below 1: a share of all."
    )
    min_lr_share: float = Field(0.0, ge=0, le=1, description="Of --lr, where a schedule ends.")
    weight_decay: float = Field(0.0, ge=0, description="AdamW's. Not for biases and norms.")
    max_grad_norm: float = Field(1.0, ge=0, description="Clip the gradient to this. 0: never.")
    adam_betas: list[float] = Field([0.9, 0.999], description="AdamW's two decay rates.")
    adam_epsilon: float = Field(1e-8, gt=0, description="AdamW's epsilon.")
    updates_per_batch: int = Field(1, ge=1, description="Passes over each sampled batch.")
    mini_batches: int = Field(1, ge=1, description="Optimiser steps in a pass, on whole groups.")
    advantage_fn: str | None = Field(
        None, description="FILE.py:NAME of a function from (P, G) rewards to advantages."
    )
    loss_fn: str | None = Field(
        None, description="FILE.py:NAME of f(logp, old_logp, ref_logp, advantages, mask)."
    )
    warm_start_column: str | None = Field(
        None, description="First learn the demonstrations in this column, supervised."
    )
    warm_start_steps: int | None = Field(
        None, ge=1, description="Supervised steps. Without it: one pass over the demonstrations."
    )
    warm_start_lr: float | None = Field(
        None,
        gt=0,
        description=f"Without it: --lr, or at least {WARM_START_LR_FACTOR} times its default.",
    )
    lora_rank: int | None = Field(
        None, ge=1, le=4_096, description="Train a LoRA adapter of this rank."
    )
    lora_alpha: float | None = Field(
        None, gt=0, description="The adapter is scaled by this over its rank. Without it: 32."
    )
    lora_targets: list[str] = Field(
        [], description="Layers to adapt, such as q_proj,v_proj. Without it: all linear ones."
    )
    base_precision: BasePrecision = Field(
        "auto", description="How the frozen weights under an adapter are stored."
    )
    gradient_checkpointing: bool | None = Field(
        None, description="Recompute layers to save memory. Without it: if a pass needs it."
    )
    memory_budget: float | None = Field(
        None, ge=1e-6, le=1e6, description="GB for a pass, and for sampling. Without it: what fits."
    )
    shard: bool = Field(False, description="Under torchrun, split the weights over the processes.")
    engine: Literal["local", "vllm"] = Field(
        "local", description="What samples. vllm starts a server, watches it and stops it."
    )
    engine_url: list[str] = Field([], description="A vLLM server that is running. Repeatable.")
    engine_arg: list[str] = Field(
        [], description="For `vllm serve`, as in --engine-arg=--enforce-eager. Repeatable."
    )
    engine_dir: str | None = Field(
        None, description="A folder for weights, which the servers can read. Without it: --out."
    )
    engine_timeout: float = Field(
        900.0, gt=0, le=1e6, description="Seconds to wait for a server to start or come back."
    )
    max_staleness: int = Field(
        0, ge=0, le=64, description="With vLLM, sampling may run this many steps ahead."
    )
    precision: Precision = Field("auto", description="Of the matrix work.")
    device: Device = Field("auto", description="auto takes CUDA, or else the CPU.")
    eval_every: int = Field(25, ge=0, description="Steps between evaluations. 0: only at the ends.")
    eval_by: list[str] = Field([], description="Give results for each value of this column.")
    keep_best: bool = Field(False, description="Keep the best evaluated model in best/.")
    patience: int | None = Field(
        None, ge=1, description="Stop after this many evaluations with no gain."
    )
    save_every: int = Field(25, ge=0, description="Steps between checkpoints. 0: only at a stop.")
    keep_checkpoints: int = Field(1, ge=1, description="How many of the latest to keep.")
    log_to: list[str] = Field([], description="tensorboard, wandb, mlflow or trackio. Repeatable.")
    resume: bool = Field(False, description="Continue the run in --out, with its own settings.")
    from_: str | None = Field(
        None, description="RUN or RUN@STEP: branch from its checkpoint. Settings may change."
    )
    restart_schedule: bool = Field(
        False, description="With --resume or --from: warm up and fall again, over the steps left."
    )
    chat_template_kwargs: dict[str, Any] = Field({}, description="Options for the chat template.")
    processor_kwargs: dict[str, Any] = Field({}, description="Options for the image processor.")
    objective: dict[str, Any] = Field({}, description="Changes to the method's axes.")
    objective_class: Literal["<Python object>"] | None = None  # a subclass with code of its own

    @field_validator(*SEVERAL_WORDS, mode="before")
    @classmethod
    def _split_words(cls, value: object, about: ValidationInfo) -> object:
        given = [value] if isinstance(value, str) else value
        if not (isinstance(given, list) and all(isinstance(each, str) for each in given)):
            return value
        words = " ".join(given).replace(",", " ").split()
        if given and not words:
            raise ValueError("give a value, or leave the setting out")
        return list(map(float, words)) if about.field_name == "adam_betas" else words

    @field_validator("adam_betas")
    @classmethod
    def _two_rates(cls, betas: list[float]) -> list[float]:
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError("give two numbers from 0 to below 1, such as 0.9,0.95")
        return betas

    @field_validator(*REPEATABLE, mode="before")
    @classmethod
    def _one_or_many(cls, value: object) -> object:
        return [value] if isinstance(value, str | float | int) else value

    @field_validator("chat_template_kwargs", "processor_kwargs")
    @classmethod
    def _storable(cls, options: dict[str, Any]) -> dict[str, Any]:
        try:
            json.dumps(options), tomli_w.dumps(options)
        except TypeError:
            raise ValueError("use only text, numbers, true, false, lists and tables") from None
        return options

    @field_validator("engine_url")
    @classmethod
    def _server_roots(cls, urls: list[str]) -> list[str]:
        for parts in map(urlsplit, urls):
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
                raise ValueError("give an address such as http://localhost:8000")
            if "@" in parts.netloc or parts.query or parts.fragment:
                raise ValueError(
                    "give only the address, which is stored. Put a key in VLLM_API_KEY"
                )
        return list(dict.fromkeys(url.rstrip("/").removesuffix("/v1") for url in urls))

    @field_validator("judge_url")
    @classmethod
    def _judge_root(cls, url: str | None) -> str | None:
        if url is None:
            return None
        parts = urlsplit(url := url.strip())
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("give an address such as http://localhost:8000/v1")
        if "@" in parts.netloc or "?" in url or "#" in url:
            raise ValueError(f"give only the address, which is stored. Put a key in {JUDGE_KEY}")
        root = url.rstrip("/").removesuffix("/chat/completions")
        return root if parts.path.strip("/") else f"{root}/v1"

    @field_validator("judge_rubric")
    @classmethod
    def _rubric_text(cls, rubric: str | None) -> str | None:
        """A file's text is stored, so that the run says what it was judged by."""
        if rubric is None:
            return None
        if os.path.isfile(path := os.path.expanduser(rubric)):
            try:
                with open(path, encoding="utf-8-sig") as file:
                    rubric = file.read(MAX_RUBRIC + 1)
            except (OSError, ValueError):
                raise ValueError("the file must be readable, and text saved as UTF-8") from None
        elif len(rubric) < 300 and _LIKE_A_PATH.fullmatch(rubric):
            raise ValueError("there is no such file. Check the path, or give the text itself")
        if not rubric.strip() or len(rubric) > MAX_RUBRIC or "\0" in rubric:
            raise ValueError(f"give text of 1 to {MAX_RUBRIC:,} characters, in UTF-8")
        return rubric.strip()

    @field_validator("method")
    @classmethod
    def _known_method(cls, method: str) -> str:
        if method not in PRESETS:
            raise ValueError(f"use one of {', '.join(PRESETS)}")
        return method

    @field_validator(
        *("model", "data", "eval_data", "out", "chat_template", "warm_start_column"),
        *("image_column", "engine_dir", "mcp", "judge_model", "from_"),
    )
    @classmethod
    def _expand_home(cls, name: str | None) -> str | None:
        if name == "":
            raise ValueError("give a name, or leave the setting out")
        return str(Path(name).expanduser()) if name and name.startswith("~/") else name

    @property
    def has_episodes(self) -> bool:
        """Of several turns."""
        return bool(self.tools or self.mcp or self.environment or self.agent)

    @property
    def begins_branch(self) -> bool:
        """With --resume too, it is the command of a branch that has begun."""
        return bool(self.from_) and not self.resume

    @property
    def has_judge(self) -> bool:
        return JUDGE in self.reward + self.eval_reward

    def make_objective(self) -> Objective:
        changes = self.objective | {"reward_weights": self.reward_weight}
        if self.engine == "vllm" and "correction" not in changes:
            changes = VLLM_CORRECTION | changes
        changes |= {} if self.beta is None else {"beta": self.beta}
        try:
            objective = Objective.preset(self.method, **changes)
        except ValueError as error:
            raise UserError(f"In the objective of --method {self.method}: {error}.") from None
        if objective.advantage == "external" and not (self.advantage_fn or self.objective_class):
            raise UserError("Training needs an advantage other than 'external', such as group_std.")
        used = objective.aggregation, objective.kl_aggregation, objective.entropy_aggregation
        if "constant" in used and objective.length_constant is None:
            return replace(objective, length_constant=self.max_sampled_tokens)
        return objective

    @property
    def trained_group_size(self) -> int:
        return self.subset_size or self.group_size

    @property
    def max_sampled_tokens(self) -> int:
        """In one episode."""
        return self.max_new_tokens * (self.max_turns if self.has_episodes else 1)

    def for_rows(self, count: int, step: int = 0, cursor: int = 0) -> Self:
        """With `epochs` as the steps that they make on this many training rows.

        `cursor` of them have been taken at `step`.
        """
        if self.epochs is None:
            return self
        steps = step + math.ceil(round((self.epochs * count - cursor) / self.prompts_per_step, 9))
        return self.model_copy(update={"steps": max(1, steps), "epochs": None})

    def stored(self) -> dict[str, Any]:
        """The settings that describe the run."""
        left_out = {*ONE_COMMAND, "steps"} if self.epochs else {*ONE_COMMAND}
        return self.model_dump(exclude_none=True, exclude=left_out)

    def to_toml(self) -> str:
        return f"# {self.make_objective()!r}\n{tomli_w.dumps(self.stored())}"


def resolve(flags: dict[str, Any], file: Path | None = None) -> Config:
    """A flag wins over the file, that over an earlier run's settings, and those over defaults."""
    flags = _lift_own_settings(flags)
    settings = _overlaid(_read_file(file, flags) if file else {}, flags)
    if settings.get("resume") is True:
        if not isinstance(settings.get("out"), str):
            raise UserError("--resume needs --out, the folder of the run to continue.")
        settings = _overlaid(
            _stored_settings(Path(settings["out"]).expanduser(), settings), settings
        )
    elif isinstance(settings.get("from_"), str) and settings["from_"]:
        settings = _overlaid(_inherited(run_and_step(settings["from_"])[0], settings), settings)
    try:
        engine: dict[str, Any] = {"engine": "vllm"} if settings.get("engine_url") else {}
        config = Config(**_other_defaults(settings) | engine | settings)
    except ValidationError as error:
        problems = []
        for found in error.errors():
            key = str(found["loc"][0])
            source = flag(key) if key in flags else f"{key} in {file or RUN_CONFIG}"
            if found["type"] == "extra_forbidden":
                problems.append(f"{source} {_what_instead(key, flag if key in flags else str)}.")
            else:
                reason = found["msg"].removeprefix("Value error, ").replace("Input should", "must")
                value = "refused" if key == "judge_url" else f"{found['input']!r:.2000}"  # a key?
                problems.append(f"{source} is {value}: {reason}.")
        raise UserError("\n".join(problems)) from None
    _require_consistent_episodes(config)
    _require_effect(config)
    _require_consistent_engine(config)
    if config.reward_weight and len(config.reward_weight) != len(config.reward):
        raise UserError(
            f"There are {len(config.reward)} of --reward and {len(config.reward_weight)} of "
            "--reward-weight. Give one weight for each reward, in the same order."
        )
    return config.model_copy(update={"beta": config.make_objective().beta})


def run_and_step(name: str) -> tuple[Path, str | None]:
    """Split RUN@STEP, unless all of it names a run. The path of a checkpoint means the same."""
    path, (run, at, step) = Path(name).expanduser(), name.rpartition("@")
    if path.parent.name == "checkpoint" and path.name.startswith("step-"):
        return path.parents[1], path.name.removeprefix("step-")
    if not at or os.sep in step or os.path.isfile(path / RUN_CONFIG):
        return path, None
    return Path(run).expanduser(), step


def _overlaid(below: dict[str, Any], above: dict[str, Any]) -> dict[str, Any]:
    """`steps` and `epochs` say the same thing, so either one replaces both. So too for engines."""
    lengths = {"steps", "epochs"}
    if lengths <= above.keys() or lengths <= below.keys():
        raise UserError("--epochs takes the place of --steps. Give only one of the two.")
    replaced = lengths if lengths & above.keys() else set()
    if above.get("engine_url"):
        replaced |= {"engine", "engine_arg"}
    elif "engine" in above:
        replaced |= set(FOR_VLLM) if above["engine"] == "local" else {"engine_url"}
    if _names_judge(below) and not _names_judge(below | above):
        replaced |= set(FOR_JUDGE)
    return {key: value for key, value in below.items() if key not in replaced} | above


def _names_judge(settings: dict[str, Any]) -> bool:
    given = [settings.get(key) for key in ("reward", "eval_reward")]
    return any(JUDGE in (each if isinstance(each, list) else [each]) for each in given)


def _require_effect(config: Config) -> None:
    for key, needed in NEEDS.items():
        if getattr(config, key) and not getattr(config, needed):
            raise UserError(f"{flag(key)} needs {flag(needed)}. Set that too, or leave it out.")
    if config.restart_schedule and not (config.resume or config.from_):
        raise UserError("--restart-schedule needs --resume or --from. Set one, or leave it out.")
    if config.failure_reward is not None and not (
        config.has_episodes or config.reward_retries is not None
    ):
        raise UserError(
            "--failure-reward needs --agent, --environment, --tool, --mcp or --reward-retries: "
            "without them no episode can fail. Leave it out."
        )
    for key in () if config.has_judge else FOR_JUDGE:
        if getattr(config, key) != Config.model_fields[key].default:
            raise UserError(f"{flag(key)} needs --reward judge. Add that, or leave it out.")
    if config.min_lr_share and config.lr_schedule == "constant":
        raise UserError("--min-lr-share needs --lr-schedule linear or cosine. Set one.")
    if config.mini_batches > config.prompts_per_step:
        raise UserError(
            f"--mini-batches {config.mini_batches} cannot each have a whole group, with "
            f"--prompts-per-step {config.prompts_per_step}. Lower the first or raise the second."
        )


def _require_consistent_engine(config: Config) -> None:
    for key in FOR_VLLM if config.engine == "local" else ():
        if getattr(config, key) != Config.model_fields[key].default:
            raise UserError(
                f"{flag(key)} is for vLLM: the local engine samples with the learner's own model. "
                "Pass --engine vllm, or leave it out."
            )
    if config.engine_url and config.engine_arg:
        raise UserError("--engine-arg is for a server that the run starts. Leave out --engine-url.")
    for word in config.engine_arg:
        if (name := re.split("[= ]", word)[0]) in ("--host", "--port", "--uds", "--api-key"):
            raise UserError(f"--engine-arg has {name}, which the run sets itself. Leave it out.")


def _other_defaults(settings: dict[str, Any]) -> dict[str, Any]:
    if settings.get("agent") or settings.get("environment"):
        return {"reward": []}  # they may have their own, which is known once they are loaded
    if is_generated(settings.get("data")):
        return {"reward": [GYM]}
    has_tools = settings.get("tools") or settings.get("mcp")
    defaults = {} if "data" in settings or has_tools else BUILT_IN_TASK
    if is_generated(settings.get("eval_data")) and "reward" not in settings:
        length = {"max_new_tokens": Config.model_fields["max_new_tokens"].default}
        return defaults | length | {"eval_reward": [GYM]}
    return defaults


def setting_name(key: str) -> str:
    """For a message. A table has no flag."""
    return key if key in TABLES else flag(key)


def is_generated(source: object) -> bool:
    return isinstance(source, str) and source.startswith(f"{GYM}:")


def _require_consistent_episodes(config: Config) -> None:
    if config.agent and (config.tools or config.mcp or config.environment):
        raise UserError("An --agent runs its own tools. Leave out --tool, --mcp and --environment.")
    if not (config.reward or config.agent or config.environment):
        raise UserError("The list of rewards is empty. Give a --reward.")
    for key in () if config.has_episodes else ("max_turns", "tool_timeout", "tool_isolation"):
        if getattr(config, key) != Config.model_fields[key].default:
            raise UserError(
                f"{flag(key)} needs --tool, --mcp, --environment or --agent. Leave it out."
            )


def left_over(flags: dict[str, Any], file: Path) -> list[str]:
    """Warnings of values in the file that will not do what they were meant to."""
    if is_recipe(file):
        return read_recipe(file, flags)[1]
    flags, stored = _lift_own_settings(flags), {"method": "grpo"} | _read_toml(file)
    usual = {"beta": Objective.preset(flags.get("method", "grpo")).beta, "lr": LORA_LR}
    return [
        f"{flag(choice)} differs from {file}, but {key} is still that file's {stored[key]}. "
        f"For the usual value, pass {flag(key)} {usual[key]:g}."
        for choice, key in (("method", "beta"), ("lora_rank", "lr"))
        if choice in flags and flags[choice] != stored.get(choice)
        if key not in flags and stored.get(key, usual[key]) != usual[key]
    ]


def _what_instead(key: str, spell: Callable[[str], str]) -> str:
    """The rest of a sentence about a setting that does not exist."""
    if key in Objective.__dataclass_fields__ and key not in OWN_SETTINGS:
        return "belongs in the objective: the table [objective], or objective={...} in Python"
    if key == "callbacks":
        return "takes functions, so it is for Python only"
    if key.endswith(("api_key", "judge_key")):
        return f"is no setting, since settings are stored. Put a judge's key in {JUDGE_KEY}"
    if meant := meant_by(key, Config.model_fields):
        return f"is no setting. Use {spell(meant)}"
    return f"is no setting. Use one of {', '.join(map(spell, Config.model_fields))}"


def _stored_settings(folder: Path, given: Collection[str]) -> dict[str, Any]:
    """Of a run to resume. If they are lost, the defaults must not quietly take their place."""
    file = folder / RUN_CONFIG
    stored = _toml_if_readable(file)
    repeated = {"model", "data", "reward"} & set(given)
    is_run = any(folder.glob("*.json"))  # if not, claiming the folder gives the better message
    if is_run and not (_is_whole(stored) or repeated):
        raise UserError(
            f"{file} is missing or damaged, so the run's settings are unknown. "
            "Repeat the command that began it, with its --model, and add --resume."
        )
    return stored


def _inherited(parent: Path, given: dict[str, Any]) -> dict[str, Any]:
    """The settings that a branch begins with."""
    stored = _toml_if_readable(parent / RUN_CONFIG)
    if any(parent.glob("*.json")) and (parent / "checkpoint").is_dir() and not _is_whole(stored):
        raise UserError(
            f"{parent / RUN_CONFIG} is missing or damaged, so the settings for --from are unknown. "
            "Restore it, or repeat the command that began that run with --resume."
        )
    stored.pop("out", None)
    if "reward" in given and _names(given["reward"]) != _names(stored.get("reward")):
        stored.pop("reward_weight", None)  # they belong to the parent's rewards
    return stored


def _names(specs: object) -> list[str]:
    """Of rewards, wherever their files lie."""
    each = specs if isinstance(specs, list | tuple) else [specs]
    return [os.path.basename(str(spec)) for spec in each]


def _toml_if_readable(file: Path) -> dict[str, Any]:
    try:
        return _read_toml(file)
    except UserError:
        return {}


def _is_whole(stored: dict[str, Any]) -> bool:
    return "device" in stored and bool({"steps", "epochs"} & stored.keys())


def with_own_names(settings: dict[str, Any]) -> dict[str, Any]:
    """For the settings that are given as their flags are spelled."""
    for word, key in SPELLED.items():
        if word in settings and key in settings:
            raise UserError(f"{word} and {key} are the same setting. Give only one of the two.")
    return {SPELLED.get(key, key): value for key, value in settings.items()}


def _lift_own_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Move beta and the reward weights out of the objective's table, so each has one place."""
    settings = with_own_names(settings)
    if not isinstance(table := settings.get("objective"), dict):
        return settings
    rest = {key: value for key, value in table.items() if key not in OWN_SETTINGS}
    lifted = {name: table[key] for key, name in OWN_SETTINGS.items() if key in table}
    if twice := [name for name in lifted if settings.get(name, lifted[name]) != lifted[name]]:
        raise UserError(f"{twice[0]} is set twice, once in the objective. Remove one of the two.")
    return settings | lifted | {"objective": rest}


def _read_file(file: Path, flags: Collection[str]) -> dict[str, Any]:
    return read_recipe(file, flags)[0] if is_recipe(file) else _read_toml(file)


def _read_toml(file: Path) -> dict[str, Any]:
    try:
        table = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UserError(f"Cannot read --config {file}: {error.strerror}. Check the path.") from None
    except ValueError as error:
        raise UserError(f"{file} must be TOML, saved as UTF-8: {error}.") from None
    return _lift_own_settings(_with_underscores(table, file))


def _with_underscores(table: dict[str, Any], file: Path) -> dict[str, Any]:
    settings = {key.replace("-", "_"): value for key, value in table.items()}
    for key in TABLES:  # and no deeper: the value of a template's option is the user's data
        if isinstance(settings.get(key), dict):
            settings[key] = _with_underscores(settings[key], file)
    if len(settings) < len(table):
        raise UserError(f"{file} sets one key twice, with - and with _. Remove one of the two.")
    return settings
