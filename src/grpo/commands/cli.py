"""The command line: a thin layer over the commands, with flags made from the fields of `Config`."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import UnionType
from typing import Any, Literal, get_args, get_origin

import click

from grpo.check import command
from grpo.commands.compare import compare as run_comparison
from grpo.commands.doctor import doctor as run_doctor
from grpo.commands.evaluate import evaluate as run_evaluation
from grpo.commands.export import export as run_export
from grpo.commands.train import train as run_training
from grpo.config.names import meant_by
from grpo.config.settings import BUILT_IN_TASK, NO_FLAG, SEVERAL_WORDS, TABLES, Config, flag
from grpo.core.objective import Objective
from grpo.errors import UserError, describe
from grpo.report.page import write_report
from grpo.storage.schema import REPORT
from grpo.utils.display import Display
from grpo.utils.terminal import printable

DTYPES = ("float32", "bfloat16", "float16")
TRAINING_KEYS = [key for key in Config.model_fields if key not in NO_FLAG]
EVALUATION_KEYS = [
    *("model", "data", "eval_data", "prompt_column", "answer_column", "chat", "system_prompt"),
    *("reward", "reward_weight", "reward_retries", "group_size", "max_new_tokens", "stop"),
    *("tools", "environment", "agent", "max_turns", "tool_timeout", "temperature", "seed"),
    *("precision", "base_precision", "device", "memory_budget", "trust_remote_code"),
    *("top_p", "top_k", "chat_template", "eval_by", "image_column"),
    *("eval_reward", "failure_reward", "mcp", "judge_url", "judge_model", "judge_rubric"),
    *("engine", "engine_url", "engine_arg", "engine_dir", "engine_timeout"),
]
# Several of these would seem to add up, and click would keep only the last.
ONLY_ONE = {
    "data": "Put all the rows in one file.",
    "eval_data": "Put all the rows in one file, and tell them apart with --eval-by.",
    "agent": "Write one function that chooses an agent by a column of the row.",
    "mcp": "Put all the servers in one file.",
    "environment": "Name a dict of them, which the column environment chooses from.",
    "judge_rubric": "Put all the criteria in one text or file.",
}


def _options(keys: Iterable[str]) -> list[click.Parameter]:
    text = "TOML with these settings and tables such as [objective], or TRL's YAML. Flags win."
    return [*map(_option, keys), click.Option(["--config"], type=Path, metavar="FILE", help=text)]


def _option(key: str) -> click.Option:
    """A flag that is None, or empty, unless it is given. `Config` holds the defaults."""
    field = Config.model_fields[key]
    kind, text = field.annotation, field.description
    if field.default not in (None, []) and kind is not bool:
        built_in = f"; built-in task: {_shown(BUILT_IN_TASK[key])}" if key in BUILT_IN_TASK else ""
        text = f"{text} [default: {_shown(field.default)}{built_in}]"
    if kind in (bool, bool | None):
        return click.Option([f"{flag(key)}/{flag('no_' + key)}"], default=None, help=text)
    if get_origin(kind) is Literal:
        return click.Option([flag(key)], type=click.Choice(get_args(kind)), help=text)
    if key in ONLY_ONE:
        return click.Option([flag(key), key], multiple=True, callback=_only_one, help=text)
    parse = get_args(kind)[0] if get_origin(kind) in (list, UnionType) else kind
    parse = str if key in SEVERAL_WORDS else parse
    return click.Option([flag(key), key], type=parse, multiple=get_origin(kind) is list, help=text)


def _only_one(context: click.Context, option: click.Parameter, values: list[str]) -> str | None:
    if len(set(values)) > 1:
        raise UserError(f"{option.opts[0]} is given twice. {ONLY_ONE[str(option.name)]}")
    return values[0] if values else None


def _shown(default: object) -> object:
    return ", ".join(map(str, default)) if isinstance(default, list) else default


def _given(options: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in options.items() if value is not None and value != ()}


class _Commands(click.Group):
    """Ends every error that the user can fix in a message, and not in a traceback."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _error_messages():
            return super().parse_args(ctx, _with_words_joined(args))

    def invoke(self, ctx: click.Context) -> Any:
        with _error_messages():
            return super().invoke(ctx)


def _with_words_joined(args: list[str]) -> list[str]:
    """Turn `--lora-targets a b` into `a,b`, since click's options take a fixed number of words."""
    joined: list[str] = []
    for word in args:
        if len(joined) > 1 and joined[-2] in map(flag, SEVERAL_WORDS) and not word.startswith("-"):
            joined[-1] += f",{word}"
        else:
            joined.append(word)
    return joined


@contextmanager
def _error_messages() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        Display().error(str(error))
        sys.exit(1)
    except OSError as error:
        Display().error(f"{describe(error)}. Check the path, its permissions and the free space.")
        sys.exit(1)
    except KeyboardInterrupt:
        Display().note("Interrupted.")
        sys.exit(130)
    except click.exceptions.NoArgsIsHelpError:
        raise
    except click.UsageError as error:  # as safe text, and with better suggestions
        message = error.format_message()
        if isinstance(error, click.NoSuchOption) and error.ctx:
            message = _no_such_option(error.option_name, error.ctx.command) or message
        raise click.UsageError(printable(message), error.ctx) from None


def _no_such_option(name: str, used: click.Command) -> str | None:
    keys = [str(parameter.name) for parameter in used.params]
    if "model" not in keys:
        return None
    if meant := meant_by(name, keys):
        return f"No such option: {name}. Use {flag(meant)}."
    if meant := meant_by(name, [*Config.model_fields, *Objective.__dataclass_fields__]):
        where = f"is for grpo train, as {flag(meant)}"
        if meant not in TRAINING_KEYS:
            where = f"goes in the table [{meant if meant in TABLES else 'objective'}] of --config"
        return f"No such option: {name}. That setting {where}."
    return f"No such option: {name}."


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="grpo")
def cli() -> None:
    """Train language models with Group Relative Policy Optimization."""


@cli.command(params=_options(TRAINING_KEYS))
def train(**options: Any) -> None:
    """Train a model, and say whether it got better on held-out prompts.

    With no options, this trains a small model on built-in sums in a few minutes.
    """
    Display().result(str(run_training(_given(options))))


@cli.command(params=_options(TRAINING_KEYS))
@click.option("--gpu-memory", type=float, metavar="GB", help="Only plan the memory for such a GPU.")
def doctor(gpu_memory: float | None, **options: Any) -> None:
    """Say in about a minute whether a run can learn, and exit with 1 if not.

    It takes the options of `train`, and writes nothing.
    """
    result = run_doctor(_given(options), gpu_memory)
    Display().result(str(result))
    sys.exit(0 if result.can_learn else 1)


@cli.command("eval", params=_options(EVALUATION_KEYS))
@click.option("--pass-reward", type=float, help="The least that passes. Without it: 1 from each.")
@click.option("--out", metavar="FOLDER", help="Save the scores and samples, for grpo compare.")
def evaluate(pass_reward: float | None, **options: Any) -> None:
    """Give a model's mean reward and pass@k.

    It scores all rows of --eval-data, or else of --data. With only a --config, it scores that
    run's held-out rows.
    """
    Display().result(str(run_evaluation(_given(options), pass_reward)))


@cli.command()
@click.argument("a", type=Path)
@click.argument("b", type=Path)
def compare(a: Path, b: Path) -> None:
    """Say whether B is better than A, on the held-out rows that they share.

    Each is a run, or a folder from `grpo eval --out`. They must have been judged alike.
    """
    Display().result(str(run_comparison(a.expanduser(), b.expanduser())))


@cli.command()
@click.argument("runs", nargs=-1, required=True, type=Path, metavar="RUN...")
@click.option("--out", type=Path, metavar="FILE", help="Without it: report.html, in RUN if one.")
def report(runs: tuple[Path, ...], out: Path | None) -> None:
    """Write the HTML report of one run, or of several side by side."""
    out = out or (runs[0] if len(runs) == 1 else Path()) / REPORT
    write_report(runs, out)
    Display().result(str(out))


@cli.command()
@click.argument("run", type=Path)
@click.option("--to", type=Path, required=True, metavar="FOLDER", help="A new or empty folder.")
@click.option("--dtype", type=click.Choice(DTYPES), help="Without it: one that keeps the update.")
@click.option("--trust-remote-code", is_flag=True, help="Run code that comes with the model.")
@click.option("--best", is_flag=True, help="The model that --keep-best kept, and not the last.")
def export(run: Path, to: Path, dtype: str | None, trust_remote_code: bool, best: bool) -> None:
    """Write a run's model as a plain transformers folder, with its adapter merged in."""
    run, to = run.expanduser(), to.expanduser()
    Display().result(run_export(run, to, dtype, trust_remote_code, best))


@cli.command(context_settings={"ignore_unknown_options": True}, add_help_option=False)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def check(arguments: tuple[str, ...]) -> None:
    """Audit a loss function: name its method, or show its error."""
    sys.exit(command.main(arguments))
