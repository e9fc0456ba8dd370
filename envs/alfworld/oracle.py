"""A shortest way to win from any state, for a player who knows where everything is.

ALFWorld's six kinds of goal are simple enough to plan directly. Its own planner searches blindly, and its
files' walkthroughs may be missing and help only until the first wrong step.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import permutations
from typing import NamedTuple

Fact = tuple[str, ...]  # a predicate and its arguments, in lower case


class Move(NamedTuple):
    action: str  # its name in the PDDL domain
    things: tuple[str, ...]  # enough of its arguments to tell it from the others


class Treatment(NamedTuple):
    result: str
    needs: str
    action: str
    appliances: tuple[str, ...]


_TREATMENTS = (
    Treatment("isclean", "cleanable", "cleanobject", ("sinkbasintype", "sinktype")),
    Treatment("ishot", "heatable", "heatobject", ("microwavetype",)),
    Treatment("iscool", "coolable", "coolobject", ("fridgetype",)),
)


@dataclass(frozen=True)
class TaskGoal:
    object_type: str
    count: int
    treatment: Treatment | None
    receptacle_type: str | None  # where the objects belong, or
    lamp_type: str | None  # what to look at one under


def read_problem(problem: str) -> tuple[list[Fact], TaskGoal | None]:
    """The opening facts and the goal of a PDDL problem. The goal is None if it is of no kind we know."""
    start, _, wish = problem.lower().partition("(:init")[2].partition("(:goal")
    facts = [tuple(atom.split()) for atom in re.findall(r"\((\w+\s[^()]*)\)", start)]
    types = dict(re.findall(r"\((?:object|receptacle)type\s+\?(\w+)\s+(\w+)", wish))
    wanted = types.get("o") or types.get("o1")
    if wanted is None or not types.keys() & {"r", "ot"}:
        return facts, None
    treatment = next((each for each in _TREATMENTS if f"({each.result}" in wish), None)
    return facts, TaskGoal(wanted, 2 if "o2" in types else 1, treatment, types.get("r"), types.get("ot"))


def plan(facts: Iterable[Fact], goal: TaskGoal | None) -> list[Move] | None:
    if goal is None:
        return None
    room = _Room(facts)
    plans = _plans_to_look(room, goal) if goal.lamp_type else _plans_to_place(room, goal)
    return min(plans, key=lambda moves: (len(moves), moves), default=None)


class _Room:
    def __init__(self, facts: Iterable[Fact]) -> None:
        self.facts = set(facts)
        pairs: defaultdict[str, list[tuple[str, str]]] = defaultdict(list)
        for fact in sorted(fact for fact in self.facts if len(fact) == 3):
            pairs[fact[0]].append((fact[1], fact[2]))
        self._pairs = pairs
        self.type = dict(pairs["objecttype"] + pairs["receptacletype"])
        self.place = dict(pairs["receptacleatlocation"])
        self.here = next((place for _, place in pairs["atlocation"]), None)
        self.held = next((thing for _, thing in pairs["holds"]), None)
        self.closed = {r for r in self.place if self.has("openable", r) and not self.has("opened", r)}

    def has(self, *fact: str) -> bool:
        return fact in self.facts

    def receptacles(self, *types: str | None) -> list[str]:
        return [receptacle for receptacle in self.place if self.type.get(receptacle) in types]

    def lying(self, object_type: str | None) -> list[tuple[str, str]]:
        """(object, receptacle) pairs. An object can lie in two receptacles at once."""
        pairs = self._pairs["inreceptacle"]
        return [(o, r) for o, r in pairs if self.type.get(o) == object_type and r in self.place]

    def within_reach(self, object_type: str) -> list[tuple[str, str | None]]:
        """Objects that can be carried, each with the receptacle to take it from: None if it is in hand."""
        in_hand = [(self.held, None)] if self.held and self.type.get(self.held) == object_type else []
        return [*in_hand, *((o, r) for o, r in self.lying(object_type) if self.has("pickupable", o))]

    def fits(self, thing: str, receptacle: str) -> bool:
        return self.has("cancontain", self.type.get(receptacle, ""), self.type.get(thing, ""))


class _Walk:
    """Moves so far, and what they have changed."""

    def __init__(self, room: _Room) -> None:
        self.moves: list[Move] = []
        self._room, self._here, self._held, self._closed = room, room.here, room.held, set(room.closed)

    def go(self, receptacle: str) -> None:
        if self._here != self._room.place[receptacle]:
            self._here = self._room.place[receptacle]
            self.moves.append(Move("gotolocation", (receptacle,)))

    def use(self, action: str, thing: str, receptacle: str) -> None:
        self.go(receptacle)
        self.moves.append(Move(action, (thing, receptacle)))

    def take(self, thing: str, source: str | None) -> None:
        if source is None:
            return
        if held := self._held:
            places = [r for r in self._room.place if self._room.fits(held, r)]
            on_the_way = (self._here, self._room.place[source])

            def detour(r: str) -> int:
                return (self._room.place[r] not in on_the_way) + (r in self._closed and r != source)

            self.put(held, min(places, key=detour, default=source))
        self._open(source)
        self.use("pickupobject", thing, source)
        self._held = thing

    def put(self, thing: str, receptacle: str) -> None:
        self._open(receptacle)
        self.use("putobject", thing, receptacle)
        self._held = None

    def _open(self, receptacle: str) -> None:
        self.go(receptacle)
        if receptacle in self._closed:
            self._closed.remove(receptacle)
            self.moves.append(Move("openobject", (receptacle,)))


def _plans_to_look(room: _Room, goal: TaskGoal) -> Iterator[list[Move]]:
    for lamp, stand in room.lying(goal.lamp_type):
        for thing, source in room.within_reach(goal.object_type):
            walk = _Walk(room)
            walk.take(thing, source)
            walk.go(stand)
            if not room.has("istoggled", lamp):
                walk.use("toggleobject", lamp, stand)
            yield walk.moves


def _plans_to_place(room: _Room, goal: TaskGoal) -> Iterator[list[Move]]:
    treatment = goal.treatment
    appliances = room.receptacles(*treatment.appliances) if treatment else [None]
    candidates = room.within_reach(goal.object_type)

    def ready(thing: str) -> bool:
        return treatment is None or room.has(treatment.result, thing)

    for target in room.receptacles(goal.receptacle_type):
        placed = {o for o, r in room.lying(goal.object_type) if r == target and ready(o)}
        wanted = [
            (thing, source)
            for thing, source in candidates
            if thing not in placed
            and room.fits(thing, target)
            and (treatment is None or room.has(treatment.needs, thing))
        ]
        for errands in permutations(wanted, max(0, goal.count - len(placed))):
            repeats = len({thing for thing, _ in errands}) < len(errands)
            if repeats or any(source is None for _, source in errands[1:]):
                continue
            for appliance in appliances:
                walk = _Walk(room)
                for thing, source in errands:
                    walk.take(thing, source)
                    if treatment and appliance and not ready(thing):
                        walk.use(treatment.action, thing, appliance)
                    walk.put(thing, target)
                yield walk.moves
