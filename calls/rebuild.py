"""One call out of a pool of scored ones. It is valid under its schema, and its fields are all for one tool."""

import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import mean
from typing import TypeVar

from ..common.errors import InputError
from .call import Call
from .tools import Tool, is_valid

STRATEGIES = ("call", "values", "fields")
Member = TypeVar("Member")


@dataclass(frozen=True)
class Candidate:
    call: Call
    scores: Mapping[str, float]  # for each of its fields, on any scale on which higher is better

    @property
    def score(self) -> float:
        """A call is as good as its weakest field."""
        return min(self.scores.values())


def rebuild(pool: Sequence[Candidate], tools: Sequence[Tool], strategy: str) -> Call | None:
    """Ties go to the commoner choice and then the earlier, so put the greedy call first. None if none is valid.

    `call` takes the best whole call. `values` keeps the first valid call's fields and gives each its best
    value. `fields` does the same from the set of fields whose calls score best.
    """
    if strategy not in STRATEGIES:
        raise InputError(f"There is no strategy {strategy!r}. Choose from: {', '.join(STRATEGIES)}.")
    tools = tuple(tools)
    valid = [each for each in pool if is_valid(each.call, tools)]
    if not valid:
        return None
    if strategy == "call":
        return _ranked(valid, lambda each: _key(each.call.fields), lambda each: each.score)[0].call
    if strategy == "fields":
        valid = _ranked(valid, lambda e: (e.call.name, frozenset(e.call.fields)), lambda each: each.score)

    call = valid[0].call
    offers = [(each.call.fields, each.scores) for each in pool if each.call.name == call.name]
    ranked = {
        pointer: _ranked(
            [(fields[pointer], scores[pointer]) for fields, scores in offers if pointer in fields],
            lambda offer: _key(offer[0]),
            lambda offer: offer[1],
        )
        for pointer in call.fields
    }
    best = call.with_values({pointer: values[0][0] for pointer, values in ranked.items()})
    if is_valid(best, tools):
        return best
    for pointer, values in ranked.items():  # its own value is among them, so one always fits
        changed = (call.with_values({pointer: value}) for value, _ in values)
        call = next(each for each in changed if is_valid(each, tools))
    return call


def _ranked(
    members: Iterable[Member], key: Callable[[Member], Hashable], score: Callable[[Member], float]
) -> list[Member]:
    """Group the members that are alike, and give the first of each group, ranked by its mean score."""
    groups: dict[Hashable, list[Member]] = defaultdict(list)
    for member in members:
        groups[key(member)].append(member)
    order = sorted(groups.values(), key=lambda group: (-mean(map(score, group)), -len(group)))
    return [group[0] for group in order]


def _key(value: object) -> str:
    return json.dumps(value, sort_keys=True)
