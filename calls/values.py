"""Strict JSON, within limits that keep every walk over a value short."""

import json
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

MAX_DEPTH = 64  # of objects and lists inside each other
_HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")  # JSON can escape one, and no tokenizer takes it


def read_value(text: str, start: int = 0) -> tuple[Any, int]:
    """The value that begins at `start`, and where it ends. Any fault is a ValueError."""
    too_deep = f"it nests more than {MAX_DEPTH} deep"
    try:
        value, end = _DECODER.raw_decode(text, start)
    except RecursionError:
        raise ValueError(too_deep) from None
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        if any(_HALF_A_CHARACTER.search(text) for each in level for text in _own_texts(each)):
            raise ValueError("a text holds half of a character (a lone surrogate)")
        if not (level := [child for each in level for child in _children(each)]):
            return value, end
    raise ValueError(too_deep)


def texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    for child in _children(value):
        yield from texts_in(child)


def with_texts(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: with_texts(child, change) for key, child in value.items()}
    if isinstance(value, list):
        return [with_texts(child, change) for child in value]
    return change(value) if isinstance(value, str) else value


def _own_texts(value: Any) -> Any:
    return value if isinstance(value, dict) else [value] if isinstance(value, str) else ()


def _children(value: Any) -> Any:
    return value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        raise ValueError("an object has the same key twice")
    return members


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text:.20} is not a finite number")
    return number


_DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_float=_finite, parse_constant=_finite)
