"""Marking a call, field by field, against the calls that are accepted."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from .call import ARGUMENTS, NAME, Call, below, fields_of, is_field, members

OMITTED = ...  # among a field's accepted values: it may be left out

# Two plain values match if a rule makes them equal. True is not 1, though 1.0 is.
RULES: dict[str, Callable[[Any], Any]] = {
    "exact": lambda value: (isinstance(value, bool), value),
    "bfcl": lambda value: RULES["exact"](
        re.sub(r"[ ,./\-_*^]", "", value).lower().replace("'", '"') if isinstance(value, str) else value
    ),
    "ste": lambda value: str(value).strip().lower(),
}


@dataclass(frozen=True)
class Marks:
    fields: Mapping[str, bool] = field(default_factory=dict)  # for each field that was written
    missing: tuple[str, ...] = ()

    @property
    def faults(self) -> int:
        return sum(not right for right in self.fields.values()) + len(self.missing)

    @property
    def right(self) -> bool:
        return not self.faults


UNREADABLE = Marks(missing=(NAME,))


@dataclass(frozen=True)
class Accepted:
    """A call that counts as right. Each key of `arguments`, at any depth, lists the values that it may take."""

    name: str
    arguments: dict[str, list[Any]]
    rule: str = "exact"

    @classmethod
    def only(cls, call: Call, rule: str = "exact") -> "Accepted":
        return cls(call.name, _as_only_choice(call.arguments), rule)

    @property
    def shortest(self) -> Call:
        """An accepted call: the first value of each field that may not be left out."""
        return Call(self.name, _first_choice(self.arguments))

    def mark(self, call: Call) -> Marks:
        """Mark each field of the call as right or wrong. Every field of a call to another tool is wrong."""
        if call.name != self.name:
            return Marks(dict.fromkeys(call.fields, False))
        return _joined([Marks({NAME: True}), self._against(call.arguments, self.arguments, ARGUMENTS)])

    def _against(self, value: Any, expected: Any, pointer: str) -> Marks:
        if not isinstance(value, dict | list):
            plain = not isinstance(expected, dict | list) and expected is not OMITTED
            return Marks({pointer: plain and RULES[self.rule](value) == RULES[self.rule](expected)})
        if type(value) is not type(expected):
            return Marks({place: False for place, _ in fields_of(value, pointer)})

        choices = expected if isinstance(expected, dict) else {i: [each] for i, each in enumerate(expected)}
        written = members(value)
        absent = [key for key in choices if key not in written and OMITTED not in choices[key]]
        parts = [
            nearest(self._against(member, each, below(pointer, key)) for each in choices.get(key, [OMITTED]))
            for key, member in written.items()
        ]
        marks = _joined([*parts, Marks(missing=tuple(below(pointer, key) for key in absent))])
        return Marks({pointer: marks.right}) if is_field(value, pointer) else marks


def nearest(marks: Iterable[Marks]) -> Marks:
    """The marks against the accepted call or value that comes closest, which is taken as the one meant."""
    return min(marks, key=lambda each: (not each.fields.get(NAME, True), each.faults))


def _joined(parts: list[Marks]) -> Marks:
    return Marks(
        {pointer: right for part in parts for pointer, right in part.fields.items()},
        tuple(pointer for part in parts for pointer in part.missing),
    )


def _as_only_choice(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: [_as_only_choice(member)] for key, member in value.items()}
    return [_as_only_choice(each) for each in value] if isinstance(value, list) else value


def _first_choice(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _first_choice(choices[0]) for key, choices in value.items() if OMITTED not in choices}
    return [_first_choice(each) for each in value] if isinstance(value, list) else value
