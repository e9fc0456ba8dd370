"""The rows of a file of prompts, with every column that it has."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...common.errors import InputError
from ...common.json_files import JSON_SUFFIXES, read_records
from ...common.sources import Source, format_suffix
from ...common.tables import TABLE_SUFFIXES, read_table

_PARQUET = ".parquet"
_PARQUET_BATCH = 10_000


def is_readable(path: Path) -> bool:
    return format_suffix(path) in (*JSON_SUFFIXES, *TABLE_SUFFIXES, _PARQUET)


def read_columns(path: Path, prompt_column: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each row with its place in the file. The columns that we read are found whatever their letter case."""
    ours = {name.lower(): name for name in ("id", "split", prompt_column)}
    for place, row in _rows(path, prompt_column):
        for key in list(row):
            if (name := ours.get(key.strip().lower(), key)) not in row:
                row[name] = row.pop(key)
        yield place, row


def _rows(path: Path, prompt_column: str) -> Iterator[tuple[str, dict[str, Any]]]:
    if format_suffix(path) in JSON_SUFFIXES:
        source, records = read_records(path)
        yield from ((source.place(number), record) for number, record in records)
    elif format_suffix(path) in TABLE_SUFFIXES:
        header, rows = read_table(path, lambda name: name.lower() == prompt_column.lower())
        if repeated := [name for name in header if name and header.count(name) > 1]:
            raise InputError(f"{path} has more than one column named {repeated[0]!r}. Keep one.")
        for line, cells in rows:
            # A column with no name is a data frame's index, or what a closing separator leaves.
            row = {name: cell.strip() for name, cell in zip(header, cells, strict=True) if name}
            yield Source(path).place(line), row
    elif format_suffix(path) == _PARQUET:
        yield from _parquet_rows(path)
    else:
        raise InputError(
            f"Can't tell the format of {path} from its name. Save it as .jsonl, .json, .csv or .parquet."
        )


def _parquet_rows(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    import pyarrow
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(_PARQUET_BATCH)
        rows = (row for batch in batches for row in batch.to_pylist())
        yield from ((Source(path, "row").place(number), row) for number, row in enumerate(rows, start=1))
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"Can't read {path} as Parquet ({error}). Copy it again.") from error
