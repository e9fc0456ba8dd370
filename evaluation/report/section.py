"""A table and curves that a command adds to its report, and prints."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rich.console import Console

from ..resampling import Estimate
from .terminal import plain, print_notes, print_table

Points = Sequence[tuple[int, float]]


@dataclass(frozen=True)
class Curves:
    """AUROCs against a count."""

    title: str
    caption: str
    x: str
    lines: Mapping[str, Points]


@dataclass(frozen=True)
class Section:
    title: str
    header: Sequence[str]
    rows: Mapping[str, Sequence[Estimate | str]]  # by label
    note: str = ""
    curves: Sequence[Curves] = ()


def print_sections(
    sections: Sequence[Section], notes: Sequence[str] = (), console: Console | None = None
) -> None:
    console = console or Console()
    for section in sections:
        console.print(plain(section.title, "bold"))
        rows = (
            [label, *(c if isinstance(c, str) else c.short for c in cells)]
            for label, cells in section.rows.items()
        )
        print_table(console, ["[95% interval]", *section.header], rows)
        print_notes(console, [section.note] if section.note else [])
        console.print()
    print_notes(console, notes)
