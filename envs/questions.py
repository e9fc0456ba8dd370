"""Questions with their accepted answers, split so that none is met in training and again in a test."""

import ast
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice
from pathlib import Path

from ..common.digests import short_digest
from ..common.errors import InputError
from .base import SPLITS
from .content import Stamp, stamp
from .rows import Row, holds_rows, read_rows
from .split_files import SPLIT_NAMES, files_by_split
from .splits import split_of

MAX_QUESTIONS = 1_000_000  # Every worker holds them all.

# A list of texts in a table's cell, as Python, JSON or NumPy writes it. NumPy leaves out the commas.
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")
_LIST = rf"\[\s*((?:(?:{_QUOTED.pattern})(?:\s*,)?\s*)*)\]"
_LIST_CELL = re.compile(rf"""{_LIST}|\{{.*?['"]text['"]:\s*(?:array\()?{_LIST}.*\}}""", re.DOTALL)
_SPANS_CELL = re.compile(rf"""['"]text['"]:\s*({_QUOTED.pattern})""")


@dataclass(frozen=True)
class Question:
    id: str
    text: str
    answers: tuple[str, ...]
    split: str
    title: str = ""  # of the article that it is about
    passage: str = ""  # that answers it
    working: str = ""  # a solution up to its final answer


def read_questions(data: Path) -> Sequence[Question]:
    """The questions of every split, from a file or a folder, shuffled so that the first few are a sample."""
    files, _ = _question_files(data)
    if not (questions := _read(tuple((stamp(path), split) for path, split in files.items()))):
        raise InputError(f"{data} holds no questions. Give rows with a `question` and an `answer`.")
    return questions


def unread_files(data: Path) -> list[str]:
    """A note on the files of a folder that `read_questions` leaves out, if there are any."""
    return _question_files(data)[1]


def digest(value: object) -> str:
    return short_digest(ascii(value))


def is_corpus(path: Path) -> bool:
    return holds_rows(path) and path.name.lower().startswith("corpus.")


def _question_files(data: Path) -> tuple[Mapping[Path, str | None], list[str]]:
    if not data.exists():
        raise InputError(f"{data}: no such file or folder. Set `data` to your questions.")

    def holds_questions(path: Path) -> bool:
        return any("question" in row.fields for row in islice(read_rows(path), 1))

    return files_by_split(data, "questions", holds_rows, holds_questions, ignored=is_corpus)


@lru_cache(maxsize=2)  # Every runner and split of a process reads the same files.
def _read(files: tuple[tuple[Stamp, str | None], ...]) -> tuple[Question, ...]:
    held_out = {split for _, split in files} - {"train"}
    questions: dict[str, Question] = {}
    for (path, *_), named in files:
        for row in read_rows(path):
            question = _question(row, named, held_out)
            earlier = questions.setdefault(question.id, question)
            if _gist(earlier.text) != _gist(question.text):
                raise row.error(f"the id {row.text('id')!r} is another question's too. Give each its own.")
            if len(questions) > MAX_QUESTIONS:
                raise row.error(
                    f"this passes the limit of {MAX_QUESTIONS:,} questions. Give a sample of them."
                )
            if earlier is not question:
                answers = tuple(dict.fromkeys(earlier.answers + question.answers))
                split = max(earlier.split, question.split, key=SPLITS.index)
                questions[question.id] = replace(earlier, answers=answers, split=split)
    return tuple(sorted(_without_leaks(list(questions.values())), key=lambda question: digest(question.id)))


def _question(row: Row, named: str | None, held_out: set[str | None]) -> Question:
    """`named` is the split of the row's file, and `held_out` those that have files of their own."""
    text, title, passage = row.need("question"), row.text("title"), row.text("passage")
    answers = _answers(row)
    working, marker, final = answers[0].rpartition("####")  # as GSM8K ends a solution
    if marker:
        answers = (Row(row.place, {"answer": final}).need("answer"),)
    if given := row.text("split").lower():
        if (split := SPLIT_NAMES.get(given)) is None:
            raise row.error(f"there is no split {given!r}. Choose from: {', '.join(SPLITS)}.")
    elif named in (None, "train"):
        split = split_of(title or _gist(passage or text))
        split = "train" if split in held_out else split
    else:
        split = named
    own_id = row.text("id") or digest((_gist(text), title, _gist(passage)))
    # Each file of a data set may number its rows from 1.
    return Question(f"{named}/{own_id}" if named else own_id, text, answers, split, title, passage, working)


def _answers(row: Row) -> tuple[str, ...]:
    """The accepted answers, given as one, as a list, or in either of SQuAD's two shapes."""
    given = row.fields.get("answer")
    given = _from_cell(given) if isinstance(given, str) else given
    given = given.get("text") if isinstance(given, dict) else given
    listed = given if isinstance(given, list) else [given]
    texts = (row.as_text("answer", each.get("text") if isinstance(each, dict) else each) for each in listed)
    if not (answers := tuple(dict.fromkeys(filter(None, texts)))):
        raise row.lacks("answer")
    return answers


def _from_cell(cell: str) -> str | list[str]:
    """The texts of a list that was saved into one cell. A list of numbers is left alone: it may be an interval."""
    cell = cell.strip()
    if listed := _LIST_CELL.fullmatch(cell):
        quoted = _QUOTED.findall(listed[1] or listed[2] or "")
    elif not cell.startswith("[{") or not (quoted := _SPANS_CELL.findall(cell)):
        return cell
    try:
        return [ast.literal_eval(each) for each in quoted]
    except (SyntaxError, ValueError):
        return cell


def _without_leaks(questions: Sequence[Question]) -> Iterator[Question]:
    """A question that is asked in several splits stays only in the last of them."""
    last = {_gist(each.text): each.split for each in sorted(questions, key=lambda q: SPLITS.index(q.split))}
    return (question for question in questions if last[_gist(question.text)] == question.split)


def _gist(text: str) -> str:
    return " ".join(text.casefold().split()).encode(errors="replace").decode()
