"""Outcomes from a second file, joined on by id. Whatever finds no partner, or several, is counted."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import polars as pl

from ...common.errors import InputError
from ...common.json_files import read_records
from .cells import Column
from .columns import OTHER_OUTCOME_NAMES, ColumnNames, is_id, plain_name
from .table import StepTable

_IDENTITY = ("task_id", "attempt")
_BETWEEN_IDS = "\x1f"  # The ASCII unit separator keeps the ids of a key apart.


class _SharedId(NamedTuple):
    in_log: Column
    in_outcomes: Column
    meaning: str | None  # "task_id", "attempt", "by", or None for an id that we know nothing more of.


def read_outcomes(path: Path, names: ColumnNames) -> StepTable:
    """A table with a row for each episode."""
    if not path.is_file():
        raise InputError(f"There is no file of outcomes at {path}.")
    table = StepTable.from_file(path, names) or StepTable.from_records(
        *read_records(path), names, names.is_known
    )
    if table.rows.is_empty():
        raise InputError(f"{path} holds no outcome.")
    return table


def join_outcomes(
    log: StepTable, outcomes: StepTable, notes: list[str], steps: pl.Series | None = None
) -> pl.DataFrame:
    """Match each of a log's rows with its outcome.

    Args:
        log: Its rows are whole episodes, or steps.
        outcomes: What `read_outcomes` gave.
        notes: What was matched and what was not is added to these.
        steps: Each row's step, if the rows are steps.

    Returns:
        For each row: its `line`, the `key` that was matched, whether it `starts` an episode, and `success`, which
        is null if unknown. There is a `task_id` too if only the outcomes name the tasks.
    """
    success = _outcome_column(outcomes)
    log, outcomes = _with_own_names(log, outcomes)
    rows = log.rows.select("line", step=0 if steps is None else steps)
    shared = _shared_ids(log, outcomes, rows["step"])
    rows = rows.with_columns(key=_key([each.in_log for each in shared]))
    rows = rows.with_columns(starts=pl.col("step") == pl.min("step").over("key"))
    rows = rows.with_columns(shares_its_id=pl.col("starts").sum().over("key") > 1)
    if rows["shares_its_id"].any() and all(each.meaning in ("task_id", "by") for each in shared):
        raise InputError(
            f"{log.source.path} has several attempts at a task, and {outcomes.source.path} names only the task. "
            "Give both files an `attempt` or an `id` for each episode."
        )
    listed = outcomes.rows.select(key=_key([each.in_outcomes for each in shared]), success=success.outcomes())
    if not log.find("task_id") and (tasks := outcomes.find("task_id")):
        listed = listed.with_columns(task_id=tasks.labels())
    by_key = listed.group_by("key", maintain_order=True).agg(
        pl.exclude("key").drop_nulls().first(),
        times=pl.len(),
        disagree=pl.any_horizontal(pl.exclude("key").drop_nulls().n_unique() > 1),
    )
    # A row with no id matches nothing, not even another with no id.
    rows = rows.join(by_key.filter(pl.col("key") != ""), on="key", how="left", maintain_order="left")
    if rows["times"].is_null().all():
        raise InputError(
            f"No episode of {log.source.path} is in {outcomes.source.path}. By {_names(shared)}, the log's first is "
            f"{_example(rows)}, and the outcomes' first is {_example(listed)}. Spell the ids alike."
        )
    notes.append(f"Outcomes are joined on from {outcomes.source.path.name} by {_names(shared)}.")
    notes += _what_did_not_match(rows.filter("starts"), by_key)
    is_sure = ~pl.col("shares_its_id") & ~pl.col("disagree")
    rows = rows.with_columns(success=pl.when(is_sure).then("success"))
    if rows["success"].is_null().all():
        raise InputError(f"No episode of {log.source.path} gets an outcome. {' '.join(notes)}")
    return rows.drop("step", "shares_its_id", "times", "disagree")


def _outcome_column(outcomes: StepTable) -> Column:
    for name in ("success", *OTHER_OUTCOME_NAMES):
        if column := outcomes.find(name):
            return column
    return outcomes.need("success")


def _with_own_names(log: StepTable, outcomes: StepTable) -> tuple[StepTable, StepTable]:
    """A name that the user gave may belong to either file, and has to belong to one."""
    own_log, own_outcomes = (replace(each, names=each.names.within(each.header)) for each in (log, outcomes))
    for ours in log.names.given.keys() - own_log.names.given.keys() - own_outcomes.names.given.keys():
        log.need(ours)
    return own_log, own_outcomes


def _shared_ids(log: StepTable, outcomes: StepTable, steps: pl.Series) -> list[_SharedId]:
    """The ids that have one name in both files, and the task and attempt by any name if those fall short."""
    shared = []
    places = {plain_name(name): index for index, name in enumerate(outcomes.header)}
    for index, name in enumerate(log.header):
        meaning = "by" if plain_name(name) == plain_name(log.names.by or "?") else log.meanings.get(index)
        if plain_name(name) in places.keys() - {""} and (is_id(name) or meaning in (*_IDENTITY, "by")):
            shared.append(_SharedId(log.column(index), outcomes.column(places[plain_name(name)]), meaning))
    of_episodes = [each.in_log for each in shared if each.meaning != "task_id"]
    if not of_episodes or pl.DataFrame({"key": _key(of_episodes), "step": steps}).is_duplicated().any():
        for ours in _IDENTITY:
            in_log, in_outcomes = log.find(ours), outcomes.find(ours)
            if in_log and in_outcomes and all(each.meaning != ours for each in shared):
                shared.append(_SharedId(in_log, in_outcomes, ours))
    if all(each.meaning == "by" for each in shared):
        ids = [
            name
            for index, name in enumerate(log.header)
            if is_id(name) or log.meanings.get(index) in _IDENTITY
        ]
        fix = (
            f"Give it a column named as in the log: {', '.join(ids)}." if ids else "Give both files an `id`."
        )
        raise InputError(f"{outcomes.source.path} shares no id with {log.source.path}. {fix}")
    for each in shared:
        _refuse_shifted_numbers(each)
    return shared


def _refuse_shifted_numbers(shared: _SharedId) -> None:
    """If one file counts from 0 and the other from 1, most ids would match, each with its neighbour."""
    first, second = (column.tidied().cast(pl.Int64, strict=False) for column in shared[:2])
    if (first.min(), second.min()) not in ((0, 1), (1, 0)):
        return
    from_zero, from_one = (first, second) if first.min() == 0 else (second, first)
    if (from_zero + 1).max() == from_one.max():
        raise InputError(
            f"{shared.in_log.name!r} counts from {first.min()} in {shared.in_log.source.path}, and from "
            f"{second.min()} in {shared.in_outcomes.source.path}. Number them alike."
        )


def _key(columns: list[Column]) -> pl.Series:
    """The ids of each row as one text, which is empty if any of them is."""
    ids = {}
    for index, column in enumerate(columns):
        text = column.tidied()
        if plain_name(column.name) == "traceid":  # Tools print its hexadecimal digits in several ways.
            text = text.str.to_lowercase().str.strip_prefix("0x")
        ids[str(index)] = text.replace("", None)
    return pl.DataFrame(ids).select(pl.concat_str(pl.all(), separator=_BETWEEN_IDS).fill_null("")).to_series()


def _what_did_not_match(episodes: pl.DataFrame, by_key: pl.DataFrame) -> list[str]:
    matched = episodes.filter(pl.col("times").is_not_null())
    faults = {
        "Episodes with no outcome there": episodes.filter(pl.col("success").is_null()),
        "Episodes that share an id, and so get no outcome": matched.filter("shares_its_id"),
        "Ids there that match no episode": by_key.join(matched, on="key", how="anti", maintain_order="left"),
        "Ids there twice or more, in rows that agree": by_key.filter(
            pl.col("times") > 1, ~pl.col("disagree")
        ),
        "Ids there in rows that disagree, and so give no outcome": by_key.filter("disagree"),
    }
    return [f"{what}: {len(rows):,}, such as {_example(rows)}." for what, rows in faults.items() if len(rows)]


def _names(shared: list[_SharedId]) -> str:
    return " and ".join(each.in_outcomes.name for each in shared)


def _example(rows: pl.DataFrame) -> str:
    return ", ".join(repr(part[:60]) for part in rows["key"][0].split(_BETWEEN_IDS))
