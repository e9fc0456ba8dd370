"""Requests that are answered by calling tools. Nothing is run: a call is compared with those accepted."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from ...calls.items import Item, Progress
from ...calls.matching import UNREADABLE, Marks
from ...calls.parsing import parse_call
from ...calls.read import read_items
from ...calls.references import label_of
from ...calls.tools import Tool
from ...common.digests import short_digest
from ...common.errors import InputError
from ..base import SPLITS, StepResult, TaskEnv
from ..content import Stamp, stamp, visible_files
from ..options import check_choice, check_counts
from ..toolbox import HOW_TO_CALL, tools_line

UNLABELLED = "unlabelled"

_SEVERAL_CALLS = "Make one call a step. $var1$ stands for the first call's result, and $var1.KEY$ for a part."


class ToolsEnv(TaskEnv):
    """An episode is won once every accepted call has been made, and lost at the first wrong call."""

    offers_tools = True
    can_stall = False

    def __init__(
        self,
        data: str | None = None,
        split: str = "train",
        tools: str | None = None,
        held_out: float = 0.3,
        labelled: int | None = None,
        distractors: int = 0,
        descriptions: bool = True,
    ) -> None:
        check_choice("split", split, (*SPLITS, UNLABELLED))
        check_choice("descriptions", descriptions, (True, False))
        check_counts(labelled=1 if labelled is None else labelled, distractors=distractors or 1)
        if type(held_out) not in (int, float) or not 0 < held_out <= 1:
            raise InputError(f"`held_out` can't be {held_out!r}. It takes a share above 0, up to 1.")
        if data is None:
            raise InputError("The tools environment needs requests. Set env.data to their file or folder.")
        items, self.notes, digest = _load(data, tools, _stamps(data, tools))
        self.items = {item.id: item for item in _splits(items, held_out, labelled)[split]}
        if not self.items:
            advice = "Add requests with no calls, or set env.labelled" if split == UNLABELLED else "Add more"
            raise InputError(f"{data}: none of its {len(items)} requests is in the {split} split. {advice}.")
        super().__init__(max(1, *(len(item.calls) for item in items)))
        self.task_ids = tuple(self.items)
        self.instructions = HOW_TO_CALL if self.max_steps == 1 else f"{HOW_TO_CALL} {_SEVERAL_CALLS}"
        self.version = f"tools 1, data {digest}, distractors {distractors}, descriptions {descriptions}"
        self._known = list({tool.name: tool for item in items for tool in item.tools}.values())
        self._distractors, self._descriptions = distractors, descriptions
        self._marks: Marks | None = None

    def offered(self, task_id: str) -> tuple[Tool, ...]:
        """The request's own tools, and the same distractors in every attempt."""
        tools = self.items[task_id].tools
        if not self._distractors:
            return tools
        rng = np.random.default_rng(_hash(task_id))
        others = [tool for tool in self._known if all(tool.name != own.name for own in tools)]
        tools += tuple(others[place] for place in rng.permutation(len(others))[: self._distractors])
        return tuple(tools[place] for place in rng.permutation(len(tools)))

    def marks(self, task_id: str, actions: Sequence[str]) -> Iterator[Marks]:
        """The marks that each of an episode's actions gets, without playing the episode."""
        progress = Progress(self.items[task_id])
        for action in actions:
            marks, progress = progress.after(parse_call(action))
            yield marks

    def begin(self, task_id: str) -> StepResult:
        self._progress, self._marks = Progress(self.items[task_id]), None
        tools = [tool if self._descriptions else tool.undescribed() for tool in self.offered(task_id)]
        return StepResult(tools_line(tools) + self._progress.item.request)

    def act(self, action: str) -> StepResult:
        if not self._progress.item.calls:
            return StepResult("This request has no accepted call to compare with.", done=True)
        self._marks, self._progress = self._progress.after(parse_call(action))
        if not self._marks.right:
            return StepResult(
                "That is no call." if self._marks == UNREADABLE else "That call is wrong.", done=True
            )
        if self._progress.done:
            return StepResult("Done.", done=True, success=True)
        return StepResult(f"Its result is ${label_of(len(self._progress.made) - 1)}$.")

    def oracle(self) -> str | None:
        return next((str(call.shortest) for call in self._progress.due.values()), None)

    def _info(self, result: StepResult) -> dict[str, Any]:
        marked = {"fields": dict(self._marks.fields), "missing": self._marks.missing} if self._marks else {}
        return super()._info(result) | marked


def _splits(items: Sequence[Item], held_out: float, labelled: int | None) -> dict[str, list[Item]]:
    """Split the requests by their wording, so that none is both trained and tested on."""
    splits: dict[str, list[Item]] = {name: [] for name in (*SPLITS, UNLABELLED)}
    held_out_places = {_place(item) for item in items if item.calls and _place(item) < held_out}
    for item in items:
        place = _place(item)
        if item.calls:
            splits["test" if place < held_out / 2 else "validation" if place < held_out else "train"].append(
                item
            )
        elif place not in held_out_places:
            splits[UNLABELLED].append(item)
    if labelled:
        splits[UNLABELLED] += splits["train"][labelled:]
        del splits["train"][labelled:]
    return splits


def _hash(text: str) -> int:
    return int(short_digest(text), 16)


def _place(item: Item) -> float:
    return _hash(item.wording) / 2**48


def _stamps(*paths: str | None) -> tuple[Stamp, ...]:
    named = [Path(path).expanduser() for path in paths if path]
    files = [file for path in named for file in (visible_files(path) if path.is_dir() else [path])]
    return tuple(stamp(file) for file in files if file.exists())


@lru_cache(maxsize=4)  # Every runner makes an environment of its own.
def _load(data: str, tools: str | None, _files: tuple[Stamp, ...]) -> tuple[list[Item], tuple[str, ...], str]:
    """The playable requests in a mixed order, a note on any others, and a digest."""
    items = read_items(data, tools)
    playable = sorted((i for i in items if i.tools and not i.undefined), key=lambda item: _hash(item.id))
    notes: list[str] = []
    if len(playable) < len(items):
        first = next(item for item in items if not item.tools or item.undefined)
        notes.append(
            f"{data}: {len(items) - len(playable)} of {len(items)} requests, such as {first.id!r}, are left out "
            "for lack of a tool's schema. List their `tools`, or name a file of them as env.tools."
        )
    if not playable:
        raise InputError(notes[0])
    return playable, tuple(notes), short_digest(repr(playable))
