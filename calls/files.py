"""The records in a JSON or JSON Lines file, compressed or not, each with its place."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..common.errors import InputError
from ..common.json_files import Record, as_record, read_values
from ..common.sources import check_size
from .values import read_value

_ENDING = re.compile(r"\.jsonl?(\.(gz|bz2|xz|zst))?$", re.IGNORECASE)


def json_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("[!.]*") if _ENDING.search(path.name) and path.is_file())


def stem(path: Path) -> str:
    return _ENDING.sub("", path.name)


def file_named(folder: Path, name: str) -> Path | None:
    """The JSON file with this name, whatever its ending."""
    return next((path for path in json_files(folder) if stem(path) == name), None)


def read_records(path: Path) -> Iterator[tuple[str, Record]]:
    """Each object in the file, with its place for messages."""
    check_size(path)
    source, values = read_values(path)
    for number, value in values:
        try:
            read_value(json.dumps(value))  # Calls in a file keep the same rules as calls that a model writes.
        except ValueError as error:
            raise source.error(number, f"{error}. Mend or remove the record.") from None
        yield source.place(number), as_record(value, source, number)


@contextmanager
def at(where: str) -> Iterator[None]:
    """Put a record's place before any fault found in it."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{where}: {error}") from None


def member(record: Any, key: str, kind: type) -> Any:
    if not isinstance(record, dict) or key not in record:
        raise InputError(f"`{key}` is missing from {record!r:.60}. Add it; keys are in lower case.")
    if not isinstance(record[key], kind):
        wanted = {str: "text", list: "a list", dict: "an object"}[kind]
        raise InputError(f"`{key}` is {record[key]!r:.60}. Write it as {wanted}.")
    return record[key]


def arguments_in(record: Any, key: str) -> dict[str, Any]:
    """An object, or one written into a string, as OpenAI's messages and STE have it."""
    if isinstance(record, dict) and isinstance(record.get(key), str):
        try:
            record = {key: read_value(record[key].strip())[0]}
        except ValueError as error:
            raise InputError(f"`{key}` is not valid JSON ({error}). Mend or remove the record.") from None
    return member(record, key, dict)
