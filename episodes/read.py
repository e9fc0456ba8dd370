"""Any file of episodes as a log: ours, a table, or chat messages."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from os import PathLike
from pathlib import Path

from ..common.errors import InputError, did_you_mean
from .chat import is_chat
from .flatten import Entry, entries, flatten
from .jsonl import Record, is_lost, read_records
from .log import Log, checked
from .records import Episode, LostEpisode
from .source import Source, uncompressed_name
from .table import Table

AnyPath = str | PathLike[str]

NAMES = ("task_id", "attempt", "step", "confidence", "success", "observation", "action", "model", "prompt")
RUN_EPISODES = Path("episodes", "test.jsonl")


def read_log(
    path: AnyPath,
    *,
    by: str | None = None,
    columns: Mapping[str, str] | None = None,
    scores: Sequence[str] = (),
) -> Log:
    """`columns` maps our names to the file's, `scores` names more columns, and a folder is a run."""
    match _read(episode_file(Path(path)), columns):
        case Table() as table:
            return checked(table.as_log(by, scores))
        case source, found:
            log = checked(flatten(source, found, by))
            for name in scores:
                log.score(name)  # an episode file's scores are all read, so just refuse a wrong name
            return log


def read_texts(
    path: Path, lines: set[int], columns: Mapping[str, str] | None = None
) -> dict[int, list[tuple[str, str]]]:
    """The observations and actions on some lines. A log leaves them out, as they are most of a file."""
    match _read(path, columns, lines):
        case Table() as table:
            return table.texts(lines)
        case _, found:
            return {
                line: [(step.observation, step.reply or step.action) for step in episode.steps]
                for line, _, episode in found
                if isinstance(episode, Episode)
            }


def read_whole_episodes(path: Path) -> Iterator[Episode | LostEpisode]:
    """With their text, from an episode file or a chat log, after the checks that any log gets."""
    read_log(path)
    match _read(episode_file(path), None):
        case Table():
            raise InputError(f"{path} is a table. Give episodes or chat messages, which hold what was said.")
        case _, found:
            yield from (episode for _, _, episode in found)


def episode_file(path: Path) -> Path:
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if path.is_dir() and not (path / RUN_EPISODES).is_file():
        raise InputError(f"{path} has no {RUN_EPISODES}. Name a finished run, or a file of episodes.")
    return path / RUN_EPISODES if path.is_dir() else path


def _read(
    path: Path, columns: Mapping[str, str] | None, lines: set[int] | None = None
) -> Table | tuple[Source, Iterator[Entry]]:
    for name in columns or {}:
        if name not in NAMES:
            raise InputError(
                f"--column takes OURS=YOURS, and {name!r} is not ours. {did_you_mean(name, NAMES)}"
            )
    names = {name: name for name in NAMES} | dict(columns or {})
    match uncompressed_name(path).suffix.lower():
        case ".csv" | ".tsv" | ".tab" | ".txt":
            return Table.from_delimited(path, names)
        case ".parquet" | ".pq":
            return Table.from_parquet(path, names)
        case ".jsonl" | ".ndjson" | ".json":
            source, records = read_records(path)
            if (opening := next(records, None)) is None:
                raise InputError(f"{path} holds no episode.")
            records = (each for each in chain([opening], records) if lines is None or each[0] in lines)
            if _is_whole_episode(opening[1]):
                return source, entries(source, records, names)
            return Table.from_records(source, records, names)
        case _:
            raise InputError(
                f"Can't tell the format of {path} from its name. Save it as .jsonl, .json, .csv, .tsv or "
                ".parquet, with or without .gz, .bz2, .xz or .zst."
            )


def _is_whole_episode(record: Record) -> bool:
    """As against one row of a table."""
    ours = isinstance(record.get("format"), int) or isinstance(record.get("steps"), list)
    return ours or is_chat(record) or (is_lost(record) and "success" not in record)
