"""CSV and its relatives, as cells of text with the line that each row starts on."""

import csv
import io
from collections.abc import Callable

import polars as pl

from ..common.errors import InputError
from .source import Source, as_text, read_whole

SEPARATORS = ",;\t|"
MAX_TITLE_LINES = 50


def read_delimited(source: Source, is_known: Callable[[str], bool]) -> tuple[list[str], pl.DataFrame]:
    """The header, and the rows: `line`, then a column for each name in the header."""
    text = as_text(read_whole(source.path), source.path).replace("\r\n", "\n").replace("\r", "\n")
    *top, _ = (text + "\n").split("\n", MAX_TITLE_LINES)
    # The header is the line with the most names that we know, under whichever separator gives the most.
    candidates = [(skip, sep, _cells(line, sep)) for skip, line in enumerate(top) for sep in SEPARATORS]
    skip, separator, header = max(
        candidates, key=lambda each: (sum(map(is_known, set(each[2]))), sum(map(bool, each[2])))
    )
    if not any(header):
        raise InputError(f"{source.path} has no header in its first {MAX_TITLE_LINES} lines.")
    body = text[sum(len(line) + 1 for line in top[:skip]) :]
    schema = {str(index): pl.String for index in range(len(header) + 1)}
    try:
        rows = pl.read_csv(
            body.encode(),
            has_header=False,
            separator=separator,
            schema=schema,
            missing_columns="insert",
            truncate_ragged_lines=True,
        )
    except pl.exceptions.PolarsError as error:
        line = skip + _first_misquoted(body, separator)
        cause = str(error).partition("\n")[0][:80]
        raise source.error(
            line, f"a quote is unmatched, or the file is cut off ({cause}). Write a quote in a cell as two."
        ) from None

    breaks = pl.sum_horizontal(pl.all().str.count_matches("\n", literal=True)) if '"' in body else pl.lit(0)
    lines_taken = pl.repeat(1, pl.len(), dtype=pl.Int64) + breaks
    rows = rows.select((skip + 1 + lines_taken.cum_sum() - lines_taken).alias("line"), pl.all())[1:]
    overflow = str(len(header))
    if not (long := rows.filter(pl.col(overflow).str.strip_chars() != "")).is_empty():
        raise source.error(
            long["line"][0],
            f"this row has more cells than the header's {len(header)}. Quote any with a {separator!r}.",
        )
    if len(rows) and not body.endswith("\n"):
        last = "\n".join(body.rsplit("\n", skip + body.count("\n") + 2 - rows["line"][-1])[1:])
        if last.strip() and len(_cells(last, separator)) < len(header):
            raise source.error(rows["line"][-1], "the last line is cut off. Complete it or remove it.")
    return header, rows.drop(overflow)


def _cells(row: str, separator: str) -> list[str]:
    try:
        return [
            cell.strip() for cell in next(csv.reader([row], delimiter=separator, skipinitialspace=True), [])
        ]
    except csv.Error:  # a cell too long for the csv module, and so for a header
        return row.split(separator)


def _first_misquoted(body: str, separator: str) -> int:
    """Polars doesn't say where it failed."""
    reader = csv.reader(io.StringIO(body), delimiter=separator, strict=True)
    good = 0
    try:
        for _ in reader:
            good = reader.line_num
    except csv.Error:
        return good + 1
    return next((n for n, line in enumerate(body.split("\n"), start=1) if line.count('"') % 2), 1)
