"""The one reader of Excel workbooks. Like the reader of CSV, it hands cells over as text."""

import warnings
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any

from .errors import InputError
from .sources import opened_archive, refuse_if_too_large
from .tables import MAX_TITLE_LINES, NumberedRows, likeness_to_header

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
_NAMES_IN_A_TABLE = 2  # Any sheet with this many known names in a row might be the one that is meant.


def read_workbook(path: Path, is_known: Callable[[str], bool]) -> tuple[list[str], NumberedRows]:
    """The header, and each row with its number and a cell for each name in the header.

    A title above the header, blank rows and repeats of the header are skipped.

    Args:
        path: The workbook.
        is_known: Whether the caller understands a column's name. This finds the sheet and the header.
    """
    rows = _rows(path, is_known)
    _, header = next(rows)
    return [name.strip() for name in header], rows


def _rows(path: Path, is_known: Callable[[str], bool]) -> NumberedRows:
    """The header comes first."""
    from openpyxl import load_workbook  # It is slow to import, and few logs need it.

    with opened_archive(path, "an Excel workbook") as archive:
        refuse_if_too_large(path, sum(member.file_size for member in archive.infolist()))
        assert archive.fp
        with warnings.catch_warnings(action="ignore"):  # They concern styles that a saved copy would lose.
            workbook = load_workbook(archive.fp, read_only=True, data_only=True, keep_links=False)
        sheet, number, header = _find_header(path, workbook, is_known)
        yield number, header
        rows = sheet.iter_rows(min_row=number + 1, max_col=len(header))
        for row_number, row in enumerate(rows, start=number + 1):
            cells = list(map(_text, row))
            if any(map(str.strip, cells)) and cells != header:
                yield row_number, cells


def _find_header(path: Path, workbook: Any, is_known: Callable[[str], bool]) -> tuple[Any, int, list[str]]:
    """The sheet, the number and the cells of the header, which is the row with the most known names."""
    headers = []
    for sheet in workbook.worksheets:
        if sheet.sheet_state != "visible":
            continue
        sheet.reset_dimensions()  # Some programs record too small a size, which would hide rows.
        top = [list(map(_text, row)) for row in islice(sheet.iter_rows(), MAX_TITLE_LINES)]
        header = max(top, key=lambda cells: likeness_to_header(cells, is_known), default=[])
        known, filled = likeness_to_header(header, is_known)
        if filled:
            headers.append((known, sheet, top.index(header) + 1, header))
    if not headers:
        raise InputError(f"{path} has no header in the first {MAX_TITLE_LINES} rows of a visible sheet.")
    enough = min(_NAMES_IN_A_TABLE, max(known for known, *_ in headers))
    best = [(sheet, number, header) for known, sheet, number, header in headers if known >= enough]
    if len(best) > 1:
        titles = ", ".join(repr(sheet.title) for sheet, *_ in best)
        raise InputError(f"{path} has the sheets {titles}, and any might be the table. Hide all but one.")
    return best[0]


def _text(cell: Any) -> str:
    """A percentage keeps its sign, as on the screen, so that its scale is never in doubt."""
    value = cell.value
    if type(value) in (int, float) and "%" in (shown := cell.number_format):
        # A sign in quotes or after a backslash is only a label, and multiplies nothing.
        is_label = '%"' in shown or "\\%" in shown
        return f"{value if is_label else value * 100:.15g}%"
    return "" if value is None else str(value)
