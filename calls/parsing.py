"""Reading a call in a model's text, and where in that text each field's value stands."""

import re
from collections.abc import Iterator
from typing import Any

from .call import ARGUMENTS, NAME, Call, below, is_field
from .values import read_value

MAX_CHARACTERS = 100_000
Span = tuple[int, int]

_ACTION, _INPUT = "Action:", "Action Input:"
_AS_A_TOKEN = re.compile("<tool_(.*)>")  # as the models that STE fine-tuned write a name
_BETWEEN = re.compile(r"[\s,:]*")  # enough to step through JSON that is known to be valid


class UnreadableCall(ValueError):
    """A model's text holds no call. That is the model's failure, not the user's."""


def parse_call(text: str) -> Call | None:
    """The first call, as `{"name": ..., "arguments": {...}}` or as `Action: ... Action Input: {...}`."""
    try:
        return read_call(text)[0]
    except UnreadableCall:
        return None


def field_spans(text: str) -> dict[str, Span]:
    """Where each field's value starts and ends in the text. A string's opening quote is left out."""
    try:
        return read_call(text)[1]
    except UnreadableCall:
        return {}


def read_call(text: str) -> tuple[Call, dict[str, Span]]:
    if len(text) > MAX_CHARACTERS:
        raise UnreadableCall(f"it is over {MAX_CHARACTERS:,} characters long")
    start = text.find("{")
    if start < 0:
        raise UnreadableCall("it holds no JSON object")
    try:
        value, _ = read_value(text, start)
    except ValueError as error:
        raise UnreadableCall(f"it is not valid JSON: {error}") from None
    lead, labelled, _ = text[:start].partition(_INPUT)
    if labelled:
        name = _name_in(lead)
        first = lead.rindex(name)
        return Call(name, value), {NAME: (first, first + len(name)), **dict(_spans(text, start, ARGUMENTS))}

    key = "arguments" if "arguments" in value else "parameters"  # as Llama's templates have it
    if not isinstance(value.get("name"), str) or not isinstance(value.get(key), dict):
        raise UnreadableCall('it needs a "name", and an object as its "arguments"')
    starts = dict(_member_starts(text, start))
    spans = dict([*_spans(text, starts["name"], NAME), *_spans(text, starts[key], ARGUMENTS)])
    return Call(value["name"], value[key]), spans


def _name_in(lead: str) -> str:
    _, named, name = (part.strip() for part in lead.rpartition(_ACTION))
    if token := _AS_A_TOKEN.fullmatch(name):
        name = token[1]
    if not named or not name:
        raise UnreadableCall("it names no tool")
    return name


def _spans(text: str, start: int, pointer: str) -> Iterator[tuple[str, Span]]:
    value, end = read_value(text, start)
    if is_field(value, pointer):
        yield pointer, (start + isinstance(value, str), end)
        return
    for key, place in _member_starts(text, start):
        yield from _spans(text, place, below(pointer, key))


def _member_starts(text: str, start: int) -> Iterator[tuple[Any, int]]:
    """The key or index of each member of the object or list at `start`, and where its value begins."""
    index, place = 0, _skip(text, start + 1)
    while text[place] not in "}]":
        key = index
        if text[start] == "{":
            key, end = read_value(text, place)
            place = _skip(text, end)
        yield key, place
        index, place = index + 1, _skip(text, read_value(text, place)[1])


def _skip(text: str, place: int) -> int:
    between = _BETWEEN.match(text, place)
    return between.end() if between else place
