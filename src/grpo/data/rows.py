"""The checks that a row passes, whatever its format."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from grpo.data.prompts import read_prompt
from grpo.errors import UserError
from grpo.records import Row

MAX_BYTES = 2**30

Record = tuple[str, Any]  # (Row.source, what should be a dict of columns)


def make_row(source: str, record: Any, prompt_column: str, needs_prompt: bool = True) -> Row:
    """`needs_prompt` is False where an environment's reset may supply the whole prompt."""
    if not isinstance(record, Mapping) or not all(isinstance(name, str) for name in record):
        raise UserError(
            f"{source} is not an object with named columns, but {record!r:.80}. "
            f'A row looks like {{"{prompt_column}": "..."}}.'
        )
    columns = dict(record)
    if not needs_prompt and not prompt_names(columns, prompt_column):
        return blank_row(source, columns)
    name = (
        prompt_column if prompt_column in columns else find_prompt(columns, prompt_column, source)
    )
    if not needs_prompt and isinstance(columns[name], str) and not columns[name]:
        return blank_row(source, {key: value for key, value in columns.items() if key != name})
    prompt = read_prompt(columns.pop(name), f"{source}: {name!r}")
    return Row(prompt, columns, source)


def blank_row(source: str, columns: dict[str, Any]) -> Row:
    return Row([{"role": "user", "content": ""}], columns, source)


def matching(names: Iterable[str], wanted: str) -> list[str]:
    """The names that equal `wanted`; failing that, those that differ only in case or padding."""
    close = [name for name in names if name.strip().casefold() == wanted.strip().casefold()]
    return [wanted] if wanted in close else close


def prompt_names(names: Collection[str], prompt_column: str) -> list[str]:
    """As `matching`. `A|B` is the column A or, where there is none, B."""
    choices = (matching(names, wanted) for wanted in (prompt_column, *prompt_column.split("|")))
    return next(filter(None, choices), [])


def find_prompt(names: Collection[str], prompt_column: str, source: str) -> str:
    found = prompt_names(names, prompt_column)
    if len(found) != 1:
        raise UserError(
            f"{source} has no column {prompt_column!r}, only {list(names)!r:.400}. "
            "Name the right one with --prompt-column, or mend the row."
        )
    return found[0]


def require_distinct(names: Sequence[str], source: str) -> None:
    seen = set()
    for name in names:
        if name in seen:
            raise UserError(f"{source}: the column {name!r} appears twice. Rename or remove one.")
        seen.add(name)


def require_size(size: float, source: str) -> None:
    if size > MAX_BYTES:
        raise UserError(f"{source} is over the limit of 1 GiB. Train on a part of it.")
