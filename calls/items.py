"""A request, the tools on offer, and the calls that answer it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from .call import Call
from .matching import UNREADABLE, Accepted, Marks, nearest
from .references import label_of, references, relabelled
from .tools import Tool


@dataclass(frozen=True)
class Item:
    id: str
    request: str
    tools: tuple[Tool, ...]
    calls: tuple[Accepted, ...] = ()  # all are due; the n-th one's result is `$varN$`. Empty if unlabelled

    @property
    def api(self) -> str:
        """The tool that it calls first."""
        return self.calls[0].name

    @property
    def wording(self) -> str:
        """The request without case or spacing, so that one repeated under several ids is recognised."""
        return " ".join(self.request.lower().split())

    @property
    def undefined(self) -> list[str]:
        """The tools that it calls and has no schema for."""
        return sorted({call.name for call in self.calls} - {tool.name for tool in self.tools})


Assignment = tuple[int, ...]  # For each call made so far, the place in `item.calls` that it is taken for.


@dataclass(frozen=True)
class Progress:
    """An item's calls may come in any order in which each finds the results that it refers to.

    A call can fit several accepted ones, and only later calls show which was meant. So every assignment that
    fits so far is kept.
    """

    item: Item
    assignments: tuple[Assignment, ...] = ((),)

    @property
    def made(self) -> Assignment:
        """One assignment that fits."""
        return self.assignments[0]

    @property
    def done(self) -> bool:
        return len(self.made) == len(self.item.calls)

    @property
    def due(self) -> dict[int, Accepted]:
        """Calls that may come next, by their place, referring to results as this episode has numbered them."""
        return self._due_after(self.made)

    def after(self, call: Call | None) -> tuple[Marks, Self]:
        """The call's marks, and the progress after it. A wrong call makes no progress."""
        if call is None:
            return UNREADABLE, self
        referred_to = {
            each.label
            for place, accepted in enumerate(self.item.calls)
            for each in references(accepted, place)
        }
        all_marks: list[Marks] = []
        fitting: dict[object, Assignment] = {}
        for made in self.assignments:
            for place, accepted in self._due_after(made).items():
                all_marks.append(accepted.mark(call))
                if all_marks[-1].right:
                    fitting.setdefault(self._consequences((*made, place), referred_to), (*made, place))
        if not fitting:
            return nearest(all_marks) if all_marks else UNREADABLE, self
        right = next(marks for marks in all_marks if marks.right)
        return right, replace(self, assignments=tuple(fitting.values()))

    def _due_after(self, made: Assignment) -> dict[int, Accepted]:
        labels = {label_of(place): label_of(turn) for turn, place in enumerate(made)}
        return {
            place: relabelled(call, labels)
            for place, call in enumerate(self.item.calls)
            if place not in made and all(each.label in labels for each in references(call, place))
        }

    def _consequences(self, made: Assignment, referred_to: set[str]) -> object:
        """All that matters of an assignment from here on, so that equal calls don't multiply the assignments."""
        calls = self.item.calls
        used = sorted(calls.index(calls[place]) for place in made)
        labelled = [(turn, place) for turn, place in enumerate(made) if label_of(place) in referred_to]
        return tuple(used), tuple(labelled)


def in_sequence(calls: Sequence[Accepted], labels: Sequence[object]) -> tuple[Accepted, ...]:
    """The calls, with each reference renamed after the place of the latest earlier call with its label."""
    return tuple(
        relabelled(call, {str(label): label_of(at) for at, label in enumerate(labels[:place]) if label})
        for place, call in enumerate(calls)
    )
