"""JSON records of whole episodes, ours or chat logs, as a log's rows."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from math import nan
from typing import NamedTuple

import numpy as np
import polars as pl

from .chat import chat_as_record, is_chat
from .jsonl import Record, as_episode
from .log import STATED, Log, first, guess_kind, refuse_reserved, score_column
from .records import Episode, LostEpisode, Provenance, ScoreKind
from .source import Source


class Entry(NamedTuple):
    line: int
    record: Record
    episode: Episode | LostEpisode


def entries(
    source: Source, records: Iterable[tuple[int, Record]], names: Mapping[str, str]
) -> Iterator[Entry]:
    """Each record as an episode. One with no task gets an empty id, and one with no attempt its line."""
    renamed = {ours: theirs for ours, theirs in names.items() if ours != theirs}
    for line, record in records:
        for ours, theirs in renamed.items():
            if theirs in record:
                record[ours] = record[theirs]
            elif not record.get("error"):
                raise source.error(line, f"there is no key {theirs!r}. Check its spelling in --column.")
        keyed = record
        if is_chat(record):
            keyed = chat_as_record(record, source, line)
            unnamed = {"task_id": "", "attempt": line}
            keyed |= {key: value for key, value in unnamed.items() if keyed[key] is None}
        yield Entry(line, record, as_episode(keyed, source, line))


def flatten(source: Source, found: Iterable[Entry], by: str | None) -> Log:
    episodes = []
    stated = array("d")
    others = defaultdict(lambda: (array("q"), array("d")))  # by name: the rows that have it, and its values
    declared: dict[str, ScoreKind] = {}
    provenances: dict[str, Provenance] = {}  # by repr, as `sampling` can't be hashed
    lost: Counter[str] = Counter()
    only_chats = True
    for line, record, episode in found:
        group = _group(record, by) if by else ""
        if isinstance(episode, LostEpisode) or not episode.steps:
            lost[group or ""] += 1
            continue
        if group is None:
            raise source.error(line, f"there is no {by!r} to group by. The keys here are {list(record)}.")
        for name, kind in episode.score_kinds.items():
            if declared.setdefault(name, kind) != kind:
                raise source.error(line, f"score {name!r} is of another kind here than before. Rename one.")
        if episode.provenance:
            provenances[repr(episode.provenance)] = episode.provenance
        only_chats &= is_chat(record)
        task_id, attempt, steps = episode.task_id or None, str(episode.attempt), episode.steps
        episodes.append((line, group, task_id, attempt, episode.success, episode.withheld, len(steps)))
        for step in steps:
            for name, value in step.scores.items():
                others[name][0].append(len(stated))
                others[name][1].append(nan if value is None else value)
            stated.append(nan if step.confidence is None else step.confidence)

    refuse_reserved(others, source)
    scores = {} if only_chats and np.isnan(stated).all() else {STATED: np.asarray(stated)}
    for name, (places, values) in others.items():
        scores[name] = np.full(len(stated), nan)
        scores[name][places] = values
    rows = _a_row_a_step(episodes).with_columns(
        pl.Series(score_column(name), values, nan_to_null=True) for name, values in scores.items()
    )
    kinds = {name: declared.get(name) or guess_kind(rows[score_column(name)]) for name in scores}
    for name, kind in kinds.items():
        if kind.probability and (row := first(rows, ~pl.col(score_column(name)).is_between(0, 1))):
            raise source.error(
                row["line"], f"score {name!r} is outside 0 to 1, though `score_kinds` calls it a probability."
            )
    return Log(source, rows, kinds, tuple(provenances.values()), lost)


def _a_row_a_step(episodes: list[tuple]) -> pl.DataFrame:
    schema = {
        **{"line": pl.Int64, "group": pl.String, "task_id": pl.String, "attempt": pl.String},
        **{"success": pl.Boolean, "withheld": pl.Boolean, "step": pl.Int64},
    }
    frame = pl.DataFrame(episodes, schema, orient="row")
    return frame.with_columns(step=pl.int_ranges("step")).explode("step")


def _group(record: Record, by: str) -> str | None:
    provenance = record.get("provenance")
    value = record.get(by, provenance.get(by) if isinstance(provenance, dict) else None)
    return None if value is None else str(value)
