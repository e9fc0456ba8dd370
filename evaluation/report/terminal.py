"""Printing in which a file's text stays text."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text


def plain(text: str, style: str = "") -> Text:
    """No markup is read, and control characters are shown, not obeyed."""
    return Text("".join(char if char.isprintable() else ascii(char)[1:-1] for char in text), style)


def print_table(console: Console, header: Sequence[str], rows: Iterable[Sequence[str | Text]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True, padding=(0, 1))
    for name in header:
        table.add_column(plain(name), overflow="fold")
    for row in rows:
        table.add_row(*(plain(cell) if isinstance(cell, str) else cell for cell in row))
    console.print(table)


def print_notes(console: Console, notes: Iterable[str]) -> None:
    for note in notes:
        console.print(plain(note, "dim"))
