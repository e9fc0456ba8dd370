"""Any Gymnasium environment with text in and out, made to look like ours."""

from typing import Any

import gymnasium
import numpy as np

from ..common.errors import InputError
from .base import StepResult, TaskEnv
from .splits import check_split, seed_for, split_of

_SEEDED_TASKS = 10_000  # a split, where the environment lists no tasks and each seed is one


class CustomEnv(TaskEnv):
    """`is_split` says that `env` was made for this split, so that all its tasks belong here."""

    def __init__(self, env: gymnasium.Env, name: str, split: str, is_split: bool, max_steps: int) -> None:
        super().__init__(max_steps)
        self._env, self._name = env, name
        self.instructions = _attribute(env, "instructions") or ""
        self.system = _attribute(env, "system") or ""
        self.version = f"{name} {_attribute(env, 'version') or ''}".strip()
        listed = _attribute(env, "task_ids")
        self._listed = None if listed is None else {str(task): task for task in listed}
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
        return self.max_steps == 1

    def begin(self, task_id: str) -> StepResult:
        if self._listed is None:
            observation, info = self._env.reset(seed=int(task_id.removeprefix("seed-")))
        else:
            seed = int(self.np_random.integers(2**31))
            observation, info = self._env.reset(seed=seed, options={"task_id": self._listed[task_id]})
        return StepResult(self._text(observation), info.get("admissible"))

    def act(self, action: str) -> StepResult:
        observation, _, terminated, truncated, info = self._env.step(action)
        over = bool(terminated or truncated)
        success = info.get("success", info.get("is_success", None if over else False))
        if not isinstance(success, bool | int | float | np.bool_ | np.number) or success not in (0, 1):
            raise InputError(
                f"{self._name}: can't tell whether the episode succeeded, since info['success'] is {success!r}. "
                "Set it to True or False on the last step. A reward doesn't say what counts as success."
            )
        return StepResult(
            self._text(observation), info.get("admissible"), over, bool(success), over and not terminated
        )

    def oracle(self) -> str | None:
        oracle = _attribute(self._env, "oracle")
        return oracle() if oracle else None

    def reseed(self, seed: int) -> None:
        self._env.unwrapped.np_random = np.random.default_rng(seed)

    def close(self) -> None:
        self._env.close()

    def _text(self, observation: Any) -> str:
        if not isinstance(observation, str):
            raise InputError(
                f"{self._name}: its observation is a {type(observation).__name__}, and the agent reads text. "
                "Describe it as a string, for instance in a gymnasium.ObservationWrapper."
            )
        return observation


def _attribute(env: gymnasium.Env, name: str) -> Any:
    return env.get_wrapper_attr(name) if env.has_wrapper_attr(name) else None
