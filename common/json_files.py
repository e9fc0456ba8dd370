"""The one reader of users' JSON: JSON Lines, a list, or objects one after another."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jiter

from .errors import InputError
from .sources import Source, format_suffix, read_lines, read_text

Record = dict[str, Any]

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")

_BOM = "\ufeff"  # Files that were joined have one at each seam.
_SPACE = re.compile(rf"[\s{_BOM}]*")
_OPENS_A_DOCUMENT = re.compile(r"\[\s*\{|[\[{]\s*$")
_PLACE = re.compile(r" at line (\d+) column \d+")
# An escaped backslash, a whole surrogate pair, or in the group half of one.
_ESCAPE = re.compile(r"\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w|(\\ud[89a-f]\w\w)", re.IGNORECASE)
_SCANNER = json.JSONDecoder()  # Unlike jiter, it can say where a value ends.


def read_records(path: Path) -> tuple[Source, Iterator[tuple[int, Record]]]:
    """The file's objects, one at a time, each with the number of its line or its place in the list."""
    source, values = read_values(path)
    return source, ((number, as_record(value, source, number)) for number, value in values)


def read_values(path: Path) -> tuple[Source, Iterator[tuple[int, Any]]]:
    """As `read_records`, for values of any type."""
    if format_suffix(path) != ".json":
        _, opening = next(_filled_lines(path), (0, ""))
        if not _OPENS_A_DOCUMENT.match(opening):
            return Source(path), ((line, parse_json(text, path, line)) for line, text in _filled_lines(path))
    text = read_text(path)
    source = Source(path, "item" if text.startswith("[", _after_space(text, 0)) else "line")
    return source, _values_in(text, source)


def as_record(value: Any, source: Source, number: int) -> Record:
    if not isinstance(value, dict):
        raise source.error(number, f"expected an object, and found {value!r:.60}. Mend or remove it.")
    return value


def parse_json(text: str, path: Path, first_line: int = 1) -> Any:
    """One value, which starts on `first_line` of the file. NaN is allowed, as Python writes it."""
    try:
        return jiter.from_json(text.rstrip().encode(), catch_duplicate_keys=True)
    except ValueError as error:
        if "hex escape" in str(error) and (spelt := _spell_surrogates(text)) != text:
            return parse_json(spelt, path, first_line)
        place = _PLACE.search(str(error))
        line = first_line + (int(place[1]) - 1 if place else 0)
        raise Source(path).error(line, _explain(_PLACE.sub("", str(error)))) from None


def _spell_surrogates(text: str) -> str:
    """Half a character, from an odd file name or a cut emoji, becomes the text of its escape, as a model reads it."""
    return _ESCAPE.sub(lambda found: f"\\{found[1].lower()}" if found[1] else found[0], text)


def _explain(cause: str) -> str:
    if cause.startswith("recursion limit"):
        return "this JSON is past a limit: it nests more than 200 deep. Mend or remove the record."
    if cause.startswith("EOF"):
        return f"this is not valid JSON: it is cut off ({cause}). Complete or remove the record."
    if cause.startswith("trailing characters"):
        return "this is not valid JSON: more follows the record on its line. Write one record a line."
    return f"this is not valid JSON ({cause:.100}). Mend or remove the record."


def _filled_lines(path: Path) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(read_lines(path), start=1):
        if text := line.lstrip(_BOM).strip():
            yield number, text


def _values_in(text: str, source: Source) -> Iterator[tuple[int, Any]]:
    """Each value is parsed when it is asked for, since objects take many times the memory of their text."""
    line, previous_start = 1, 0
    if source.unit == "line" and (start := _after_space(text, 0)) < len(text):
        try:  # A file that is one object, such as an Inspect log, needs no search for where that ends.
            whole = parse_json(text, source.path)
        except InputError:
            pass
        else:
            yield 1 + text.count("\n", 0, start), whole
            return
    for item, (start, end) in enumerate(_spans(text, source), start=1):
        breaks = text.count("\n", previous_start, start)
        line, previous_start = line + breaks, start
        if source.unit == "line" and item > 1 and not breaks:
            raise source.error(line, _explain("trailing characters"))
        yield item if source.unit == "item" else line, parse_json(text[start:end], source.path, line)


def _spans(text: str, source: Source) -> Iterator[tuple[int, int]]:
    """Where each value starts and ends. In a file of lists, the values are the lists' items."""
    position, in_list = 0, False
    while (position := _after_space(text, position)) < len(text):
        if source.unit == "item" and text[position] == ("]" if in_list else "["):
            position, in_list = position + 1, not in_list
            continue
        end = _end_of_value(text, position)
        yield position, end
        position = _after_space(text, end)
        if in_list and text.startswith(",", position):
            position += 1
        elif in_list and position < len(text) and text[position] != "]":
            raise _error_at(text, position, source.path, "expected `,` or `]`")
    if in_list:
        raise _error_at(text, len(text.rstrip()), source.path, "EOF while parsing a list")


def _end_of_value(text: str, start: int) -> int:
    try:
        return _SCANNER.raw_decode(text, start)[1]
    except (ValueError, RecursionError):
        return len(text)  # `parse_json` then names the fault.


def _after_space(text: str, position: int) -> int:
    space = _SPACE.match(text, position)
    return space.end() if space else position


def _error_at(text: str, position: int, path: Path, cause: str) -> InputError:
    return Source(path).error(1 + text.count("\n", 0, position), _explain(cause))
