"""What the user asked for. All of it is checked before torch is imported, which takes seconds."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from grpo.config.settings import (
    GYM,
    JUDGE,
    NO_FLAG,
    PYTHON_OBJECT,
    Config,
    flag,
    is_generated,
    left_over,
    resolve,
    run_and_step,
    with_own_names,
)
from grpo.core.objective import Objective
from grpo.core.settings import DEFAULTS
from grpo.data import absolute_source, hold_out, prompt_key, read_rows
from grpo.data import fingerprint as rows_hash
from grpo.data.demonstrations import read_demonstrations
from grpo.data.gym import ENTRY
from grpo.data.rows import blank_row
from grpo.data.selection import without_prompts_of
from grpo.data.sums import sum_rows
from grpo.errors import UserError
from grpo.evaluation.best import require_halves
from grpo.evaluation.comparison import require_columns
from grpo.evaluation.scoring import scoring_of, used_code
from grpo.records import Messages, Metrics, Row
from grpo.rewards.calling import Rewards, require_answer_read
from grpo.rewards.loading import MODEL, BuiltIn, absolute_spec, fingerprint, load_rewards
from grpo.rollout.harness import Harness, as_tasks
from grpo.rollout.loading import load_harness, openenv_address
from grpo.run.held_out import TrainedOn, noted_in, without_trained
from grpo.run.images import with_their_images
from grpo.storage.changes import TaskHashes
from grpo.storage.folder import last_fork
from grpo.storage.schema import CONFIG, Progress, Scoring, UsedCode
from grpo.trainer.method import Method, load_method, own_members
from grpo.utils.display import Display
from grpo.utils.imports import absolute_target, is_target, load_object
from grpo.utils.process import back_in, current_folder

TARGETS = ("environment", "agent", "advantage_fn", "loss_fn")  # each is FILE.py:NAME
SOURCES = ("model", "data", "eval_data", *TARGETS)
LISTS = ("reward", "eval_reward", "tools")  # of names and of objects
MADE_UP_ROWS = 1000  # for an environment that draws its own tasks


@dataclass(frozen=True)
class Job:
    """The settings, and the Python objects that some of them stand for."""

    config: Config
    objects: Mapping[str, Any]
    warnings: list[str]
    # Where its relative paths start, whatever users' code later does with os.chdir.
    folder: str | None = field(default_factory=current_folder)
    given: Mapping[str, Any] = field(default_factory=dict)  # the settings as the user wrote them

    def source(self, key: str) -> Any:
        """A setting's object if there is one, and otherwise its value."""
        value = self.objects.get(key, getattr(self.config, key))
        named = value if key in LISTS else [value]
        if any(isinstance(name, str) and name == PYTHON_OBJECT for name in named):
            key, other = key.removesuffix("_class"), f" or as {flag(key)}" * (key not in NO_FLAG)
            raise UserError(
                f"That run's {key} was a Python object, which a file cannot hold. "
                f"Pass it again, as {key}= in Python{other}."
            )
        return value

    @property
    def callbacks(self) -> list[Callable[[Metrics], object]]:
        return list(self.objects.get("callbacks", ()))

    def continuing(self, progress: Progress | None) -> "Job":
        """A run that began before images were read has no column of them."""
        if not progress or self.config.image_column:
            return self
        stored = {"image_column": progress.origin.settings.get("image_column")}
        return replace(self, config=self.config.model_copy(update=stored))

    def for_task(self, task: "Task", epochs_from: tuple[int, int] = (0, 0)) -> "Job":
        """With its number of steps, which `epochs` leaves open until the rows are known."""
        config = self.config.for_rows(len(task.rows), *epochs_from)
        warnings = list(self.warnings)
        if config.warmup_steps >= max(1, config.steps):
            warnings.append(
                f"--warmup-steps {config.warmup_steps:g} covers all {config.steps} steps, so the "
                "rate never reaches --lr. Lower it, or train for longer."
            )
        if self.config.epochs and task.method.objective.resample_rounds:
            warnings.append(
                f"--epochs makes {config.steps} steps, and resampling takes further rows in each. "
                "So the run may pass over the data more often than that."
            )
        return replace(self, config=config, warnings=warnings)

    def portable_config(self) -> Config:
        """With every path absolute, so that it means the same from any folder."""
        with back_in(self.folder):
            return _with_absolute_paths(self.config)


@dataclass(frozen=True)
class Task:
    """A job's rows and rewards, loaded."""

    rows: list[Row]
    held_out: list[Row]
    rewards: Rewards
    eval_rewards: Rewards | None  # if the held-out rows have their own
    reward_code: dict[str, str]  # by name: a hash of the source, or "" if there is none
    scoring: Scoring
    method: Method
    demonstrations: dict[int, str | Messages]  # by the index of their row
    harness: Harness | None = None  # for episodes of several turns
    data_warnings: list[str] = field(default_factory=list)
    not_held_out: list[str] = field(default_factory=list)  # as in a Fork
    used_code: UsedCode = field(default_factory=dict)

    @property
    def harness_code(self) -> dict[str, str]:
        """As `reward_code`."""
        return self.harness.code if self.harness else {}

    def hashes(self) -> TaskHashes:
        return TaskHashes(
            rows=rows_hash(self.rows),
            held_out=rows_hash(self.held_out),
            reward_code=self.reward_code,
            harness_code=self.harness_code,
            method_code=self.method.code,
            used_code=self.used_code,
        )

    def warnings(self) -> list[str]:
        of_workers = self.harness.workers.warnings if self.harness else []
        return self.data_warnings + self._overlap() + self.method.warnings + of_workers

    def close(self) -> None:
        if self.harness:
            self.harness.close()

    def _overlap(self) -> list[str]:
        trained_on = set(map(prompt_key, self.rows))
        if overlap := [row for row in self.held_out if prompt_key(row) in trained_on]:
            return [
                f"{len(overlap)} of {len(self.held_out)} evaluation prompts are also trained on, "
                f"the first at {overlap[0].source}. A gain on them may be only memory."
            ]
        return []


def make_job(keywords: Mapping[str, Any]) -> Job:
    """From the keywords of `grpo.train`. None leaves a setting out."""
    settings = with_own_names({k: _plain(v) for k, v in keywords.items() if v is not None})
    file = settings.pop("config", None)
    objects = {k: keywords[k] for k in SOURCES if not isinstance(settings.get(k, ""), str)}
    settings |= dict.fromkeys(objects, PYTHON_OBJECT)
    if "callbacks" in settings:
        objects["callbacks"] = _checked_callbacks(settings.pop("callbacks"))
    if "tokenizer" in settings:
        objects["tokenizer"] = settings.pop("tokenizer")
    for key in settings.keys() & LISTS:
        objects[key] = given = settings[key] if isinstance(settings[key], list) else [settings[key]]
        settings[key] = [each if isinstance(each, str) else PYTHON_OBJECT for each in given]
    if isinstance(objective := settings.get("objective"), Objective):
        if own_members(objective):
            objects["objective_class"], settings["objective_class"] = objective, PYTHON_OBJECT
        if settings.setdefault("method", "grpo") != "grpo":
            raise UserError("An Objective is a whole method. Leave out method=, or pass a dict.")
        axes = {name: _plain(getattr(objective, name)) for name in DEFAULTS}
        changed = {k: value for k, value in axes.items() if value != _plain(DEFAULTS[k])}
        settings["objective"] = changed | {"beta": objective.beta}
    path = Path(file).expanduser() if file else None
    config, given = resolve(settings, path), settings | ({"config": path} if path else {})
    for key in objects.keys() & {"callbacks", "tokenizer", "objective_class"}:
        given.pop(key, None)
        given[key.removesuffix("_class")] = PYTHON_OBJECT
    given |= {k: PYTHON_OBJECT for k in LISTS if given.get(k) == [PYTHON_OBJECT]}
    return Job(config, objects, _left_over(config, settings, path), given=given)


def _left_over(config: Config, flags: dict[str, Any], file: Path | None) -> list[str]:
    """Warnings of what a file of settings, or a parent's, does not do."""
    warnings = left_over(flags, file) if file else []
    if config.begins_branch and (stored := run_and_step(str(config.from_))[0] / CONFIG).is_file():
        warnings += left_over(flags, stored)
    elif file and file.name == CONFIG and not config.resume and (fork := last_fork(file.parent)):
        warnings.append(
            f"{file} has the settings of a branch, but this run starts from --model at step 0. "
            f"To repeat the branch, add --from {fork.parent}@{fork.step}"
        )
    return warnings


def training_task(
    job: Job,
    earlier_code: Mapping[str, str] | None = None,
    processes: int = 1,
    trained_on: TrainedOn | None = None,
) -> Task:
    """`earlier_code` is the `reward_code` of the run that it resumes or branches from."""
    (rows, held_out), warnings = _split(job)
    rows, held_out, moved, more = without_trained(job.config, rows, held_out, trained_on)
    if job.config.keep_best or job.config.patience:
        require_halves(held_out)
    made = {JUDGE: _working_judge(job.config, processes)} if job.config.has_judge else {}
    task = _task(job, rows, held_out, made, earlier_code)
    return replace(task, data_warnings=warnings + more, not_held_out=moved)


def evaluation_task(job: Job, whole_data: bool) -> Task:
    """Every row of `data`, or else the rows that training would hold out."""
    if job.config.from_:
        raise UserError(
            "--from is not for grpo eval, which takes a run's model/ as --model. To get that of "
            "an earlier checkpoint, and its verdict, branch from it with --steps at its step."
        )
    moved: list[str] = []
    if whole_data or job.config.eval_data is not None:
        tables, warnings = _read(job, "data" if whole_data else "eval_data", evaluates=True)
        (rows,) = _as_tasks(job, *tables)
    else:
        (others, rows), warnings = _split(job)
        if (file := job.given.get("config")) and file.name == CONFIG:  # it may be a branch's
            _, rows, moved, _ = without_trained(job.config, others, rows, noted_in(file.parent))
    task = _task(job, [], rows, {JUDGE: BuiltIn(_no_scores)})
    if JUDGE in (used := job.config.eval_reward or job.config.reward):
        reason = "The reward judge compares answers, and grpo eval has those of only one model"
        if len(used) == 1 and not (task.harness and task.harness.reward_name):
            task.close()
            raise UserError(f"{reason}. Give --eval-reward a reward that scores an answer alone.")
        warnings = [*warnings, f"{reason}, so it is left out."]
    return replace(task, data_warnings=warnings, not_held_out=moved)


def _working_judge(config: Config, processes: int) -> BuiltIn:
    from grpo.rewards.judge import Judge  # aiohttp is slow to import

    judge = Judge(config, Display().warn, processes)
    judge.try_out()
    return judge.as_built_in()


def _no_scores(completions: Sequence[object], answer: object = None) -> list[None]:
    return [None] * len(completions)


def _task(
    job: Job,
    rows: list[Row],
    held_out: list[Row],
    made: Mapping[str, BuiltIn],
    earlier_code: Mapping[str, str] | None = None,
) -> Task:
    """`made` is as in `load_rewards`."""
    config = job.config
    require_columns(held_out, config.eval_by)
    try:
        shown = read_demonstrations(rows, config.warm_start_column) if rows else {}
    except UserError:
        if earlier_code is None:
            raise
        shown = {}  # the warm start is over, so a branch's rows need no demonstrations
    if not config.has_episodes:
        return _with_rewards(job, rows, held_out, shown, None, made, earlier_code)
    harness = _harness(job, rows + held_out)
    try:
        return _with_rewards(job, rows, held_out, shown, harness, made, earlier_code)
    except BaseException:
        harness.close()
        raise


def _with_rewards(
    job: Job,
    rows: list[Row],
    held_out: list[Row],
    demonstrations: dict[int, str | Messages],
    harness: Harness | None,
    made: Mapping[str, BuiltIn],
    earlier_code: Mapping[str, str] | None,
) -> Task:
    config, own = job.config, harness.reward_name if harness else None
    with back_in(job.folder) if harness else nullcontext():  # loading it may have moved us
        usual = [GYM] if is_generated(config.data) else Config.model_fields["reward"].default
        eval_specs = replace(job, config=job.portable_config()).source("eval_reward")
        is_used = rows or not eval_specs
        specs = (job.source("reward") or ([] if own else usual)) if is_used else []
        functions = load_rewards(specs, made)
        eval_functions = load_rewards(eval_specs, made)
    if own in functions | eval_functions:
        raise UserError(f"The name {own} is taken by the {own}'s own reward. Rename that --reward.")
    code = dict.fromkeys(functions, "") | fingerprint(functions)
    if earlier_code and (names := _earlier_names(code, earlier_code)):
        functions = dict(zip(names, functions.values(), strict=True))
        code = dict(zip(names, code.values(), strict=True))
    make = partial(
        Rewards,
        answer_column=config.answer_column,
        retries=config.reward_retries,
        warn=Display().warn,
        with_environments=bool(config.environment),
        async_by_group=config.has_episodes,
    )
    rewards = make(functions, rows, [] if eval_functions else held_out)
    eval_rewards = make(eval_functions, held_out) if eval_functions else None
    require_answer_read(config.answer_column, rewards, eval_rewards or rewards)
    method = _method(job, len(functions), bool(own), trains=bool(rows))
    players = _players(job)
    scoring = scoring_of(eval_functions or functions, eval_specs or specs, harness, players)
    judges = {"reward": list(functions.values()), "eval_reward": list(eval_functions.values())}
    loaded = rewards, eval_rewards, code, scoring, method
    return Task(
        rows, held_out, *loaded, demonstrations, harness, used_code=used_code(judges | players)
    )


def _players(job: Job) -> dict[str, list[Any]]:
    """By setting: what `_harness` has loaded."""
    placed = replace(job, config=job.portable_config())
    given = {key: [placed.source(key)] for key in ("environment", "agent")}
    return {
        key: [load_object(s, flag(key)) for s in specs if s is not None and not openenv_address(s)]
        for key, specs in (given | {"tools": placed.source("tools")}).items()
    }


def _method(job: Job, functions: int, has_own_reward: bool, trains: bool) -> Method:
    """`has_own_reward`: an agent or an environment gives one more, after those of the functions."""
    objective = job.config.make_objective()
    if objective.reward_weights and has_own_reward:
        objective = replace(objective, reward_weights=(*objective.reward_weights, 1.0))
    if not trains:
        return Method(objective, job.config.max_sampled_tokens)
    placed = replace(job, config=job.portable_config())
    own = [load_object(placed.source(key), flag(key)) for key in ("advantage_fn", "loss_fn")]
    count = functions + has_own_reward
    return load_method(job.config, objective, count, job.source("objective_class"), *own)


def _checked_callbacks(given: Any) -> list[Any]:
    callbacks = given if isinstance(given, list) else [given]
    for callback in callbacks:
        try:
            if inspect.iscoroutinefunction(callback):
                raise TypeError
            inspect.signature(callback).bind({})
        except ValueError:  # a built-in may have no signature
            continue
        except TypeError:
            raise UserError(
                f"callbacks= has {callback!r:.80}. A callback is a plain function f(metrics), "
                "which gets each step's metrics as a dict, and returns True to stop."
            ) from None
    return callbacks


def _harness(job: Job, rows: list[Row]) -> Harness:
    placed = replace(job, config=job.portable_config())  # importing one may change the folder
    return load_harness(placed.config, rows, *map(placed.source, ("tools", "environment", "agent")))


def _earlier_names(code: Mapping[str, str], earlier: Mapping[str, str]) -> list[str] | None:
    """A reward model is named after its folder. If only that has changed, it keeps its name."""
    pairs = zip(code.items(), earlier.items(), strict=False)
    names = [
        old if now == then and now.startswith(MODEL) else new for (new, now), (old, then) in pairs
    ]
    return names if len(set(names)) == len(code) else None


def _with_absolute_paths(config: Config) -> Config:
    paths = {
        key: [
            spec if spec == PYTHON_OBJECT else absolute_spec(spec) for spec in getattr(config, key)
        ]
        for key in ("reward", "eval_reward")
    }
    paths["tools"] = list(map(_absolute_target, config.tools))
    paths |= {key: _absolute_target(getattr(config, key)) for key in TARGETS}
    model = {"model": os.path.abspath(config.model)} if os.path.isdir(config.model) else {}
    data = {
        key: absolute_source(name)
        for key in ("data", "eval_data")
        if (name := getattr(config, key)) not in (None, PYTHON_OBJECT)
    }
    files = {
        k: os.path.abspath(name) for k in ("engine_dir", "mcp") if (name := getattr(config, k))
    }
    return config.model_copy(update=paths | model | data | files)


def _absolute_target(name: str | None) -> Any:
    return absolute_target(name) if name and is_target(name) else name


def _split(job: Job) -> tuple[Sequence[list[Row]], list[str]]:
    """((the training rows, the held-out rows), warnings)"""
    config = job.config
    keys = [key for key in ("data", "eval_data") if getattr(config, key) is not None]
    tables, warnings = _read(job, *keys)
    if config.data is None and config.environment:
        tables.insert(0, [blank_row(f"task {n + 1}", {}) for n in range(MADE_UP_ROWS)])
    elif not tables:
        return sum_rows(), warnings
    elif config.data is None:
        tables.insert(0, sum_rows()[0])
    if is_generated(config.data) and is_generated(config.eval_data):
        tables[0] = without_prompts_of(tables[1], tables[0])
    tables = _as_tasks(job, *tables)
    return hold_out(*tables) if config.eval_data is None else tables, warnings


def _as_tasks(job: Job, *tables: list[Row]) -> list[list[Row]]:
    if not (job.config.environment or job.config.agent):
        return list(tables)
    # A generated row is the task that its prompt says, however often it comes up.
    pairs = zip(tables, as_tasks(*tables), strict=True)
    return [rows if ENTRY in rows[0].columns else tasks for rows, tasks in pairs]


def _read(job: Job, *keys: str, evaluates: bool = False) -> tuple[list[list[Row]], list[str]]:
    """(the rows of each of these settings, warnings)"""
    config, tables = job.config, []
    for key, source in zip(keys, map(job.source, keys), strict=True):
        is_held_out = evaluates or key == "eval_data"
        rows = read_rows(source, config.prompt_column, not config.environment, is_held_out)
        tables.append((source, rows))
    return with_their_images(tables, config, lambda: job.source("model"))


def _plain(value: Any) -> Any:
    """In the types that a TOML file would give."""
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items() if each is not None}
    if isinstance(value, tuple | list) and not _holds_rows(value):
        return [_plain(each) for each in value]
    return value


def _holds_rows(values: Sequence[Any]) -> bool:
    return bool(values) and isinstance(values[0], Mapping)
