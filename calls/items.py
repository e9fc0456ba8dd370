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
        """The same for a request that a data set repeats under several ids."""
        return " ".join(self.request.lower().split())

    @property
    def undefined(self) -> list[str]:
        """The tools that it calls and has no schema for."""
        return sorted({call.name for call in self.calls} - {tool.name for tool in self.tools})


@dataclass(frozen=True)
class Progress:
    """An item's calls may come in any order in which each finds the results that it refers to."""

    item: Item
    made: tuple[int, ...] = ()  # their places in `item.calls`, in the order in which they came

    @property
    def done(self) -> bool:
        return len(self.made) == len(self.item.calls)

    @property
    def due(self) -> dict[int, Accepted]:
        """The calls that may come next, referring to results as this episode has numbered them."""
        labels = {label_of(place): label_of(turn) for turn, place in enumerate(self.made)}
        return {
            place: relabelled(call, labels)
            for place, call in enumerate(self.item.calls)
            if place not in self.made and all(each.label in labels for each in references(call, place))
        }

    def after(self, call: Call | None) -> tuple[Marks, Self]:
        """The call's marks, and the progress with it, which is none unless it is right."""
        marked = {place: accepted.mark(call) for place, accepted in self.due.items()} if call else {}
        for place, marks in marked.items():
            if marks.right:
                return marks, replace(self, made=(*self.made, place))
        return nearest(marked.values()) if marked else UNREADABLE, self


def in_sequence(calls: Sequence[Accepted], labels: Sequence[object]) -> tuple[Accepted, ...]:
    """With each reference renamed after the place of the latest earlier call that has its label."""
    return tuple(
        relabelled(call, {str(label): label_of(at) for at, label in enumerate(labels[:place]) if label})
        for place, call in enumerate(calls)
    )
