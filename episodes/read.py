"""Any file of episodes as a log: ours, a table, or chat messages."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

from ..common.errors import InputError
from ..common.json_files import JSON_SUFFIXES, Record, read_records
from ..common.sources import AnyPath, Source, format_suffix
from ..common.tables import TABLE_SUFFIXES
from .jsonl import is_lost
from .logs.chat import is_chat
from .logs.columns import ColumnNames
from .logs.flatten import LogEntry, entries, flatten
from .logs.log import Log, checked
from .logs.table import StepTable
from .logs.table_log import table_as_log
from .records import Episode, LostEpisode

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
        path: An episode file, a table, a chat log, or a run's folder.
        by: A column or key whose values split the file into groups.
        columns: The file's names for ours, such as `{"success": "won"}`.
        scores: Further columns of a table to read as scores.
        outcomes: A second file, whose outcomes are joined on by id.
    """
    if outcomes is not None:
        raise NotImplementedError("Outcomes can't be joined on from a second file yet.")
    names = ColumnNames(columns or {}, by, tuple(scores))
    match _read(episode_file(Path(path)), names):
        case StepTable() as table:
            return checked(table_as_log(table))
        case source, found:
            log = checked(flatten(source, found, names))
            for name in scores:
                log.score(
                    name
                )  # All of an episode file's scores are read, so this only refuses a wrong name.
            return log


def read_texts(
    path: Path, lines: set[int], columns: Mapping[str, str] | None = None
) -> dict[int, list[tuple[str, str]]]:
    """The observations and actions on some lines. A log leaves them out, as they are most of a file."""
    match _read(path, ColumnNames(columns or {}), lines):
        case StepTable() as table:
            return table.texts()
        case _, found:
            return {
                entry.line: [(step.observation, step.reply or step.action) for step in entry.episode.steps]
                for entry in found
                if isinstance(entry.episode, Episode)
            }


def read_whole_episodes(path: Path, *, outcomes: AnyPath | None = None) -> Iterator[Episode | LostEpisode]:
    """The episodes of an episode file or a chat log, with their text, after the checks that any log gets."""
    task_at_line = dict(read_log(path, outcomes=outcomes).rows.select("line", "task_id").unique().iter_rows())
    match _read(episode_file(path), ColumnNames({})):
        case StepTable():
            raise InputError(f"{path} is a table. Give episodes or chat messages, which hold what was said.")
        case _, found:
            for entry in found:
                yield replace(entry.episode, task_id=task_at_line.get(entry.line, entry.episode.task_id))


def episode_file(path: Path) -> Path:
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if path.is_dir() and not (path / RUN_EPISODES).is_file():
        raise InputError(f"{path} has no {RUN_EPISODES}. Name a finished run, or a file of episodes.")
    return path / RUN_EPISODES if path.is_dir() else path


def _read(
    path: Path, names: ColumnNames, text_lines: set[int] | None = None
) -> StepTable | tuple[Source, Iterator[LogEntry]]:
    """With `text_lines`, only those lines are read, and of a table only its text."""
    suffix = format_suffix(path)
    if suffix in (*TABLE_SUFFIXES, ".tab", ".txt"):
        return StepTable.from_delimited(path, names, text_lines)
    if suffix in (".parquet", ".pq"):
        return StepTable.from_parquet(path, names, text_lines)
    if suffix not in JSON_SUFFIXES:
        raise InputError(
            f"Can't tell the format of {path} from its name. Save it as .jsonl, .json, .csv, .tsv or "
            ".parquet, with or without .gz, .bz2, .xz or .zst."
        )
    source, records = read_records(path)
    if (opening := next(records, None)) is None:
        raise InputError(f"{path} holds no episode.")
    records = (each for each in chain([opening], records) if text_lines is None or each[0] in text_lines)
    _, first_record = opening
    if _is_whole_episode(first_record):
        return source, entries(source, records, names.given)
    keep = names.needed(list(first_record), text=text_lines is not None)
    return StepTable.from_records(source, records, names, keep)


def _is_whole_episode(record: Record) -> bool:
    """Whether a JSON record is a whole episode, rather than one row of a table."""
    ours = isinstance(record.get("format"), int) or isinstance(record.get("steps"), list)
    return ours or is_chat(record) or (is_lost(record) and "success" not in record)
