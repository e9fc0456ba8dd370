"""The user's own environment, with Gymnasium's `reset` and `step`, made to look like ours.

All that it gives is checked here, so that a wrong type is named where it comes in.
"""

import math
from collections.abc import Iterable, Mapping
from decimal import Decimal
from numbers import Integral, Real
from typing import Any

import gymnasium
import numpy as np

from ..common.errors import InputError
from ..episodes.messages import as_observation
from .adapters.base import Adapter
from .awaiting import awaited
from .base import StepResult, TaskEnv
from .splits import check_split, seed_for, split_of
from .toolbox import HOW_TO_CALL, Toolbox

_SEEDED_TASKS = 10_000  # The size of a split, where the environment lists no tasks and each seed is one.
_DEFAULT_STEPS = 30


class CustomEnv(TaskEnv):
    """Wraps any object with `reset` and `step`, which may be `async`.

    Args:
        env: The user's environment.
        name: What messages and the version call it.
        split: The split to play.
        is_split: Whether `env` was made for this split, so that all its tasks belong here.
        max_steps: The step limit, or None for the environment's own.
        success_at: The total reward that counts as success, or None for the environment's own verdict.
    """

    graded = True

    def __init__(
        self, env: Any, name: str, split: str, is_split: bool, max_steps: int | None, success_at: float | None
    ) -> None:
        self._env, self._name = env, name
        self.adapter = env if isinstance(env, Adapter) else None  # None for the user's own class.
        self.notes = self.adapter.notes if self.adapter else ()
        if not all(callable(getattr(env, method, None)) for method in ("reset", "step")):
            raise self._wrong(
                "it", env, "An environment has reset() and step(), or reset() and tool methods."
            )
        super().__init__(max_steps or self._own_step_limit())
        self._success_at = self._attribute("success_at") if success_at is None else success_at
        self.instructions, self.system = self._text_attribute("instructions"), self._text_attribute("system")
        self.version = f"{name} {self._attribute('version') or ''}".strip()
        self.can_stall = self._attribute("can_stall") is not False
        tools = self._attribute("tools")
        self._toolbox = Toolbox(tools) if Toolbox.accepts(tools) else None
        if self._toolbox:
            self.instructions = f"{self.instructions} {HOW_TO_CALL}".strip()
        self.offers_tools = self._toolbox is not None or self._attribute("offers_tools") is True
        self._listed = self._listed_tasks()
        if self._listed is None or not is_split:
            check_split(split)
        if self._listed is None:
            self.task_ids = tuple(f"seed-{seed_for(split, index)}" for index in range(_SEEDED_TASKS))
        else:
            self.task_ids = tuple(task for task in self._listed if is_split or split_of(task) == split)
        if not self.task_ids:
            raise InputError(
                f"{name}: none of its tasks is in the {split} split. Add tasks, or take a `split` argument "
                "and list that split's tasks in `task_ids`."
            )

    @property
    def single_turn(self) -> bool:
        return self.max_steps == 1 or self._attribute("single_turn") is True

    def begin(self, task_id: str) -> StepResult:
        if self._listed is None:
            returned = self._env.reset(seed=int(task_id.removeprefix("seed-")))
        else:
            seed = int(self.np_random.integers(2**31))
            returned = self._env.reset(seed=seed, options={"task_id": self._listed[task_id]})
        observation, info = self._unpacked("reset", returned, "observation", "info")
        self._rewards: list[float] = []
        text = self._observation(observation)
        return StepResult(self._toolbox.offer(text) if self._toolbox else text, self._admissible(info))

    def act(self, action: str) -> StepResult:
        names = "observation", "reward", "terminated", "truncated", "info"
        observation, reward, terminated, truncated, info = self._unpacked(
            "step", self._env.step(action), *names
        )
        terminated, truncated = self._flag("terminated", terminated), self._flag("truncated", truncated)
        done = terminated or truncated
        reward = self._reward(reward)
        if self.adapter and (done or self._steps_left == 1):
            reward += self._reward(self.adapter.final_reward())
        self._rewards.append(reward)
        if done and observation is None:
            observation = ""  # Nobody reads the last one.
        elif self._toolbox and isinstance(observation, str):
            observation = self._toolbox.as_result(action, observation)
        return StepResult(
            text=self._observation(observation),
            admissible=self._admissible(info),
            done=done,
            success=self._success(info, done),
            truncated=done and not terminated,
            reward=reward,
        )

    def oracle(self) -> str | None:
        oracle = self._attribute("oracle")
        action = awaited(oracle()) if oracle else None
        if action is not None and not isinstance(action, str):
            raise self._wrong("what oracle() returned", action, "Return the action as a string, or None.")
        return action

    def reseed(self, seed: int) -> None:
        if self.adapter:
            self.adapter.reseed(seed)
        else:
            getattr(self._env, "unwrapped", self._env).np_random = np.random.default_rng(seed)

    def close(self) -> None:
        if close := getattr(self._env, "close", None):
            awaited(close())

    def _success(self, info: Mapping[str, Any], done: bool) -> bool:
        if self._success_at is not None:
            total = math.fsum(self._rewards)
            return total >= self._success_at or math.isclose(total, self._success_at)
        success = info.get("success", info.get("is_success"))
        if success is None and not done:
            return False
        if not _is_flag(success):
            raise InputError(
                f"{self._name}: can't tell whether the episode succeeded, since info['success'] is "
                f"{success!r:.60}. Set it to True or False on the last step, or set env.success_at to the "
                "total reward that counts as success."
            )
        return bool(success)

    def _unpacked(self, method: str, returned: Any, *names: str) -> tuple[Any, ...]:
        returned = awaited(returned)
        if not isinstance(returned, tuple | list) or len(returned) != len(names):
            raise self._wrong(f"what {method}() returned", returned, f"Return ({', '.join(names)}).")
        if not isinstance(returned[-1], Mapping):
            raise self._wrong(f"the info from {method}()", returned[-1], "Give a dict, which may be empty.")
        return tuple(returned)

    def _observation(self, observation: Any) -> str:
        if not isinstance(observation, str | list):
            raise self._wrong(
                "its observation",
                observation,
                "The agent reads text, so give a string or a list of chat messages, for instance through a "
                "gymnasium.ObservationWrapper.",
            )
        return as_observation(observation)

    def _admissible(self, info: Mapping[str, Any]) -> list[str] | None:
        if (given := info.get("admissible")) is None:
            return None
        fix = "Give a list of strings, one for each action."
        if not _is_collection(given):
            raise self._wrong("info['admissible']", given, fix)
        actions = list(given)
        for action in actions:
            if not isinstance(action, str):
                raise self._wrong("an action in info['admissible']", action, fix)
        # A set's order differs from process to process, and would change the prompt.
        return sorted(actions) if isinstance(given, set | frozenset) else actions

    def _reward(self, reward: Any) -> float:
        if getattr(reward, "shape", None) == ():  # A NumPy or torch scalar.
            reward = reward.item()
        if not isinstance(reward, Real | Decimal) or not math.isfinite(reward):
            raise self._wrong("its reward", reward, "Give a finite number, and 0 where nothing is paid.")
        return float(reward)

    def _flag(self, name: str, value: Any) -> bool:
        if not _is_flag(value):
            raise self._wrong(f"`{name}` from step()", value, "Give True or False.")
        return bool(value)

    def _listed_tasks(self) -> dict[str, Any] | None:
        """The environment's own task ids, by their text."""
        if (listed := self._attribute("task_ids")) is None:
            return None
        if not _is_collection(listed):
            raise self._wrong("`task_ids`", listed, "Give a list with an id for each task.")
        ordered = sorted(listed, key=str) if isinstance(listed, set | frozenset) else listed
        return {str(task): task for task in ordered}

    def _own_step_limit(self) -> int:
        if (limit := self._attribute("max_steps")) is None:
            return _DEFAULT_STEPS
        if not isinstance(limit, Integral) or limit < 1:
            raise self._wrong("`max_steps`", limit, "Give a whole number above 0.")
        return int(limit)

    def _text_attribute(self, name: str) -> str:
        value = self._attribute(name)
        if not isinstance(value, str | None):
            raise self._wrong(f"`{name}`", value, "Give a string.")
        return value or ""

    def _attribute(self, name: str) -> Any:
        if isinstance(self._env, gymnasium.Env):
            return self._env.get_wrapper_attr(name) if self._env.has_wrapper_attr(name) else None
        return getattr(self._env, name, None)

    def _wrong(self, what: str, value: Any, fix: str) -> InputError:
        shown = " ".join(repr(value).split())
        return InputError(f"{self._name}: {what} is a {type(value).__name__}, {shown:.80}. {fix}")


def _is_flag(value: Any) -> bool:
    return isinstance(value, Real | np.bool_) and value in (0, 1)


def _is_collection(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes)
