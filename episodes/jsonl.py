"""Episode files: JSON Lines, an episode a line."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from pathlib import Path

from pydantic import ConfigDict, TypeAdapter, ValidationError
from xopen import xopen

from ..common.atomic import atomically
from ..common.errors import InputError
from ..common.json_files import Record, read_records
from ..common.sources import AnyPath, Source
from ..common.stored import check_format
from .records import Episode, LostEpisode

FORMAT = 1

# Most steps have none of these, so they are written only where they differ from these defaults.
_OPTIONAL_IN_STEP = {
    "reward": None,
    "prompt_cut": False,
    "reply_cut": False,
    "played_by": "",
    "refused_action": None,
}

_LENIENT = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False)
# Pydantic takes no config for a bare dataclass, so each type is joined with None.
_EPISODE = TypeAdapter(Episode | None, config=_LENIENT)
_LOST = TypeAdapter(LostEpisode | None, config=_LENIENT)


def write_episodes(path: AnyPath, episodes: Iterable[Episode | LostEpisode]) -> None:
    """Write an episode file. It appears, or replaces the file that was there, only when it is whole.

    Args:
        path: The file to write. An ending such as `.jsonl.gz` compresses it.
        episodes: They are written as they come, so a generator needs no memory for them.
    """
    with atomically(Path(path)) as draft, xopen(draft, "wt", encoding="utf-8", threads=0) as file:
        for episode in episodes:
            file.write(json.dumps(_as_record(episode), allow_nan=False) + "\n")


def read_episodes(path: AnyPath) -> Iterator[Episode | LostEpisode]:
    """Read an episode file, one record at a time. An attempt with an error and no steps is a `LostEpisode`.

    Args:
        path: A `.jsonl` or `.json` file, compressed or not.
    """
    source, records = read_records(Path(path))
    for number, record in records:
        yield as_episode(record, source, number)


def as_episode(record: Record, source: Source, number: int) -> Episode | LostEpisode:
    record = record | {"error": str(record.get("error") or "")}
    if record["error"] and record.get("success") is None:
        record["success"] = False
    if isinstance(steps := record.get("steps"), list):
        record["steps"] = [_filled(step) if isinstance(step, dict) else step for step in steps]
    try:
        check_format(record.get("format", FORMAT), FORMAT, "episode")
        episode = (_LOST if is_lost(record) else _EPISODE).validate_python(record)
    except InputError as error:
        raise source.error(number, str(error)) from None
    except ValidationError as error:
        raise source.error(number, describe(error)) from None
    assert episode is not None
    for step in episode.steps if isinstance(episode, Episode) else ():
        if step.confidence is not None and not 0 <= step.confidence <= 1:
            raise source.error(
                number, f"confidence {step.confidence} is not between 0 and 1. Write 85% as 0.85."
            )
    return episode


def is_lost(record: Record) -> bool:
    """A record with both an error and steps is not lost: it is an episode that crashed."""
    return bool(record.get("error")) and record.get("steps") is None


def describe(error: ValidationError) -> str:
    """The first fault that pydantic found, in one line."""
    fault = error.errors()[0]
    key = ".".join(map(str, fault["loc"])) or "the content"
    if fault["type"] == "missing":
        return f"`{key}` is missing. Add it; keys are in lower case."
    hint = " Write null where there is no value." if fault["type"] == "finite_number" else ""
    return f"`{key}` is {fault['input']!r:.60}. {fault['msg']}.{hint}"


def _as_record(episode: Episode | LostEpisode) -> Record:
    record = {"format": FORMAT, **asdict(episode)}
    if isinstance(episode, Episode) and not episode.error:
        del record["error"]
    for step in record.get("steps", ()):
        for key, default in _OPTIONAL_IN_STEP.items():
            if step[key] == default:
                del step[key]
    return record


def _filled(step: Record) -> Record:
    """Absent text becomes empty, and NaN, which Python writes for a missing number, becomes None."""
    step = step | {"observation": step.get("observation") or "", "action": step.get("action") or ""}
    if step.get("confidence") != step.get("confidence"):
        step["confidence"] = None
    if isinstance(scores := step.get("scores"), dict):
        step["scores"] = {name: value if value == value else None for name, value in scores.items()}
    return step
