"""The rows of a user's file of questions or passages, whatever its format."""

import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..common.errors import InputError
from ..common.json_files import JSON_SUFFIXES, Record, as_record, read_records
from ..common.sources import COMPRESSED, Source, check_size, format_suffix
from ..common.tables import TABLE_SUFFIXES, read_table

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
    """One question or passage. A table's cells are text, exactly as the file has them."""

    place: str  # The file, and where in it.
    fields: Mapping[str, Any]  # The keys are those of `_NAMES`.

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
    return not path.name.startswith(".") and format_suffix(path) in (*JSON_SUFFIXES, *TABLE_SUFFIXES)


def read_rows(path: Path) -> Iterator[Row]:
    """The rows of a JSON, JSON Lines, CSV or TSV file, one at a time."""
    if format_suffix(path) in TABLE_SUFFIXES:
        rows = _table_rows(path)
    elif format_suffix(path) in JSON_SUFFIXES:
        rows = _json_rows(path)
    else:
        raise InputError(
            f"Can't tell the format of {path} from its name. Save it as .jsonl, .json, .csv or .tsv, "
            f"with or without {', '.join(COMPRESSED)}."
        )
    for index, row in enumerate(rows):
        if index == 0 and "question" in row.fields:
            check_size(path)  # Every worker holds all the questions, whereas a corpus goes into an index.
        yield row


def _row(place: str, record: Record) -> Row:
    given = {name.strip().lower(): value for name, value in record.items()}
    # The names are taken in reverse, so that the first of a field's names wins.
    return Row(place, {field: given[name] for name, field in reversed(_FIELD_NAMED.items()) if name in given})


def _table_rows(path: Path) -> Iterator[Row]:
    header, rows = read_table(path, lambda name: name.lower() in _FIELD_NAMED)
    names = [name.lower() for name in header]
    if repeated := [name for name in _FIELD_NAMED if names.count(name) > 1]:
        raise InputError(f"{path} has more than one column named {repeated[0]!r}. Keep one.")
    for line, cells in rows:
        yield _row(Source(path).place(line), dict(zip(header, cells, strict=True)))


def _json_rows(path: Path) -> Iterator[Row]:
    """Each object is a row or one of SQuAD's articles, or it holds a list of those under `data`."""
    source, records = read_records(path)
    for number, record in records:
        if isinstance(record.get("data"), list) and not record.keys() & {
            *_NAMES["question"],
            *_NAMES["passage"],
        }:
            inner = Source(path, "item")
            for item, value in enumerate(record["data"], start=1):
                yield from _rows_of(inner.place(item), as_record(value, inner, item))
        else:
            yield from _rows_of(source.place(number), record)


def _rows_of(place: str, record: Record) -> Iterable[Row]:
    is_article = "paragraphs" in record and "question" not in record
    return _article(place, record) if is_article else [_row(place, record)]


def _article(place: str, article: Record) -> Iterable[Row]:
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
