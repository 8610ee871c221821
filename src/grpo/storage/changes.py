"""How a run differs from the one in its checkpoint, or from that of another process."""

from collections.abc import Mapping, Sequence
from typing import Any

from grpo.config.settings import FOR_JUDGE, ONE_COMMAND, Config, flag
from grpo.data import fingerprint
from grpo.errors import UserError
from grpo.records import Row
from grpo.rewards.loading import MODEL, form_of
from grpo.storage.schema import Fingerprint, Progress

FREE = (
    *("out", "steps", "save_every", "eval_every", "eval_by", "patience", "log_to"),
    *("reward_retries", "tool_timeout", "tool_isolation", "trust_remote_code", "eval_reward"),
    *("engine_url", "engine_arg", "engine_dir", "engine_timeout"),
    *FOR_JUDGE,  # its model and its rubric count as its code
)
ROUNDING_ONLY = ("device", "precision", "gradient_checkpointing", "memory_budget", "shard")
OTHER_SAMPLES = ("engine", "max_staleness")
BY_CODE = ("tools", "mcp", "environment", "agent", "advantage_fn", "loss_fn", "objective_class")
# Their content is compared, and not their path.
MOVABLE = ("model", "data", "eval_data", "prompt_column")


def check_resume(
    progress: Progress,
    config: Config,
    rows: Sequence[Row],
    held_out: Sequence[Row],
    reward_code: Mapping[str, str],
    harness_code: Mapping[str, str],
    method_code: Mapping[str, str],
) -> list[str]:
    """Refuse what would make it another run. The result is warnings of smaller differences."""
    origin = progress.origin
    # Through `Config`, a setting that is not stored takes its default.
    old = _comparable(Config.model_construct(**origin.settings))
    new = _comparable(config)
    changes = {
        key: f"{flag(key) if key != 'objective' else key} was {_shown(old[key])}, "
        f"and is now {_shown(new[key])}."
        for key in new
        if old[key] != new[key] and key not in FREE + MOVABLE and new[key] != "auto"
    }
    edited = []
    for key, label, prefix, then, now in (
        ("reward", "--reward", "the reward ", origin.reward_code, reward_code),
        ("tools", "--tool, --mcp, --environment or --agent", "", origin.harness_code, harness_code),
        ("method", "The method's own code", "the ", origin.method_code, method_code),
    ):
        if list(then) != list(now):
            was, is_now = (", ".join(names) or "not set" for names in (then, now))
            changes[key] = f"{label} was {was}, and is now {is_now}."
        edited += [prefix + name for name, code in now.items() if then.get(name, code) != code]
    models = {name: code for name, code in origin.reward_code.items() if code.startswith(MODEL)}
    if other := [name for name, code in models.items() if reward_code.get(name, code) != code]:
        changes["reward"] = f"The reward model {other[0]} has other weights or another tokenizer."
    if fingerprint(rows) != origin.rows:
        changes["data"] = f"The training rows of --data {config.data} have changed."
    if fingerprint(held_out) != origin.held_out:
        source = f"--eval-data {config.eval_data}" if config.eval_data else f"--data {config.data}"
        changes["eval_data"] = f"The held-out rows of {source} have changed."
    if refused := [
        text for key, text in changes.items() if key not in ROUNDING_ONLY + OTHER_SAMPLES
    ]:
        raise refusal(config, refused)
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


def differences(one: Fingerprint, other: Fingerprint) -> list[str]:
    """Between what two processes were given. The same files may have other paths."""
    first, second = (
        _comparable(Config.model_construct(**origin.settings))
        | origin.model_dump(exclude={"settings"})
        for origin in (one, other)
    )
    return [key for key in first if first[key] != second[key] and key not in (*MOVABLE, "out")]


def refusal(config: Config, reasons: list[str]) -> UserError:
    return UserError(
        f"Cannot resume {config.out}, since this is not the same run:\n"
        + "".join(f"  {reason}\n" for reason in reasons)
        + "Undo that, or start a new run with another --out."
    )


def _comparable(config: Config) -> dict[str, Any]:
    """Users' code is known by its names, and reward models by content, not by their specs."""
    built_in = [spec for spec in config.reward if form_of(spec) and not spec.startswith(MODEL)]
    weights = config.reward_weight or [1.0] * len(config.reward)
    settings = config.model_dump(exclude={*ONE_COMMAND, *BY_CODE})
    return settings | {"reward": built_in, "reward_weight": weights}


def _shown(value: object) -> str:
    return "not set" if value in (None, [], {}) else f"{value!r:.200}"
