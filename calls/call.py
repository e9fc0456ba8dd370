"""A call as fields, each named by its JSON Pointer: `/name`, `/arguments/city`, `/arguments/legs/0/to`.

Objects, and lists that hold objects, are taken apart. Anything else is one field, a list of numbers too.
"""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

NAME, ARGUMENTS = "/name", "/arguments"


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any]

    @property
    def fields(self) -> dict[str, Any]:
        return {NAME: self.name, **dict(fields_of(self.arguments, ARGUMENTS))}

    def with_values(self, values: Mapping[str, Any]) -> "Call":
        """The same tool and the same fields, with these arguments' values changed."""
        return Call(self.name, _replaced(self.arguments, ARGUMENTS, values))

    def __str__(self) -> str:
        return json.dumps({"name": self.name, "arguments": self.arguments}, ensure_ascii=False)


def below(pointer: str, key: str | int) -> str:
    return f"{pointer}/{str(key).replace('~', '~0').replace('/', '~1')}"


def is_field(value: Any, pointer: str) -> bool:
    if isinstance(value, dict):
        return not value and pointer != ARGUMENTS
    return not (isinstance(value, list) and any(isinstance(each, dict) for each in value))


def members(value: dict[str, Any] | list[Any]) -> dict[Any, Any]:
    return value if isinstance(value, dict) else dict(enumerate(value))


def fields_of(value: Any, pointer: str) -> Iterator[tuple[str, Any]]:
    if is_field(value, pointer):
        yield pointer, value
        return
    for key, member in members(value).items():
        yield from fields_of(member, below(pointer, key))


def _replaced(value: Any, pointer: str, values: Mapping[str, Any]) -> Any:
    if is_field(value, pointer):
        return values.get(pointer, value)
    changed = {key: _replaced(member, below(pointer, key), values) for key, member in members(value).items()}
    return changed if isinstance(value, dict) else list(changed.values())
