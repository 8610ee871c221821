"""Find a value in a row by a column's name, or by a dotted path into a nested column."""

from collections.abc import Mapping, Sequence
from typing import Any

from grpo.data.prompts import plain
from grpo.data.rows import matching
from grpo.records import Row

ABSENT = object()


def columns_of(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(column for row in rows for column in row.columns))


def value_at(columns: Any, path: str) -> Any:
    """The value, or ABSENT. A name with a dot in it wins over a path, and a number is an index."""
    if not isinstance(columns, Mapping):
        items = plain(columns)
        if not isinstance(items, list | tuple):
            return ABSENT
        columns = {str(index): item for index, item in enumerate(items)}
    if path in columns:
        return columns[path]
    head, _, rest = path.partition(".")
    return value_at(columns[head], rest) if rest and head in columns else ABSENT


def find_path(rows: Sequence[Row], wanted: str) -> str | None:
    """The path as the rows spell it, if any of them has it. Case and padding may differ."""
    columns = columns_of(rows)
    if len(whole := matching(columns, wanted)) == 1:
        return whole[0]
    head, _, rest = wanted.partition(".")
    paths = [f"{column}.{rest}" for column in matching(columns, head)]
    found = [p for p in paths if any(value_at(row.columns, p) is not ABSENT for row in rows)]
    return found[0] if len(found) == 1 else None


def paths_of(rows: Sequence[Row]) -> list[str]:
    """For messages: the columns, with the keys of those that the first row nests."""
    paths = []
    for column in columns_of(rows):
        cell = rows[0].columns.get(column)
        paths += [f"{column}.{key}" for key in cell] if isinstance(cell, Mapping) else [column]
    return paths
