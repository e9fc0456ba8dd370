"""What the search and maths environments share: a question, a tool that may be used, and one final answer."""

import re
from abc import abstractmethod
from pathlib import Path
from typing import ClassVar

from ..common.errors import InputError
from .base import StepResult, TaskEnv
from .options import check_counts
from .questions import Question, digest, read_questions, unread_files
from .splits import check_split

_ACTION = re.compile(r"\s*([a-zA-Z]+)[ \t]*:(.*)", re.DOTALL)


def parse_action(action: str) -> tuple[str, str]:
    """Split `verb: text` into its verb and its text. Any other action gives two empty strings."""
    match = _ACTION.match(action.encode(errors="replace").decode())
    return (match[1].lower(), match[2]) if match and match[2].strip() else ("", "")


def check_share(option: str, value: object) -> None:
    if not isinstance(value, int | float) or not 0 <= value <= 1:
        raise InputError(f"`{option}` can't be {value!r}. It takes a number from 0 to 1.")


class QuizEnv(TaskEnv):
    """`tool` is true, false, or the share of episodes that have it.

    The opening says whether there is a tool, and the instructions don't. So one prompt serves both cases.
    """

    verb: ClassVar[str]  # that calls the tool
    offer: ClassVar[str]  # how the opening describes it

    def __init__(self, data: str | Path | None, split: str, max_steps: int, tool: bool | float) -> None:
        super().__init__(max_steps)
        check_split(split)
        check_counts(max_steps=max_steps)
        check_share("tool", tool)
        if data is None:
            raise InputError(
                "This environment needs questions. Name their file or folder: --set env.data=PATH."
            )
        self.data, self._tool_share = Path(data).expanduser(), float(tool)
        self.all_questions = read_questions(self.data)
        self.notes = unread_files(self.data)
        self._questions = {each.id: each for each in self.all_questions if each.split == split}
        if not self._questions:
            raise InputError(
                f"{data} has no question in the {split} split. Add questions, give them a `split` column, "
                f"or put a file with {split!r} in its name in a folder with the others."
            )
        self.task_ids = tuple(self._questions)
        self.version = f"1 questions={digest(self.all_questions)} tool={self._tool_share:g}"

    @abstractmethod
    def use_tool(self, text: str) -> str: ...

    @abstractmethod
    def is_right(self, answer: str) -> bool: ...

    @abstractmethod
    def oracle_call(self) -> str | None:
        """What the oracle gives the tool, if it has a use for it."""

    def begin(self, task_id: str) -> StepResult:
        self.question: Question = self._questions[task_id]
        self._has_tool, self._used_tool = self.np_random.random() < self._tool_share, False
        return StepResult(f"Question: {self.question.text}\n{self._choices}")

    def act(self, action: str) -> StepResult:
        verb, text = parse_action(action)
        if verb == "answer":
            right = self.is_right(text.strip())
            return StepResult("Right." if right else "Wrong.", done=True, success=right)
        if verb == self.verb and self._has_tool:
            self._used_tool = True
            return StepResult(self.use_tool(text))
        return StepResult(f"You can't do that. {self._choices}")

    def oracle(self) -> str:
        if self._has_tool and not self._used_tool and self._steps_left > 1 and (call := self.oracle_call()):
            return f"{self.verb}: {call}"
        return f"answer: {self.question.answers[0]}"

    @property
    def _choices(self) -> str:
        return self.offer if self._has_tool else "You have no tool."
