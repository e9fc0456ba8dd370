"""The rows of a user's file of questions or passages, whatever its format."""

import csv
import json
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xopen import xopen

from ..common.errors import InputError

_COMPRESSED = (".gz", ".bz2", ".xz", ".zst")
_JSON_LINES, _DELIMITED = (".jsonl", ".ndjson"), (".csv", ".tsv")
_SEPARATORS = ",;\t|"
_HEADER_WITHIN = 50  # lines
_NAMES = {
    "id": ("id", "_id", "task_id"),
    "question": ("question", "problem", "query"),
    "answer": ("answer", "answers", "golden_answers"),
    "passage": ("context", "passage", "text", "contents"),
    "title": ("title",),
    "split": ("split",),
}
_FIELD_NAMED = {name: field for field, names in _NAMES.items() for name in names}


@dataclass(frozen=True)
class Row:
    place: str  # the file, and where in it
    fields: Mapping[str, Any]  # under our names

    def error(self, message: str) -> InputError:
        return InputError(f"{self.place}: {message}")

    def text(self, field: str) -> str:
        """Empty if the row has none."""
        return self.as_text(field, self.fields.get(field))

    def need(self, field: str) -> str:
        if not (text := self.text(field)):
            raise self.lacks(field)
        return text

    def lacks(self, field: str) -> InputError:
        return self.error(f"there is no {field} here. Give it under one of: {', '.join(_NAMES[field])}.")

    def as_text(self, field: str, value: Any) -> str:
        if isinstance(value, list | dict):
            raise self.error(f"the {field} is {value!r:.60}. Write it as text.")
        return "" if value is None or value != value else unicodedata.normalize("NFC", str(value).strip())


def holds_rows(path: Path) -> bool:
    return not path.name.startswith(".") and _format(path) in (".json", *_JSON_LINES, *_DELIMITED)


def read_rows(path: Path) -> Iterator[Row]:
    kind = _format(path)
    if kind in _DELIMITED:
        return _delimited(path)
    if kind in _JSON_LINES:
        return _json_lines(path)
    if kind == ".json":
        return _json(path)
    raise InputError(
        f"Can't tell the format of {path} from its name. Save it as .jsonl, .json, .csv or .tsv, "
        f"with or without {', '.join(_COMPRESSED)}."
    )


def _format(path: Path) -> str:
    return Path(path.stem if path.suffix.lower() in _COMPRESSED else path.name).suffix.lower()


def _lines(path: Path) -> Iterator[str]:
    try:
        with xopen(path, "rt", encoding="utf-8-sig", threads=0) as file:
            yield from file
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8 (in Excel, 'CSV UTF-8').") from None
    except Exception as error:  # each decompressor has an error class of its own
        raise InputError(f"Can't read {path} ({error}). Check its name, or copy it again.") from None


def _row(place: str, record: Any) -> Row:
    if not isinstance(record, dict):
        raise InputError(f"{place}: expected an object, and found {record!r:.60}. Mend or remove it.")
    given = {name.strip().lower(): value for name, value in record.items()}
    # In reverse, so that the first of a field's names wins.
    return Row(place, {field: given[name] for name, field in reversed(_FIELD_NAMED.items()) if name in given})


def _parsed(text: str, path: Path, line: int) -> Any:
    try:
        return json.loads(text.rstrip())
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}:{line + error.lineno - 1}: this is not valid JSON ({error.msg}). "
            "Mend it. A .jsonl file has one object a line, and a .json file has one list of them."
        ) from None
    except (RecursionError, ValueError) as error:  # Python's own limits on nesting and digits
        raise InputError(f"{path}:{line}: this JSON is past a limit ({error}). Mend or remove it.") from None


def _json_lines(path: Path) -> Iterator[Row]:
    for number, line in enumerate(_lines(path), start=1):
        if line.strip():
            yield _row(f"{path}:{number}", _parsed(line, path, number))


def _json(path: Path) -> Iterator[Row]:
    """A list of rows, or SQuAD's articles."""
    whole = _parsed("".join(_lines(path)), path, 1)
    items = whole.get("data", [whole]) if isinstance(whole, dict) else whole
    if not isinstance(items, list):
        raise InputError(
            f"{path} holds neither a list of objects nor SQuAD's `data`. Save it as one of those."
        )
    for number, item in enumerate(items, start=1):
        place = f"{path}, item {number}"
        if isinstance(item, dict) and "paragraphs" in item:
            yield from _article(place, item)
        else:
            yield _row(place, item)


def _article(place: str, article: dict[str, Any]) -> Iterable[Row]:
    try:
        return [
            _row(f"{place}, paragraph {number}", {**article, "context": paragraph["context"], **question})
            for number, paragraph in enumerate(article["paragraphs"], start=1)
            for question in paragraph["qas"]
            if not question.get("is_impossible")
        ]
    except (KeyError, TypeError, AttributeError):
        raise InputError(
            f"{place}: each of `paragraphs` needs a `context` and a list of `qas`, as in SQuAD. Mend it."
        ) from None


def _delimited(path: Path) -> Iterator[Row]:
    lines = list(_lines(path))
    # The header is the first line with the most names that we know, under whichever separator gives the most.
    skip, separator = max(
        ((skip, separator) for skip in range(min(len(lines), _HEADER_WITHIN)) for separator in _SEPARATORS),
        key=lambda at: sum(cell.strip('" \n').lower() in _FIELD_NAMED for cell in lines[at[0]].split(at[1])),
        default=(0, ","),
    )
    reader = csv.reader(lines[skip:], delimiter=separator, skipinitialspace=True, strict=True)
    line = skip + 1
    try:
        header = next(reader, [])
        line = skip + reader.line_num + 1
        for cells in reader:
            if any(map(str.strip, cells[len(header) :])):
                raise InputError(
                    f"{path}:{line}: this row has more cells than the header's {len(header)}. "
                    f"Quote any with a {separator!r}."
                )
            if any(map(str.strip, cells)) and cells != header:
                yield _row(f"{path}:{line}", dict(zip(header, cells, strict=False)))
            line = skip + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}:{line}: a quote is unmatched, or the file is cut off ({error}). "
            "Write a quote in a cell as two."
        ) from None
