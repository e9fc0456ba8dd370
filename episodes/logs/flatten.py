"""JSON records of whole episodes, ours or chat logs, as a log's rows."""

from array import array
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from math import nan
from typing import NamedTuple

import numpy as np
import polars as pl

from ...common.digests import short_digest
from ...common.json_files import Record
from ..jsonl import as_episode
from ..records import Episode, LostEpisode, Provenance, ScoreKind
from .chat import Conversations, chat_as_record, is_chat
from .columns import NO_COLUMN, ColumnNames
from .log import (
    LOST_SCHEMA,
    STATED,
    Log,
    check_row_count,
    first_where,
    guess_kind,
    refuse_reserved,
    score_column,
)
from .outcomes import join_outcomes
from .table import StepTable
from .tasks import find_tasks

_EPISODE_SCHEMA = {
    "line": pl.Int64,
    "group": pl.String,
    "task_id": pl.String,
    "attempt": pl.String,
    "success": pl.Boolean,
    "withheld": pl.Boolean,
    "crashed": pl.Boolean,
    "steps": pl.Int64,
}
_NO_OUTCOME = pl.col("success").is_null()
_LONGEST_LABEL = 100  # Longer text is compared by its digest, which takes less memory.


class LogEntry(NamedTuple):
    line: int
    record: Record  # As the file has it.
    episode: Episode | LostEpisode
    unreadable: list[str]  # The confidence tags of a chat that hold no percentage.


def entries(found: Conversations, names: ColumnNames) -> Iterator[LogEntry]:
    """Each record as an episode. A chat with no task gets an empty id, and one with no attempt its line."""
    source = found.source
    for line, record in found.records:
        for ours, theirs in names.given.items():
            if theirs in record:
                record[ours] = record[theirs]
            elif theirs == NO_COLUMN:
                record.pop(ours, None)
            elif not (record.get("error") or names.joined):
                raise source.error(line, f"there is no key {theirs!r}. Check its spelling in --column.")
        keyed, unreadable = record, []
        if is_chat(record):
            keyed = chat_as_record(record, source, line, names)
            unreadable = [step["unreadable"] for step in keyed.get("steps", ()) if step.get("unreadable")]
        elif record.get("error") and "steps" not in record:
            keyed = {"task_id": "", "attempt": line} | record
        elif names.joined:
            keyed = {"task_id": "", "attempt": line} | record | {"success": record.get("success") == 1}
        yield LogEntry(line, record, as_episode(keyed, source, line), unreadable)


def flatten(found: Conversations, names: ColumnNames, outcomes: StepTable | None = None) -> Log:
    """Turn episodes into a row for each step, keeping none of their text."""
    source, is_known = found.source, cache(names.is_known)
    episodes, lost = [], []
    ids: list[tuple[int, Record]] = []
    unnamed: list[tuple[int, Record]] = []
    steps = _StepColumns()
    declared: dict[str, ScoreKind] = {}
    provenances: dict[str, Provenance] = {}  # They are keyed by repr, since `sampling` can't be hashed.
    first_unreadable = first_crash = None
    only_chats = True
    for line, record, episode, unreadable in entries(found, names):
        if outcomes:
            labels = {key: value for key, value in record.items() if isinstance(value, str | int | float)}
            ids.append((line, {key: value for key, value in labels.items() if is_known(key)}))
        group = _group(record, names.by) if names.by else ""
        if isinstance(episode, LostEpisode) or not episode.steps:
            lost.append((line, group, episode.task_id or None))
            continue
        if group is None:
            raise source.error(
                line, f"there is no {names.by!r} to group by. The keys here are {list(record)}."
            )
        for name, kind in episode.score_kinds.items():
            if declared.setdefault(name, kind) != kind:
                raise source.error(line, f"score {name!r} is of another kind here than before. Rename one.")
        if episode.provenance:
            provenances[repr(episode.provenance)] = episode.provenance
        if not episode.task_id:
            unnamed.append((line, _labels(record, episode)))
        crashed = bool(episode.error) and not episode.success
        if crashed and not first_crash:
            first_crash = f"The first crash is at {source.unit} {line}: {episode.error.strip()[-200:]!r}."
        if unreadable and not first_unreadable:
            first_unreadable = line, unreadable[0]
        only_chats &= is_chat(record)
        identity = line, group, episode.task_id or None, str(episode.attempt)
        episodes.append((*identity, episode.success, episode.withheld, crashed, len(episode.steps)))
        steps.add(episode)
        check_row_count(len(steps.stated), source)

    notes = [*found.notes, *([first_crash] if first_crash else [])]
    nothing_stated = np.isnan(steps.stated).all()
    if first_unreadable:
        line, tag = first_unreadable
        fault = f"the confidence {tag!r:.60} can't be read. Write a percentage, as in <conf>85</conf>."
        if nothing_stated:
            raise source.error(line, fault)
        notes.append(f"At {source.unit} {line}, {fault}")

    frame = pl.DataFrame(episodes, _EPISODE_SCHEMA, orient="row")
    lost_rows = pl.DataFrame(lost, {"line": pl.Int64, **LOST_SCHEMA}, orient="row")
    if outcomes:
        joined = join_outcomes(StepTable.from_records(source, ids, names, is_known), outcomes, notes)
        frame = _with_outcomes(frame, joined)
        lost_rows = lost_rows.update(joined.drop("success"), on="line")
    if unnamed and frame["task_id"].is_null().all():
        table = StepTable.from_records(source, unnamed, names, keep=lambda _: True)
        if (task_ids := find_tasks(table, frame["group"], notes)) is not None:
            frame = frame.with_columns(task_id=task_ids)

    refuse_reserved(steps.other_scores, source)
    scores = steps.scores(with_stated=not (only_chats and nothing_stated))
    rows = frame.with_columns(step=pl.int_ranges("steps")).drop("steps").explode("step")
    rows = rows.with_columns(
        *(pl.Series(score_column(name), values, nan_to_null=True) for name, values in scores.items()),
        prompt_cut=pl.Series(np.asarray(steps.prompt_cut, dtype=bool)),
        reply_cut=pl.Series(np.asarray(steps.reply_cut, dtype=bool)),
        tokens=pl.Series(np.asarray(steps.tokens)).replace(0, None),
    )
    kinds = {name: declared.get(name) or guess_kind(rows[score_column(name)]) for name in scores}
    for name, kind in kinds.items():
        if kind.probability and (row := first_where(rows, ~pl.col(score_column(name)).is_between(0, 1))):
            raise source.error(
                row["line"], f"score {name!r} is outside 0 to 1, though `score_kinds` calls it a probability."
            )
    lost_rows = pl.concat(each.select(*LOST_SCHEMA) for each in (lost_rows, frame.filter(_NO_OUTCOME)))
    return Log(source, rows.filter(~_NO_OUTCOME), kinds, tuple(provenances.values()), lost_rows, tuple(notes))


def _with_outcomes(episodes: pl.DataFrame, joined: pl.DataFrame) -> pl.DataFrame:
    """An episode that the second file leaves out has no outcome, unless it crashed or a gate stopped it."""
    episodes = episodes.with_columns(success=pl.when(pl.col("withheld") | pl.col("crashed")).then(False))
    episodes = episodes.update(joined, on="line", maintain_order="left")
    return episodes.with_columns(pl.col("crashed") & ~pl.col("success").fill_null(False))


class _StepColumns:
    """Each step's numbers, in compact arrays."""

    def __init__(self) -> None:
        self.stated, self.prompt_cut, self.reply_cut = array("d"), array("b"), array("b")
        self.tokens = array("I")
        # For each other score: the rows that have it, and its values there.
        self.other_scores = defaultdict(lambda: (array("q"), array("d")))

    def add(self, episode: Episode) -> None:
        for step in episode.steps:
            for name, value in step.scores.items():
                rows, values = self.other_scores[name]
                rows.append(len(self.stated))
                values.append(nan if value is None else value)
            self.stated.append(nan if step.confidence is None else step.confidence)
            self.prompt_cut.append(step.prompt_cut)
            self.reply_cut.append(step.reply_cut)
            self.tokens.append(len(step.tokens))

    def scores(self, with_stated: bool) -> dict[str, np.ndarray]:
        scores = {STATED: np.asarray(self.stated)} if with_stated else {}
        for name, (rows, values) in self.other_scores.items():
            scores[name] = np.full(len(self.stated), nan)
            scores[name][rows] = values
        return scores


def _labels(record: Record, episode: Episode) -> Record:
    """Whatever might tell which task a record with no `task_id` belongs to."""
    labels = {"first message": episode.steps[0].observation}
    for key, value in record.items():
        if isinstance(value, str | int) and key not in ("task_id", "reward", "error"):
            labels[key] = str(value)
    return {key: short_digest(text) if len(text) > _LONGEST_LABEL else text for key, text in labels.items()}


def _group(record: Record, by: str) -> str | None:
    provenance = record.get("provenance")
    value = record.get(by, provenance.get(by) if isinstance(provenance, dict) else None)
    return None if value is None else str(value)
