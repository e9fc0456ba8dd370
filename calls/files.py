"""The records in a JSON or JSON Lines file, compressed or not, each with its place."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from xopen import xopen

from ..common.errors import InputError
from .values import read_value

MAX_BYTES = 256 << 20
Record = dict[str, Any]

_ENDING = re.compile(r"\.jsonl?(\.(gz|bz2|xz|zst))?$", re.IGNORECASE)
_NOT_SPACE = re.compile(r"[^\s\ufeff]")  # files that were joined have a BOM at each seam


def json_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("[!.]*") if _ENDING.search(path.name) and path.is_file())


def stem(path: Path) -> str:
    return _ENDING.sub("", path.name)


def file_named(folder: Path, name: str) -> Path | None:
    """Whatever its ending."""
    return next((path for path in json_files(folder) if stem(path) == name), None)


def read_records(path: Path) -> Iterator[tuple[str, Record]]:
    text, place, line, counted = _text(path), 0, 1, 0
    while found := _NOT_SPACE.search(text, place):
        line, counted = line + text.count("\n", counted, found.start()), found.start()
        try:
            value, place = read_value(text, found.start())
        except json.JSONDecodeError as error:
            raise InputError(
                f"{path}:{error.lineno}: this is not valid JSON ({error.msg}). Mend or remove the record."
            ) from None
        except ValueError as error:
            raise InputError(f"{path}:{line}: {error}. Mend or remove the record.") from None
        listed = isinstance(value, list)
        for number, record in enumerate(value if listed else [value], start=1):
            where = f"{path}, item {number}" if listed else f"{path}:{line}"
            if not isinstance(record, dict):
                raise InputError(
                    f"{where}: expected a request or a tool as an object, and found {record!r:.60}."
                )
            yield where, record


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


def _text(path: Path) -> str:
    try:
        with xopen(path, "rb", threads=0) as file:
            content = file.read(MAX_BYTES + 1)
    except Exception as error:  # each decompressor has an error class of its own
        cause = getattr(error, "strerror", None) or f"it is damaged or cut off ({error}). Copy it again"
        raise InputError(f"{path}: {cause}.") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"{path} holds more than {MAX_BYTES >> 20} MiB. Split it into a folder of files.")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = 1 + content.count(b"\n", 0, error.start)
        raise InputError(f"{path}:{line}: this is not UTF-8 text. Save the file as UTF-8.") from None
