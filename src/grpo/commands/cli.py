"""The command line: a thin layer over api.py, with flags made from the fields of `Config`."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import UnionType
from typing import Any, Literal, get_args, get_origin

import click

from grpo.check import command
from grpo.commands import api
from grpo.config import BUILT_IN_TASK, TABLES, Config, flag
from grpo.errors import UserError, describe
from grpo.report.page import write_report
from grpo.runs.schema import REPORT
from grpo.system.display import Display

TRAINING_KEYS = [key for key in Config.model_fields if key not in TABLES]
EVALUATION_KEYS = [
    *("model", "data", "eval_data", "prompt_column", "answer_column", "chat", "system_prompt"),
    *(
        "reward",
        "reward_weight",
        "reward_retries",
        "group_size",
        "max_new_tokens",
        "stop",
        "temperature",
        "seed",
    ),
    *("precision", "device", "memory_budget"),
]


def _options(keys: Iterable[str]) -> list[click.Parameter]:
    text = "TOML with these settings and tables such as [objective]. Flags win."
    return [*map(_option, keys), click.Option(["--config"], type=Path, metavar="FILE", help=text)]


def _option(key: str) -> click.Option:
    """A flag that is None, or empty, unless it is given. `Config` holds the defaults."""
    field = Config.model_fields[key]
    kind, text = field.annotation, field.description
    if field.default not in (None, []) and kind is not bool:
        built_in = f"; built-in task: {_shown(BUILT_IN_TASK[key])}" if key in BUILT_IN_TASK else ""
        text = f"{text} [default: {_shown(field.default)}{built_in}]"
    if kind is bool:
        return click.Option([f"{flag(key)}/{flag('no_' + key)}"], default=None, help=text)
    if get_origin(kind) is Literal:
        return click.Option([flag(key)], type=click.Choice(get_args(kind)), help=text)
    parse = get_args(kind)[0] if get_origin(kind) in (list, UnionType) else kind
    return click.Option([flag(key)], type=parse, multiple=get_origin(kind) is list, help=text)


def _shown(default: object) -> object:
    return ", ".join(default) if isinstance(default, list) else default


def _given(options: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in options.items() if value != ()}


@contextmanager
def _messages() -> Iterator[Display]:
    """What the user can mend ends in a message, and not in a traceback."""
    display = Display()
    try:
        yield display
    except UserError as error:
        display.error(str(error))
        sys.exit(1)
    except OSError as error:
        display.error(f"{describe(error)}. Check the path, its permissions and the free space.")
        sys.exit(1)
    except KeyboardInterrupt:
        display.note("Interrupted.")
        sys.exit(130)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="grpo")
def cli() -> None:
    """Train language models with Group Relative Policy Optimization."""


@cli.command(params=_options(TRAINING_KEYS))
def train(**options: Any) -> None:
    """Train a model, and say whether it got better on held-out prompts.

    With no options, this trains a small model on built-in sums in a few minutes.
    """
    with _messages() as display:
        display.result(str(api.train(**_given(options))))


@cli.command(params=_options(TRAINING_KEYS))
def doctor(**options: Any) -> None:
    """Say in about a minute whether a run can learn, and exit with 1 if not.

    It takes the options of `train`, and writes nothing.
    """
    with _messages() as display:
        result = api.doctor(**_given(options))
        display.result(str(result))
    sys.exit(0 if result.can_learn else 1)


@cli.command("eval", params=_options(EVALUATION_KEYS))
@click.option("--pass-reward", type=float, help="The least that passes. Without it: 1 from each.")
def evaluate(**options: Any) -> None:
    """Give a model's mean reward and pass@k.

    It scores all rows of --eval-data, or else of --data. With only a --config, it scores that
    run's held-out rows.
    """
    with _messages() as display:
        display.result(str(api.evaluate(**_given(options))))


@cli.command()
@click.argument("runs", nargs=-1, required=True, type=Path, metavar="RUN...")
@click.option("--out", type=Path, metavar="FILE", help="Without it: report.html, in RUN if one.")
def report(runs: tuple[Path, ...], out: Path | None) -> None:
    """Write the HTML report of one run, or of several side by side."""
    out = out or (runs[0] if len(runs) == 1 else Path()) / REPORT
    with _messages() as display:
        write_report(runs, out)
        display.result(str(out))


@cli.command(context_settings={"ignore_unknown_options": True}, add_help_option=False)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def check(arguments: tuple[str, ...]) -> None:
    """Audit a loss function: name its method, or show its fault."""
    sys.exit(command.main(arguments))
