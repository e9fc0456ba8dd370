"""`foresay calls grade`: four measures of how hard a request's calls are, and a level."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .call import ARGUMENTS, is_field, members
from .difficulty import dependent_fields, required_depth
from .files import at
from .items import Item
from .read import read_data
from .references import references
from .tools import Tool

LEVELS = ("easy", "medium", "hard")
# The least of each measure that makes a call medium, and hard.
CUT_OFFS = {
    "nesting_depth": (2, 3),
    "dependent_fields": (1, 3),
    "carried_values": (1, 3),
    "carried_depth": (1, 2),
}


@dataclass(frozen=True)
class Grade:
    id: str  # a request's, or a bare tool's name
    nesting_depth: int
    dependent_fields: int
    carried_values: int
    carried_depth: int
    level: str
    missing_schemas: tuple[str, ...] = ()  # tools whose dependent fields could not be counted


def grade_calls(path: str | Path, tools: str | Path | None = None) -> list[Grade]:
    """A grade for each request in a file or folder, or for each tool if it holds only tools."""
    grades = []
    for each in read_data(path, tools):
        item = Item(each.name, "", (each,)) if isinstance(each, Tool) else each
        with at(f"{path}: {item.id!r:.80}"):
            grades.append(grade(item))
    return grades


def grade(item: Item) -> Grade:
    """How hard an item is. Counts are summed over its calls, and depths are the greatest of them.

    An item with no calls is graded by its hardest tool.
    """
    schemas = {tool.name: tool.parameters for tool in item.tools}
    used = [schemas[call.name] for call in item.calls if call.name in schemas]
    judged: Sequence[Any] = used if item.calls else list(schemas.values())
    dependent = list(map(dependent_fields, judged))
    depths = [
        *map(required_depth, judged),
        *(_depth(call.shortest.arguments, ARGUMENTS) for call in item.calls),
    ]
    carried = [each for place, call in enumerate(item.calls) for each in references(call, place)]
    measures = {
        "nesting_depth": max(depths, default=0),
        "dependent_fields": sum(dependent) if item.calls else max(dependent, default=0),
        "carried_values": len(carried),
        "carried_depth": max((each.depth for each in carried), default=0),
    }
    level = max(sum(measures[name] >= least for least in cuts) for name, cuts in CUT_OFFS.items())
    return Grade(item.id, **measures, level=LEVELS[level], missing_schemas=tuple(item.undefined))


def _depth(value: Any, pointer: str = "") -> int:
    """The depth of the fields that an accepted call must have, which many schemas fail to mark as required."""
    if is_field(value, pointer) or not value:
        return 0
    return isinstance(value, dict) + max(map(_depth, members(value).values()))
