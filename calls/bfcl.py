"""The Berkeley Function Calling Leaderboard's questions and accepted calls."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..common.errors import InputError
from .files import Record, at, file_named, member, read_records, stem
from .items import Item
from .matching import OMITTED, Accepted
from .messages import as_request
from .tools import Tool


def read_answers(questions: Path) -> dict[str, list[Any]] | None:
    """The accepted answers by request id, read from the file of the same name in `possible_answer/`."""
    path = file_named(questions.parent / "possible_answer", stem(questions))
    if path is None:
        return None
    answers = {}
    for where, record in read_records(path):
        with at(where):
            answers[member(record, "id", str)] = member(record, "ground_truth", list)
    return answers


def read_item(record: Record, answers: dict[str, list[Any]] | None) -> Item:
    name, turns = member(record, "id", str), member(record, "question", list)
    if len(turns) != 1 or not isinstance(turns[0], list):
        raise InputError(
            "`question` must hold one turn, as a list of messages. Use BFCL's single-turn files."
        )
    if answers is not None and name not in answers:
        raise InputError(
            f"possible_answer/ has nothing for {name!r}. Add its answer, or remove the question."
        )
    tools = tuple(Tool.of(each).closed() for each in member(record, "function", list))
    return Item(name, as_request(turns[0]), tools, read_accepted(answers[name], tools) if answers else ())


def read_accepted(truth: list[Any], tools: Sequence[Tool], rule: str = "bfcl") -> tuple[Accepted, ...]:
    """From `[{name: {argument: [values]}}]`, where "" lets an argument go, unless its schema requires it."""
    required = {tool.name: tool.parameters.get("required", ()) for tool in tools}
    calls = []
    for call in truth:
        if not isinstance(call, dict) or len(call) != 1:
            raise InputError(f"{call!r:.60} is not an accepted call. Write {{name: {{argument: [values]}}}}.")
        [name] = call
        arguments = _choices(member(call, name, dict))
        for key in arguments.keys() & required.get(name, ()):
            arguments[key] = [each for each in arguments[key] if each is not OMITTED] or [OMITTED]
        calls.append(Accepted(name, arguments, rule))
    return tuple(calls)


def _choices(value: Any) -> Any:
    if isinstance(value, list):
        return [_choices(each) for each in value]
    if not isinstance(value, dict):
        return value
    found = {}
    for key, listed in value.items():
        listed = listed if isinstance(listed, list) else [listed]
        found[key] = [_choices(each) for each in listed if each != ""]
        if "" in listed and all(isinstance(each, str) for each in listed):
            found[key].append("")
        if "" in listed or not listed:
            found[key].append(OMITTED)
    return found
