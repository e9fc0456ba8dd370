"""Which rows share a task or an episode. Every interval and guarantee rests on this, so it is never guessed."""

from collections.abc import Iterator

import polars as pl

from ...common.errors import InputError
from .cells import Column
from .columns import NO_COLUMN, SCORE_PREFIX, plain_name
from .table import StepTable

# A column with more distinct values than this share of its rows repeats too little to be grouping them.
_MOSTLY_DISTINCT = 0.9


def find_tasks(table: StepTable, groups: pl.Series, notes: list[str]) -> pl.Series | None:
    """Each row's task, or None if each row is a task of its own. What was assumed is added to `notes`."""
    if table.names.is_absent("task_id"):
        return None
    column = table.find("task_id") or _repeating_id(table)
    if column:
        note_other_name(table, "task_id", column, notes)
        return column.labels()
    for other in _unexplained(table, also=("attempt", "prompt")):
        if _groups_rows(other, groups):
            raise InputError(
                f"{table.source.path} has no task_id, and {other.name!r} repeats, so some rows may be of one task. "
                "Add a task_id, or name it with --column task_id=NAME. "
                f"If each row is a task of its own, say --column task_id={NO_COLUMN}."
            )
    notes.append("There is no task_id, so each row is taken as a task of its own.")
    return None


def check_rows_are_attempts(table: StepTable, rows: pl.DataFrame) -> None:
    """For a table with no attempt or step: refuse it if some other column counts up within its tasks."""
    if table.names.is_absent("step"):
        return
    for other in _unexplained(table):
        number = other.text.str.strip_suffix(".0").cast(pl.Int32, strict=False)
        if number.has_nulls():
            continue
        tasks = rows.select("group", "task_id", number=number).group_by("group", "task_id")
        counts = tasks.agg(
            rows=pl.len(), distinct=pl.n_unique("number"), low=pl.min("number"), high=pl.max("number")
        )
        has_no_gaps = (counts["distinct"] == counts["high"] - counts["low"] + 1).all()
        is_flag = (counts["distinct"] <= 2).all() and (counts["distinct"] < counts["rows"]).any()
        if has_no_gaps and counts["low"].is_in([0, 1]).all() and not is_flag:
            raise InputError(
                f"{table.source.path} has no attempt or step column, and {other.name!r} counts up within each "
                "task. Say what it counts, with --column step=NAME or --column attempt=NAME. "
                f"If each row is a whole attempt, say --column step={NO_COLUMN}."
            )


def note_other_name(table: StepTable, ours: str, column: Column, notes: list[str]) -> None:
    if ours not in table.names.given and plain_name(column.name) != plain_name(ours):
        notes.append(f"{column.name!r} is read as {ours}.")


def _repeating_id(table: StepTable) -> Column | None:
    """An `id` that repeats names tasks. One that doesn't may just number the rows."""
    for column in _unexplained(table):
        if plain_name(column.name) == "id" and column.text.n_unique() < len(column.text):
            return column
    return None


def _unexplained(table: StepTable, also: tuple[str, ...] = ()) -> Iterator[Column]:
    """The loaded columns that have no meaning yet, and those with one of the meanings in `also`."""
    for index, name in enumerate(table.header):
        meaning = table.meanings.get(index)
        explained = meaning or plain_name(name) in table.names.claimed or SCORE_PREFIX.match(name)
        if str(index) in table.rows.columns and (meaning in also or not explained):
            yield table.column(index)


def _groups_rows(column: Column, groups: pl.Series) -> bool:
    """Whether its values repeat inside the groups of `--by`, without being the same throughout each."""
    filled = pl.DataFrame({"group": groups, "text": column.text}).filter(pl.col("text") != "")
    repeats = filled["group"].n_unique() < filled.n_unique() <= _MOSTLY_DISTINCT * len(filled)
    return repeats and not column.is_measurement()
