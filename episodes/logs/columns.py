"""What people call the columns of a log."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from ...common.errors import InputError, did_you_mean

NO_COLUMN = "none"  # `--column task_id=none` says that the file has no such column.
SCORE_PREFIX = re.compile(r"scores?[_.: ](?=.)", re.IGNORECASE)
TEXT_COLUMNS = ("observation", "action")
OTHER_OUTCOME_NAMES = ("reward", "outcome")  # These count only in a file of outcomes.
_ID = re.compile(r"(?i:(?:^|[\W_])(?:uu)?id)$|[a-z]I[dD]$")


def plain_name(name: str) -> str:
    """`Task ID`, `task-id` and `taskId` are all one name."""
    return re.sub(r"[\W_]", "", name).casefold()


def is_id(name: str) -> bool:
    """True for `id`, `trace_id` and `sessionId`, and false for `valid`."""
    return bool(_ID.search(name))


def _numbered(*nouns: str) -> set[str]:
    return {noun + ending for noun in nouns for ending in ("", "id", "idx", "index", "no", "num", "number")}


# Each of our columns, with the other plain names that it goes by. They count only where ours is absent.
USUAL_NAMES: Mapping[str, set[str]] = {
    "task_id": {
        *_numbered("task", "problem", "question"),
        "instanceid",
        "exampleid",
        "queryid",
        "docid",
        "qid",
    },
    "attempt": {*_numbered("attempt", "trial", "rollout", "episode", "repeat"), "trajectoryid", "epoch"},
    "step": _numbered("step", "turn", "timestep"),
    "confidence": {"conf", "confidencepct", "confidencepercent"},
    "success": {"correct", "iscorrect", "issuccess", "solved", "resolved"},
    "withheld": set(),
    "tokens": set(),
    "observation": set(),
    "action": set(),
    "model": set(),
    "prompt": set(),
}


@dataclass(frozen=True)
class ColumnNames:
    """What the user said about a file's columns."""

    given: Mapping[str, str]  # From our name to the file's.
    by: str | None = None
    scores: tuple[str, ...] = ()
    joined: bool = False  # Outcomes come from a second file, so the log needs none, and its ids matter.

    def __post_init__(self) -> None:
        for name in self.given:
            if name not in USUAL_NAMES:
                advice = did_you_mean(name, USUAL_NAMES)
                raise InputError(f"--column takes OURS=YOURS, and {name!r} is not ours. {advice}")

    @cached_property
    def claimed(self) -> set[str]:
        """The plain names of the columns that the user gave a meaning."""
        return {plain_name(name) for name in (*self.given.values(), *self.scores, self.by) if name}

    def is_known(self, column: str) -> bool:
        name = plain_name(column)
        if self.joined and (is_id(column) or name in OTHER_OUTCOME_NAMES):
            return True
        return name in self.claimed or any(
            name == plain_name(ours) or name in usual for ours, usual in USUAL_NAMES.items()
        )

    def within(self, header: Sequence[str]) -> Self:
        """Without the names that were given for columns which this header lacks."""
        kept = [ours for ours in self.given if self.is_absent(ours) or self.matches(ours, header)]
        return replace(self, given={ours: self.given[ours] for ours in kept})

    def is_absent(self, ours: str) -> bool:
        """Whether the user said that the file has no such column."""
        return self.given.get(ours) == NO_COLUMN

    def matches(self, name: str, header: Sequence[str]) -> list[int]:
        """The places of the columns that `name` may mean. It is one of ours, or a name in the file."""
        if self.is_absent(name):
            return []
        wanted = self.given.get(name, name)
        if exact := [index for index, column in enumerate(header) if column == wanted]:
            return exact
        plain = [plain_name(column) for column in header]
        alike = [index for index, column in enumerate(plain) if column == plain_name(wanted)]
        if alike or name in self.given:
            return alike
        usual = USUAL_NAMES.get(name, set()) - self.claimed
        return [index for index, column in enumerate(plain) if column in usual]

    def needed(self, header: Sequence[str], text: bool) -> Callable[[str], bool]:
        """Which columns to hold in memory: those of `text`, or those that the figures need."""
        texts = {plain_name(self.given.get(name, name)) for name in TEXT_COLUMNS}
        if text:
            return lambda column: plain_name(column) in texts
        task, attempt, step = (self.matches(name, header) for name in ("task_id", "attempt", "step"))
        # Then any column might tell how the rows belong together.
        in_doubt = not task or not (attempt or step)
        asked = {plain_name(name) for name in (*self.scores, self.by) if name}
        asked |= {plain_name(theirs) for ours, theirs in self.given.items() if ours not in TEXT_COLUMNS}

        def is_needed(column: str) -> bool:
            if plain_name(column) in texts - asked:
                return False
            return in_doubt or self.is_known(column) or bool(SCORE_PREFIX.match(column))

        return is_needed
