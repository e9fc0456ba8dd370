"""What our environments share: tasks by id, a step limit, and success kept apart from ending."""

from abc import ABC, abstractmethod
from collections.abc import Container, Sequence
from dataclasses import dataclass
from functools import cached_property
from string import ascii_lowercase
from typing import Any

import gymnasium
import numpy as np
from gymnasium.error import ResetNeeded

from ..common.errors import InputError, nearest

SPLITS = ("train", "validation", "test")


class AnyText(gymnasium.Space[str]):
    """Every string. Gymnasium's own `Text` needs a fixed alphabet and length, which a model won't keep to."""

    def contains(self, x: Any) -> bool:
        return isinstance(x, str)

    def sample(self, mask: Any = None, probability: Any = None) -> str:
        return "".join(self.np_random.choice(list(ascii_lowercase + " "), size=12))

    @property
    def is_np_flattenable(self) -> bool:
        return False

    def __eq__(self, other: object) -> bool:
        return isinstance(other, AnyText)


@dataclass(frozen=True)
class StepResult:
    """What an environment gives after a reset or an action."""

    text: str  # The observation.
    admissible: Sequence[str] | None = None  # Every valid action, or None where they can't be listed.
    done: bool = False  # The episode has ended, whether it terminated or was truncated.
    success: bool = False
    truncated: bool = False  # A limit on steps or time ended it.
    reward: float | None = None  # None where success is all that the environment pays.
    error: str = ""  # How the environment broke, if that is what ended the episode.


class TaskEnv(gymnasium.Env[str, str], ABC):
    """A subclass sets the first three attributes below, and says how a task begins and what an action does."""

    instructions: str  # How to play, for the agent's prompt.
    version: str  # Changes with whatever decides the tasks, the wording and the rules.
    task_ids: Sequence[str]
    system = ""  # The user's own system prompt.
    offers_tools = False  # An episode opens with `<tools>[...]</tools>` on one line, and actions are calls.
    graded = False  # Its rewards can be more than success, so they are recorded and trained on.
    can_stall = True  # False if every step is a short computation, which a batch should always wait for.
    notes: Sequence[str] = ()  # What the user should know of its data, such as tasks that were left out.

    def __init__(self, max_steps: int) -> None:
        self.max_steps = max_steps
        self.observation_space = AnyText()
        self.action_space = AnyText()
        self._steps_left = 0

    @property
    def single_turn(self) -> bool:
        """Whether an episode is one prompt and one answer, with no steps to count down."""
        return False

    @abstractmethod
    def begin(self, task_id: str) -> StepResult:
        """Start an episode of the task, and give its first observation."""

    @abstractmethod
    def act(self, action: str) -> StepResult:
        """Take one step. `action` is a model's raw text, so it may hold anything."""

    @abstractmethod
    def oracle(self) -> str | None:
        """The next action on a way to win from here, or None if none is known."""

    def prepare(self, task_id: str) -> None:
        """Do a task's slow one-off work, such as compiling its game, ahead of the first reset."""

    def reseed(self, seed: int) -> None:
        """Draw the rest of this episode's randomness from a new seed, as a fork of it needs."""
        self.np_random = np.random.default_rng(seed)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed)
        task_id = (options or {}).get("task_id")
        if task_id is None:
            task_id = self.task_ids[int(self.np_random.integers(len(self.task_ids)))]
        elif task_id not in self._known_tasks:
            meant = nearest(str(task_id), self.task_ids[:10_000])
            raise InputError(f"This split has no task {task_id!r}. The nearest in `task_ids` is {meant!r}.")
        self.task_id = task_id
        result = self.begin(task_id)
        self._steps_left = self.max_steps
        return result.text, self._info(result)

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        if self._steps_left == 0:
            raise ResetNeeded("No episode is under way. Call reset() first.")
        result = self.act(action)
        self._steps_left = 0 if result.done else self._steps_left - 1
        terminated = result.done and not result.truncated
        truncated = self._steps_left == 0 and not terminated
        reward = float(result.success) if result.reward is None else result.reward
        return result.text, reward, terminated, truncated, self._info(result)

    @cached_property
    def _known_tasks(self) -> Container[str]:
        return frozenset(self.task_ids)

    def _info(self, result: StepResult) -> dict[str, Any]:
        info: dict[str, Any] = {"task_id": self.task_id, "success": result.success}
        if result.admissible is not None:
            info["admissible"] = list(result.admissible)
        return info
