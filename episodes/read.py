"""Any file of episodes as a log: ours, a table, or another tool's."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

from ..common.errors import InputError
from ..common.json_files import Record, read_records
from ..common.sources import AnyPath, Source, format_suffix
from .jsonl import is_lost
from .logs import api_calls, atif, inspect_logs, spans
from .logs.chat import NAME_THE_OUTCOME, Conversations, is_chat
from .logs.columns import SCORE_PREFIX, ColumnNames
from .logs.flatten import entries, flatten
from .logs.log import Log, checked
from .logs.outcomes import read_outcomes
from .logs.table import StepTable
from .logs.table_log import table_as_log
from .records import Episode, LostEpisode

logger = logging.getLogger(__name__)

NO_OUTCOME = "Its outcome is not recorded."
RUN_EPISODES = Path("episodes", "test.jsonl")


def read_log(
    path: AnyPath,
    *,
    by: str | None = None,
    columns: Mapping[str, str] | None = None,
    scores: Sequence[str] = (),
    outcomes: AnyPath | None = None,
) -> Log:
    """Read and check the steps of a file, without their text.

    Args:
        path: An episode file, a table, a run's folder, or another tool's log.
        by: A column or key whose values split the file into groups.
        columns: The file's names for ours, such as `{"success": "won"}`.
        scores: Further columns of a table to read as scores.
        outcomes: A table whose outcomes are joined on by id, in place of the log's own.
    """
    names = ColumnNames(columns or {}, by, tuple(scores), joined=outcomes is not None)
    joined = None if outcomes is None else read_outcomes(Path(outcomes), names)
    found = _read(episode_file(Path(path)), names)
    if isinstance(found, StepTable):
        return checked(table_as_log(found, joined))
    log = checked(flatten(found, names, joined))
    for name in scores:
        log.score(name)  # All of an episode file's scores are read, so this only refuses a wrong name.
    return log


def read_texts(
    path: Path, lines: set[int], columns: Mapping[str, str] | None = None
) -> dict[int, list[tuple[str, str]]]:
    """The observations and actions on some lines. A log leaves them out, as they are most of a file."""
    names = ColumnNames(columns or {}, joined=True)  # The text is wanted wherever the outcomes came from.
    found = _read(path, names, lines)
    if isinstance(found, StepTable):
        return found.texts()
    wanted = replace(found, records=(each for each in found.records if each[0] in lines))
    return {
        entry.line: [(step.observation, step.reply or step.action) for step in entry.episode.steps]
        for entry in entries(wanted, names)
        if isinstance(entry.episode, Episode)
    }


def read_whole_episodes(
    path: AnyPath, *, columns: Mapping[str, str] | None = None, outcomes: AnyPath | None = None
) -> Iterator[Episode | LostEpisode]:
    """A log's episodes with their text, after the checks that any log gets. What was left out is logged.

    Args:
        path: Anything that `read_log` reads, except a table.
        columns: The file's names for ours, such as `{"success": "won"}`.
        outcomes: A table whose outcomes are joined on by id, in place of the log's own.
    """
    log = read_log(path, columns=columns, outcomes=outcomes)
    names = ColumnNames(columns or {}, joined=outcomes is not None)
    found = _read(log.source.path, names)
    if isinstance(found, StepTable):
        raise InputError(f"{path} is a table. Give episodes or chat messages, which hold what was said.")
    for note in log.notes:
        logger.warning("%s: %s", path, note)
    if len(log.lost):
        logger.warning("%s: %d of the episodes are lost, with no step or no outcome.", path, len(log.lost))
    settled = log.rows.select("line", "task_id", "success").unique().rows_by_key("line", unique=True)
    for line, _, episode, _ in entries(found, names):
        if line in settled:
            task_id, success = settled[line]
            yield replace(episode, task_id=task_id, success=success)
        else:
            cause = "It has no step." if isinstance(episode, Episode) and not episode.steps else NO_OUTCOME
            yield LostEpisode(episode.task_id, episode.attempt, episode.error or cause)


def episode_file(path: Path) -> Path:
    """The file to read for a run's folder. Any other log is read where it is."""
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if not path.is_dir():
        return path
    if (path / RUN_EPISODES).is_file():
        return path / RUN_EPISODES
    if not atif.harbor_trials(path):
        raise InputError(
            f"{path} has no {RUN_EPISODES}. Name a finished run, a Harbor job, or a file of episodes."
        )
    return path


def _read(path: Path, names: ColumnNames, text_lines: set[int] | None = None) -> StepTable | Conversations:
    """With `text_lines`, only the text on those lines is read of a table."""
    if path.is_dir():
        return _lost_without_outcome(atif.read_harbor_job(path), names)
    if format_suffix(path) == ".eval":
        return _lost_without_outcome(inspect_logs.read_archive(path, names), names)
    if table := StepTable.from_file(path, names, text_lines):
        return table
    source, records = read_records(path)
    if (opening := next(records, None)) is None:
        raise InputError(f"{path} holds no episode.")
    records, (_, first) = chain([opening], records), opening
    if converted := _of_another_tool(source, records, first, names):
        return _lost_without_outcome(converted, names)
    if _is_whole_episode(first):
        return Conversations(source, records)
    if text_lines is not None:
        records = (each for each in records if each[0] in text_lines)
    keep = names.needed(list(first), text=text_lines is not None)
    return StepTable.from_records(source, records, names, keep)


def _of_another_tool(
    source: Source, records: Iterator[tuple[int, Record]], first: Record, names: ColumnNames
) -> Conversations | None:
    """The records as chats, if the first is in a format that we convert."""
    if inspect_logs.is_log(first):
        return inspect_logs.read_json_logs(source, records, names)
    if atif.is_trajectory(first):
        return atif.read_trajectories(source, records)
    if spans.holds_spans(first):
        return spans.read_spans(source, records, names)
    # A row of a table may keep the call that it came from, beside its confidence.
    has_a_score = names.matches("confidence", list(first)) or any(map(SCORE_PREFIX.match, first))
    is_row = has_a_score and not is_chat(first)
    if api_calls.is_call(first) and not is_row:
        return api_calls.read_calls(source, records, names)
    return None


def _lost_without_outcome(found: Conversations, names: ColumnNames) -> Conversations:
    """Other tools' formats need not hold an outcome. A log with none at all is refused."""
    keys = [names.given["success"]] if "success" in names.given else ["success", "reward"]

    def marked() -> Iterator[tuple[int, Record]]:
        any_outcome = False
        for number, chat in found.records:
            if any(chat.get(key) is not None for key in keys):
                any_outcome = True
            elif not chat.get("withheld"):
                chat |= {"success": None, "reward": None, "error": chat.get("error") or NO_OUTCOME}
            yield number, chat
        if not any_outcome:
            named = f" under {keys[0]!r}" if "success" in names.given else ""
            raise InputError(f"{found.source.path} holds no outcome{named}. {NAME_THE_OUTCOME}")

    return found if names.joined else replace(found, records=marked())


def _is_whole_episode(record: Record) -> bool:
    """Whether a JSON record is a whole episode, rather than one row of a table."""
    ours = isinstance(record.get("format"), int) or isinstance(record.get("steps"), list)
    return ours or is_chat(record) or (is_lost(record) and "success" not in record)
