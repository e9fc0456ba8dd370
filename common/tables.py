"""The one reader of users' CSV and its relatives. It hands cells over as text, a row at a time."""

import csv
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path

from .errors import InputError
from .sources import MAX_LINE_BYTES, Source, read_lines

TABLE_SUFFIXES = (".csv", ".tsv")
SEPARATORS = ",;\t|"
MAX_TITLE_LINES = 50
_SNIFFED_CHARACTERS = 100_000  # Only this much of each line is read to find the header.

NumberedRows = Iterator[tuple[int, list[str]]]


def read_table(path: Path, is_known: Callable[[str], bool]) -> tuple[list[str], NumberedRows]:
    """The header, and each row with the line that it starts on and a cell for each name in the header.

    A title above the header, blank rows and repeats of the header are skipped.

    Args:
        path: The file, compressed or not.
        is_known: Whether the caller understands a column's name. This finds the header and the separator.
    """
    # The limit belongs to the whole process, so it is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))
    top = [line[:_SNIFFED_CHARACTERS] for line in islice(read_lines(path), MAX_TITLE_LINES)]
    candidates = [
        (index, separator) for index, line in enumerate(top) if line.strip() for separator in SEPARATORS
    ]
    if not candidates:
        raise InputError(f"{path} has no header in its first {MAX_TITLE_LINES} lines.")

    def likeness(candidate: tuple[int, str]) -> tuple[int, int]:
        index, separator = candidate
        cells = next(csv.reader([top[index]], delimiter=separator, skipinitialspace=True), [])
        return likeness_to_header(cells, is_known)

    rows = _rows(Source(path), *max(candidates, key=likeness))
    _, header = next(rows)
    return [name.strip() for name in header], rows


def likeness_to_header(cells: Iterable[str], is_known: Callable[[str], bool]) -> tuple[int, int]:
    """How many of a row's cells are known names, and how many are filled."""
    names = [cell.strip() for cell in cells if cell.strip()]
    return sum(map(is_known, set(names))), len(names)


def _rows(source: Source, title_lines: int, separator: str, padded: bool = False) -> NumberedRows:
    """The header comes first. `padded` allows spaces after a closing quote, and is slower."""
    lines = islice(read_lines(source.path), title_lines, None)
    if padded:
        lines = _without_space_after_quotes(lines, separator)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    first = line = title_lines + 1
    try:
        header = next(reader)
        yield line, header
        width, line = len(header), first + reader.line_num
        # Files that were joined may have a BOM at each seam.
        repeats = (
            header,
            ["\ufeff" + header[0], *header[1:]],
        )
        may_be_skipped = {"", *(names[0].strip() for names in repeats)}
        last_short_row = (0, 0)  # The line that it starts on, and the line after it.
        for cells in reader:
            start, line = line, first + reader.line_num
            if len(cells) == width and cells[0].strip() not in may_be_skipped:
                yield start, cells  # Nearly every row is like this one, and needs none of the checks below.
                continue
            if not any(map(str.strip, cells)) or cells in repeats:
                continue
            if len(cells) < width:
                last_short_row = start, line
                cells += [""] * (width - len(cells))
            elif len(cells) > width:
                if any(map(str.strip, cells[width:])):
                    advice = f"Quote any with a {separator!r}."
                    raise source.error(start, f"this row has more cells than the header's {width}. {advice}")
                del cells[width:]
            yield start, cells
    except csv.Error as error:
        if "expected after" in str(error) and not padded:
            yield from (row for row in _rows(source, title_lines, separator, padded=True) if row[0] >= line)
            return
        if "field limit" in str(error):
            cause = f"a cell is over {MAX_LINE_BYTES >> 20} MiB, the limit, or its quote is never closed."
            raise source.error(line, f"{cause} Mend or remove the row.") from None
        cause = f"a quote is unmatched, or the file is cut off ({error})."
        raise source.error(line, f"{cause} Write a quote in a cell as two.") from None
    if last_short_row[1] == line and not _ends_with_line_break(source.path):
        raise source.error(last_short_row[0], "the last line is cut off. Complete it or remove it.")


def _without_space_after_quotes(lines: Iterable[str], separator: str) -> Iterator[str]:
    """Drop the spaces between a cell's closing quote and its end. No text inside a cell is changed."""
    end = re.escape(separator)
    padding = rf"(?:(?!{end})[^\S\n])++(?={end}|$)"
    quoted_cell = re.compile(rf'((?:^|{end}) *+"(?:[^"]++|"")*+)(")?(?:{padding})?')
    in_quotes = False

    def unpadded(cell: re.Match[str]) -> str:
        nonlocal in_quotes
        in_quotes = not cell[2]
        return cell[1] + (cell[2] or "")

    for line in lines:
        # A cell that goes on from the line before is lent an opening quote.
        lent = '"' if in_quotes else ""
        yield quoted_cell.sub(unpadded, lent + line).removeprefix(lent)


def _ends_with_line_break(path: Path) -> bool:
    return deque(read_lines(path), maxlen=1)[0].endswith("\n")
