"""How a run differs from the one in its checkpoint, or from that of another process."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from grpo.config.names import as_call, as_command
from grpo.config.settings import FOR_JUDGE, ONE_COMMAND, PYTHON_OBJECT, Config, flag, setting_name
from grpo.errors import UserError
from grpo.rewards.loading import MODEL, form_of
from grpo.storage.files import unused_name
from grpo.storage.schema import Fingerprint, Progress, UsedCode

FREE = (
    *("out", "steps", "save_every", "eval_every", "eval_by", "patience", "log_to"),
    "keep_checkpoints",
    *("reward_retries", "tool_timeout", "tool_isolation", "trust_remote_code", "eval_reward"),
    *("engine_url", "engine_arg", "engine_dir", "engine_timeout"),
    *FOR_JUDGE,  # its model and its rubric count as its code
)
ROUNDING_ONLY = ("device", "precision", "gradient_checkpointing", "memory_budget", "shard")
OTHER_SAMPLES = ("engine", "max_staleness")
BY_CODE = ("tools", "mcp", "environment", "agent", "advantage_fn", "loss_fn", "objective_class")
# Their content is compared, and not their path.
MOVABLE = ("model", "data", "eval_data", "prompt_column")
# What the weights of a checkpoint rest on, so that not even a branch can change it.
FIXED = (
    *("lora_rank", "lora_alpha", "lora_targets", "base_precision"),
    *("warm_start_column", "warm_start_steps", "warm_start_lr"),
)


@dataclass(frozen=True)
class TaskHashes:
    """The part of a `Fingerprint` that is known before the model loads."""

    rows: str
    held_out: str
    reward_code: dict[str, str]
    harness_code: dict[str, str]
    method_code: dict[str, str]
    used_code: UsedCode


def check_resume(
    progress: Progress,
    config: Config,
    task: TaskHashes,
    given: Mapping[str, Any],
) -> list[str]:
    """Refuse what would make it another run. The result is warnings of smaller differences.

    `given` has the settings as the user wrote them.
    """
    origin = progress.origin
    changes = {
        key: describe_change(key, *pair)
        for key, pair in _changed_settings(origin, config).items()
        if key not in FREE
    }
    edited = []
    for key, label, prefix, then, now in (
        ("reward", "--reward", "the reward ", origin.reward_code, task.reward_code),
        (
            "tools",
            "--tool, --mcp, --environment or --agent",
            "",
            origin.harness_code,
            task.harness_code,
        ),
        ("method", "The method's own code", "the ", origin.method_code, task.method_code),
    ):
        if list(then) != list(now):
            was, is_now = (", ".join(names) or "not set" for names in (then, now))
            changes[key] = f"{label} was {was}, and is now {is_now}."
        edited += [prefix + name for name, code in now.items() if then.get(name, code) != code]
    is_named = {"eval_reward": False, "reward": origin.reward_code != task.reward_code}
    edited += [
        f"{flag(key)}, or of what it uses,"
        for key in edited_code(origin, task.used_code)
        if not is_named.get(key, origin.harness_code != task.harness_code)
    ]
    models = {name: code for name, code in origin.reward_code.items() if code.startswith(MODEL)}
    if other := [name for name, code in models.items() if task.reward_code.get(name, code) != code]:
        changes["reward"] = f"The reward model {other[0]} has other weights or another tokenizer."
    if task.rows != origin.rows:
        changes["data"] = f"The training rows of --data {config.data} have changed."
    if task.held_out != origin.held_out:
        source = f"--eval-data {config.eval_data}" if config.eval_data else f"--data {config.data}"
        changes["eval_data"] = f"The held-out rows of {source} have changed."
    if refused := [
        text for key, text in changes.items() if key not in ROUNDING_ONLY + OTHER_SAMPLES
    ]:
        branch = None if changes.keys() & FIXED else _branch_settings(config, progress, given)
        raise refusal(config, refused, branch)
    if config.steps < progress.step:
        raise UserError(
            f"{config.out} is at step {progress.step}, past --steps {config.steps}. "
            f"Use --steps {progress.step} or more."
        )
    warnings = [
        f"{text} {'Rounding' if key in ROUNDING_ONLY else 'Samples'} will differ from an unbroken "
        "run's."
        for key, text in changes.items()
    ]
    return warnings + [
        f"The code of {name} has changed. Steps up to {progress.step} used the old one."
        for name in edited
    ]


def edited_code(origin: Fingerprint, used_code: UsedCode) -> list[str]:
    """The settings whose functions were edited, if only in a helper or a constant."""
    return [
        key
        for key in _other_code(origin, used_code)
        if origin.used_code[key][1] != used_code[key][1]
    ]


def _other_code(origin: Fingerprint, used_code: UsedCode) -> list[str]:
    """Also those with a variable that has another value, which is how a sweep may set it."""
    return [key for key, now in used_code.items() if origin.used_code.get(key, now)[0] != now[0]]


def require_fixed(origin: Fingerprint, config: Config) -> None:
    """Refuse the settings with which a branch could not carry on."""
    changed = _changed_settings(origin, config)
    if reasons := [describe_change(key, *changed[key]) for key in FIXED if key in changed]:
        raise refusal(config, reasons)


def branch_changes(
    origin: Fingerprint,
    config: Config,
    task: TaskHashes,
) -> dict[str, tuple[Any, Any]]:
    """As `Fork.changed`. A file that has only moved is no change."""
    changed, old = _changed_settings(origin, config), Config.model_construct(**origin.settings)
    if {*old.reward_weight, *config.reward_weight} <= {1}:
        changed.pop("reward_weight", None)  # only their number can differ

    def note(key: str, then: Any, now: Any, how: str = "other code") -> None:
        changed[key] = then, (f"{now} ({how})" if now == then else now)

    def specs(of: Config, *keys: str) -> str:
        named = [getattr(of, key) for key in keys]
        each = [s for value in named for s in (value if isinstance(value, list) else [value]) if s]
        return ", ".join(map(os.path.basename, each)) or "none"

    if "reward" in changed or [*origin.reward_code.items()] != [*task.reward_code.items()]:
        named = (
            ", ".join(code) if PYTHON_OBJECT in of.reward else specs(of, "reward")
            for of, code in ((old, origin.reward_code), (config, task.reward_code))
        )
        note("reward", *named)
    for keys, then, now in (
        (BY_CODE[:4], origin.harness_code, task.harness_code),
        (BY_CODE[4:], origin.method_code, task.method_code),
    ):
        used = [key for key in keys if getattr(old, key) or getattr(config, key)]
        renamed = [key for key in used if specs(old, key) != specs(config, key)]
        for key in (renamed or used) if then != now else ():
            note(key, specs(old, key), specs(config, key))
    for key in _other_code(origin, task.used_code):
        if key not in changed:
            note(key, specs(old, key), specs(config, key))
    if task.rows != origin.rows:
        note("data", old.data or "built in", config.data or "built in", "other rows")
    if task.held_out != origin.held_out:
        sources = [of.eval_data or "held out of the data" for of in (old, config)]
        note("eval_data", sources[0], sources[1], "other rows")
    return changed


def describe_change(key: str, old: object, new: object) -> str:
    return f"{setting_name(key)} was {_shown(old)}, and is now {_shown(new)}."


def differences(one: Fingerprint, other: Fingerprint) -> list[str]:
    """Between what two processes were given. The same files may have other paths."""
    first, second = (
        _comparable(Config.model_construct(**origin.settings))
        | origin.model_dump(exclude={"settings"})
        for origin in (one, other)
    )
    return [key for key in first if first[key] != second[key] and key not in (*MOVABLE, "out")]


def refusal(
    config: Config, reasons: list[str], branch: Mapping[str, Any] | None = None
) -> UserError:
    """`branch` has the settings that would make one with these changes."""
    cause = f"Cannot resume {config.out}, since this is not the same run:"
    fix = "Undo that, or start a new run with another --out."
    if config.begins_branch:
        cause = f"Cannot branch from {config.from_}, since its checkpoint cannot carry on:"
        fix = "Undo that, or start a new run without --from. Its --model may be a run's model/."
    elif branch:
        fix = f"Undo that, or go on with the change in a branch:{as_command(branch)}"
    error = UserError("\n".join([cause, *(f"  {reason}" for reason in reasons), fix]))
    error.call = as_call(branch) if branch else ""
    return error


def _branch_settings(
    config: Config, progress: Progress, given: Mapping[str, Any]
) -> dict[str, Any]:
    run = os.path.normpath(str(config.out))
    run = os.path.abspath(run) if os.path.basename(run) in (".", "..") else run
    new = unused_name(f"{run}-branch")
    settings: dict[str, Any] = {"from_": f"{run}@{progress.step}", "out": new}
    settings |= {key: value for key, value in given.items() if key not in (*settings, "resume")}
    if "resume" not in given:  # then it is in the file
        settings["resume"] = False
    if config.steps <= progress.step:  # no step would be left
        settings.pop("epochs", None)
        settings["steps"] = 2 * progress.step
        settings |= {"restart_schedule": True} if config.lr_schedule != "constant" else {}
    return settings


def _changed_settings(origin: Fingerprint, config: Config) -> dict[str, tuple[Any, Any]]:
    # Through `Config`, a setting that is not stored takes its default.
    old, new = _comparable(Config.model_construct(**origin.settings)), _comparable(config)
    return {
        key: (old[key], new[key])
        for key in new
        if old[key] != new[key] and key not in (*MOVABLE, "out") and new[key] != "auto"
    }


def _comparable(config: Config) -> dict[str, Any]:
    """Users' code is known by its names, and reward models by content, not by their specs."""
    built_in = [spec for spec in config.reward if form_of(spec) and not spec.startswith(MODEL)]
    weights = config.reward_weight or [1.0] * len(config.reward)
    settings = config.model_dump(exclude={*ONE_COMMAND, *BY_CODE})
    return settings | {"reward": built_in, "reward_weight": weights}


def _shown(value: object) -> str:
    return "not set" if value in (None, [], {}) else f"{value!r:.200}"
