"""Records from Parquet files, Hugging Face data sets and Python objects."""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from grpo.data.prompts import plain
from grpo.data.rows import Record, require_distinct, require_size
from grpo.errors import UserError, describe

HUB_PREFIX = "hf:"
HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
_CODE = re.compile(r"\s*[-+]?(0\d+|\d{19,})\s*")  # digits that no number type gives back


def parquet_records(content: bytes, name: str) -> list[Record]:
    with library_errors(name, "Save or copy the file again."):
        import pyarrow.parquet  # type: ignore[import-untyped]

        file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(content))
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        require_size(sum(group.total_byte_size for group in groups), name)
        require_distinct(file.schema_arrow.names, name)
        table = file.read(use_threads=False)
        if any("arrow.json" in str(column) for column in table.schema.types):
            # datasets stores uneven values as JSON text, and knows where to decode them.
            import datasets  # type: ignore[import-untyped]

            return _dataset_records(datasets.Dataset(table), name)
        return _numbered(table.to_pylist(maps_as_pydicts="strict"), name)


def folder_records(folder: Path) -> list[Record]:
    if (folder / "dataset_dict.json").is_file():
        splits = sorted(str(state.parent) for state in folder.glob("*/state.json"))
        raise UserError(f"{folder} holds a data set in splits. Name one: {', '.join(splits)}")
    if not (folder / "state.json").is_file():
        raise UserError(
            f"{folder} is a folder that save_to_disk did not write. Name a file in it, or read "
            f"its files as a data set's repository, with {HUB_PREFIX}{folder}"
        )
    with library_errors(str(folder), "Save the data set again."):
        import datasets

        return _dataset_records(datasets.load_from_disk(str(folder.absolute())), str(folder))


def hub_parts(name: str) -> tuple[str, str, str]:
    """hf:NAME[:CONFIG[:SPLIT]]. The split may hold colons of its own, as in train[:1000]."""
    path, config, split, *_ = [*name.removeprefix(HUB_PREFIX).split(":", 2), "", ""]
    return path, config, split


def hub_records(name: str) -> list[Record]:
    path, config, split = hub_parts(name)
    form = "The form is hf:OWNER/NAME[:CONFIG[:SPLIT]], as in hf:openai/gsm8k:main:test."
    if not (HUB_NAME.fullmatch(path) or os.path.isdir(path)):
        raise UserError(f"{name} names neither a data set nor a folder. {form}")
    with library_errors(name, form):
        import datasets

        load = partial(datasets.load_dataset, path, config or None, split=split or "train")
        records = _dataset_records(dataset := load(), name)
        if dataset.info.builder_name == "csv":
            texts = datasets.Features(dict.fromkeys(dataset.features, datasets.Value("string")))
            _restore_text(records, load(features=texts, na_filter=False).to_dict())
        return records


def _restore_text(records: list[Record], written: dict[str, list[str]]) -> None:
    """pandas makes 7 of 007, and a null of the word None. Other columns keep the types of TRL."""
    for column, texts in written.items():
        cells = list(zip((record[column] for _, record in records), texts, strict=True))
        is_text = any(
            isinstance(value, str) or (isinstance(value, int | float) and _CODE.fullmatch(text))
            for value, text in cells
        )
        for (_, record), text in zip(records, texts, strict=True):
            if is_text and text:
                record[column] = text


def object_records(data: Any) -> list[Record]:
    if is_a(data, "datasets", "Dataset"):
        return _dataset_records(data, "the Dataset")
    if is_a(data, "datasets", "DatasetDict") or is_a(data, "datasets", "IterableDatasetDict"):
        raise UserError(f'The data holds the splits {list(data)}. Pass one, as in data["train"].')
    if is_a(data, "datasets", "IterableDataset") or isinstance(data, Iterator):
        raise UserError(
            "The data is a stream, which may never end, and training needs all its rows at once. "
            "Pass a list of them, as in list(itertools.islice(data, 10_000))."
        )
    if is_a(data, "pandas", "DataFrame"):
        require_distinct(list(data.columns), "the DataFrame")
        records = data.astype(object).where(data.notna(), None).to_dict("records")
        return _numbered(map(plain, records), "the DataFrame")
    if isinstance(data, list | tuple):
        return _numbered(data, "the list")
    hint = " For a dict of columns, use Dataset.from_dict." if isinstance(data, Mapping) else ""
    raise UserError(
        f"The data is of type {type(data).__name__}. "
        f"Pass a path, a list of dicts, a Dataset or a DataFrame.{hint}"
    )


def _dataset_records(dataset: Any, name: str) -> list[Record]:
    import datasets

    is_custom = dataset.format["type"] == "custom"  # with_transform, which to_list would ignore
    kinds = {column: getattr(kind, "feature", kind) for column, kind in dataset.features.items()}
    images = [column for column, kind in kinds.items() if isinstance(kind, datasets.Image)]
    images = [] if is_custom or len(images) == len(kinds) else images
    rest = dataset.remove_columns(images) if images else dataset
    # After select() or filter(), `data` still holds every row.
    require_size(rest.data.nbytes * len(rest) / max(len(rest.data), 1), name)
    records = list(map(plain, dataset)) if is_custom else rest.to_list()
    if images:
        tables = dataset.with_format("arrow", columns=images).iter(batch_size=1)
        for record, table in zip(records, tables, strict=True):
            record |= {column: _image_view(table[column][0]) for column in images}
    return _numbered(records, name)


def _image_view(cell: Any) -> Any:
    """An image's bytes as a view of the memory-mapped table, so they are not read yet."""
    if not cell.is_valid:
        return None
    if hasattr(cell.type, "value_type"):
        return list(map(_image_view, cell))
    content = cell["bytes"].as_buffer() if cell["bytes"].is_valid else None
    return {"bytes": content, "path": cell["path"].as_py()}


def _numbered(records: Iterable[Any], name: str) -> list[Record]:
    return [(f"{name}, row {number}", record) for number, record in enumerate(records, start=1)]


def is_a(value: object, module: str, kind: str) -> bool:
    """isinstance without the slow import: if the module is not loaded, nothing is of its kind."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], kind))


@contextmanager
def library_errors(name: str, fix: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # pyarrow, openpyxl, datasets and the Hub's client raise many kinds
        raise UserError(f"Cannot read {name}: {describe(error).rstrip('.')}. {fix}") from None
