"""Loading the needed columns of a table with a row a step: CSV, TSV, Excel, Parquet, or flat JSON records."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import islice
from pathlib import Path
from typing import Self

import polars as pl

from ...common.errors import InputError
from ...common.json_files import JSON_SUFFIXES, Record
from ...common.sources import COMPRESSED, Source, format_suffix, read_bytes
from ...common.tables import TABLE_SUFFIXES, NumberedRows, read_table
from ...common.workbooks import WORKBOOK_SUFFIXES, read_workbook
from .cells import Column
from .columns import TEXT_COLUMNS, USUAL_NAMES, ColumnNames, plain_name
from .log import check_row_count

_BATCH_ROWS = 20_000  # Cells take far less memory in Polars than in Python, so they move over in batches.


@dataclass(frozen=True)
class StepTable:
    source: Source
    header: Sequence[str]  # Every column of the file, loaded or not.
    rows: pl.DataFrame  # `line`, and the loaded columns, each named by its place in the header.
    names: ColumnNames

    @classmethod
    def from_file(cls, path: Path, names: ColumnNames, text_lines: set[int] | None = None) -> Self | None:
        """None unless the file's name says that it is a table. JSON may hold a table or whole episodes."""
        suffix = format_suffix(path)
        if suffix in (*TABLE_SUFFIXES, ".tab", ".txt"):
            return cls._from_rows(Source(path), *read_table(path, names.is_known), names, text_lines)
        if suffix in WORKBOOK_SUFFIXES:
            return cls._from_rows(
                Source(path, "row"), *read_workbook(path, names.is_known), names, text_lines
            )
        if suffix in (".parquet", ".pq"):
            return cls._from_parquet(path, names, text_lines)
        if suffix not in JSON_SUFFIXES:
            raise InputError(
                f"Can't tell the format of {path} from its name. Save it as .jsonl, .json, .csv, .tsv, .xlsx or "
                ".parquet, with or without .gz, .bz2, .xz or .zst."
            )
        return None

    @classmethod
    def _from_rows(
        cls,
        source: Source,
        header: list[str],
        rows: NumberedRows,
        names: ColumnNames,
        text_lines: set[int] | None,
    ) -> Self:
        if text_lines is not None:
            rows = (row for row in rows if row[0] in text_lines)
        keep = names.needed(header, text=text_lines is not None)
        places = [index for index, name in enumerate(header) if keep(name)]
        batches, count = [], 0
        while True:
            lines, cells = [], []
            for line, row in islice(rows, _BATCH_ROWS):
                lines.append(line)
                cells += row if len(places) == len(header) else [row[place] for place in places]
            columns = {str(place): cells[offset :: len(places)] for offset, place in enumerate(places)}
            batches.append(_frame(lines, columns))
            check_row_count(count := count + len(lines), source)
            if len(lines) < _BATCH_ROWS:
                return cls(source, header, pl.concat(batches), names)

    @classmethod
    def _from_parquet(cls, path: Path, names: ColumnNames, text_lines: set[int] | None) -> Self:
        source = Source(path, "row")
        try:
            content = read_bytes(path) if path.suffix.lower() in COMPRESSED else path.resolve()
            scan = pl.scan_parquet(content, glob=False)
            check_row_count(scan.select(pl.len()).collect().item(), source)
            header = [name for name, dtype in scan.collect_schema().items() if not dtype.is_nested()]
            keep = names.needed(header, text=text_lines is not None)
            kept = {str(index): pl.selectors.by_name(name) for index, name in enumerate(header) if keep(name)}
            scan = scan.select(line=pl.int_range(1, pl.len() + 1), **kept)
            rows = (scan if text_lines is None else scan.filter(pl.col("line").is_in(text_lines))).collect()
        except pl.exceptions.PolarsError as error:
            raise InputError(f"{path} is not a whole Parquet file ({error}). Write it again.") from None
        return cls(source, header, rows, names)

    @classmethod
    def from_records(
        cls,
        source: Source,
        records: Iterable[tuple[int, Record]],
        names: ColumnNames,
        keep: Callable[[str], bool],
    ) -> Self:
        records, keep = iter(records), cache(keep)
        keys: set[str] = set()
        batches, count = [], 0
        while True:
            lines, kept = [], []
            for line, record in islice(records, _BATCH_ROWS):
                keys.update(record)
                lines.append(line)
                kept.append(
                    {key: str(value) for key, value in record.items() if value is not None and keep(key)}
                )
            # The prefix keeps a key from clashing with `line`.
            batches.append(
                _frame(lines, {f".{key}": [row.get(key) for row in kept] for key in filter(keep, keys)})
            )
            check_row_count(count := count + len(lines), source)
            if len(lines) < _BATCH_ROWS:
                break
        header = sorted(keys)
        places = {f".{key}": str(index) for index, key in enumerate(header) if keep(key)}
        return cls(source, header, pl.concat(batches, how="diagonal").rename(places), names)

    def with_column(self, ours: str, values: pl.Series) -> Self:
        """The table with these values under one of our names, in place of any column that had it."""
        header = [*self.header] if ours in self.header else [*self.header, ours]
        rows = self.rows.with_columns(values.alias(str(header.index(ours))))
        given = {name: theirs for name, theirs in self.names.given.items() if name != ours}
        return replace(self, header=header, rows=rows, names=replace(self.names, given=given))

    def column(self, index: int) -> Column:
        text = pl.col(str(index)).cast(pl.String).str.strip_chars().fill_null("")
        return Column(self.source, self.header[index], self.rows.select("line", text=text))

    def find(self, name: str) -> Column | None:
        """The column for one of our names, or for a name in the file."""
        found = self.names.matches(name, self.header)
        wanted = self.names.given.get(name, name)
        if not found and name in self.names.given and not self.names.is_absent(name):
            raise self._no_column(wanted, "Check its spelling in --column.")
        if len(found) > 1 and plain_name(self.header[found[0]]) == plain_name(wanted):
            raise InputError(f"{self.source.path} has {len(found)} columns named {wanted!r}. Keep one.")
        columns = [self.column(index) for index in found]
        for other in columns[1:]:
            if not _agree(columns[0], other, as_labels=name in ("task_id", "attempt")):
                raise InputError(
                    f"{self.source.path} has the columns {columns[0].name!r} and {other.name!r}, and either "
                    f"might be the {name}. Say which it is with --column {name}=NAME."
                )
        return columns[0] if columns else None

    def need(self, name: str) -> Column:
        if (column := self.find(name)) is None:
            fix = f"Say which it is with --column {name}=NAME." if name in USUAL_NAMES else ""
            raise self._no_column(name, fix)
        return column

    @cached_property
    def meanings(self) -> dict[int, str]:
        """Our name for each column that has one, by its place in the header."""
        return {index: ours for ours in USUAL_NAMES for index in self.names.matches(ours, self.header)}

    def texts(self) -> dict[int, list[tuple[str, str]]]:
        """The observation and the action on each line."""
        observations, actions = (
            column.text if column else [""] * len(self.rows) for column in map(self.find, TEXT_COLUMNS)
        )
        found = zip(self.rows["line"], observations, actions, strict=True)
        return {line: [(observation, action)] for line, observation, action in found}

    def _no_column(self, name: str, fix: str) -> InputError:
        present = ", ".join(repr(each[:40]) for each in self.header[:30])
        return InputError(f"{self.source.path} has no column {name!r}; it has {present}. {fix}".strip())


def _frame(lines: list[int], columns: dict[str, list]) -> pl.DataFrame:
    cells = (pl.Series(name, values, pl.String) for name, values in columns.items())
    return pl.DataFrame([pl.Series("line", lines, pl.Int64), *cells])


def _agree(first: Column, second: Column, as_labels: bool) -> bool:
    """Two columns of labels agree if they group the rows alike, as a question and its id do."""
    if not as_labels:
        return first.text.equals(second.text)
    pairs = pl.DataFrame({"first": first.text, "second": second.text}).n_unique()
    return pairs == first.text.n_unique() == second.text.n_unique()
