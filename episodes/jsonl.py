"""Episode files: JSON Lines, an episode a line."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError
from pydantic_core import from_json

from ..common.atomic import atomically
from ..common.errors import InputError
from ..common.stored import check_format
from .records import Episode, LostEpisode
from .source import Source, as_text, read_lines, read_whole, uncompressed_name

FORMAT = 1

Record = dict[str, Any]

_LENIENT = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False)
# `| None` because a bare dataclass takes no config.
_EPISODE = TypeAdapter(Episode | None, config=_LENIENT)
_LOST = TypeAdapter(LostEpisode | None, config=_LENIENT)


def write_episodes(path: Path, episodes: Iterable[Episode | LostEpisode]) -> None:
    """Write episodes as they come. The file appears only when it is whole."""
    with atomically(path) as draft, draft.open("w", encoding="utf-8") as file:
        for episode in episodes:
            file.write(json.dumps({"format": FORMAT, **asdict(episode)}, allow_nan=False) + "\n")


def read_episodes(path: str | PathLike[str]) -> Iterator[Episode | LostEpisode]:
    """The records of an episode file, one at a time."""
    source, records = read_records(Path(path))
    for number, record in records:
        yield as_episode(record, source, number)


def read_records(path: Path) -> tuple[Source, Iterator[tuple[int, Record]]]:
    """Numbered objects, from JSON Lines or from one JSON list."""
    if uncompressed_name(path).suffix.lower() == ".json":
        text = as_text(read_whole(path), path)
        if text.lstrip().startswith("["):
            source = Source(path, "item")
            return source, _objects(enumerate(parse_json(text, path), start=1), source)
    lines = ((number, parse_json(line, path, number)) for number, line in read_lines(path))
    return Source(path), _objects(lines, Source(path))


def as_episode(record: Record, source: Source, number: int) -> Episode | LostEpisode:
    if isinstance(steps := record.get("steps"), list):
        record = record | {"steps": [_filled(step) if isinstance(step, dict) else step for step in steps]}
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
    return bool(record.get("error")) and "steps" not in record


def describe(error: ValidationError) -> str:
    """The first fault, in a line."""
    fault = error.errors()[0]
    key = ".".join(map(str, fault["loc"])) or "the content"
    if fault["type"] == "missing":
        return f"`{key}` is missing. Add it; keys are in lower case."
    hint = " Write null where there is no value." if fault["type"] == "finite_number" else ""
    return f"`{key}` is {fault['input']!r:.60}. {fault['msg']}.{hint}"


def parse_json(text: str, path: Path, line: int | None = None) -> Any:
    try:
        return from_json(text.rstrip())
    except ValueError as error:
        cause = str(error) if line is None else str(error).replace("line 1 ", "")
        if cause.startswith("EOF"):
            message = (
                f"the JSON is cut off ({cause}). Complete or remove the record, and keep it on one line."
            )
        else:
            message = f"this is not valid JSON ({cause}). Mend or remove the record."
        raise (
            InputError(f"{path}: {message}") if line is None else Source(path).error(line, message)
        ) from None


def _filled(step: Record) -> Record:
    """Text may be absent, and NaN is how Python's json writes a number that is."""
    step = step | {"observation": step.get("observation") or "", "action": step.get("action") or ""}
    if step.get("confidence") != step.get("confidence"):
        step["confidence"] = None
    if isinstance(scores := step.get("scores"), dict):
        step["scores"] = {name: value if value == value else None for name, value in scores.items()}
    return step


def _objects(values: Iterable[tuple[int, Any]], source: Source) -> Iterator[tuple[int, Record]]:
    for number, value in values:
        if not isinstance(value, dict):
            raise source.error(number, f"expected an object with an episode in it, and found {value!r:.60}.")
        yield number, value
