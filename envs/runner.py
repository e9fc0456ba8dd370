"""A seat: the place where one episode at a time is played."""

from collections.abc import Sequence
from typing import Any

from ..common.errors import InputError
from .base import StepResult, TaskEnv
from .recipe import EnvRecipe

Past = Sequence[tuple[str, str | None]]  # each observation with the action that followed; None after the last


class EnvFailure(Exception):
    """The environment raised, hung or died. That costs one episode, and is not the agent's failure."""


class EnvRunner:
    """Plays in this process. `send` asks for a method's result and `receive` gives it, as with a worker."""

    def __init__(self, recipe: EnvRecipe) -> None:
        self._recipe = recipe
        self._envs: dict[str, TaskEnv] = {}
        self._result: Any = None

    def send(self, method: str, *arguments: Any) -> None:
        self._result = self.call(method, *arguments)

    def receive(self) -> Any:
        return unwrap(self._result)

    def call(self, method: str, *arguments: Any) -> Any:
        """The method's result, or the error that `unwrap` should raise in its place."""
        try:
            return getattr(self, method)(*arguments)
        except InputError as error:
            return error
        except Exception as error:
            self._envs.clear()  # there is no telling what state it was left in
            return EnvFailure(f"{type(error).__name__}: {error}")

    def close(self) -> None:
        while self._envs:
            self._envs.popitem()[1].close()

    def prepare(self, split: str, task_id: str) -> None:
        self._env(split).prepare(task_id)

    def reset(self, split: str, task_id: str, seed: int) -> StepResult:
        self._playing = self._env(split)
        observation, info = self._playing.reset(seed=seed, options={"task_id": task_id})
        return StepResult(observation, info.get("admissible"))

    def step(self, action: str) -> StepResult:
        observation, _, terminated, truncated, info = self._playing.step(action)
        return StepResult(
            observation, info.get("admissible"), terminated or truncated, info["success"], truncated
        )

    def fork(self, split: str, task_id: str, seed: int, past: Past, action: str, luck: int) -> StepResult:
        """Play an episode again as far as `past` goes, then take `action` with new luck."""
        self._replay(split, task_id, seed, past)
        self._playing.reseed(luck)
        return self.step(action)

    def advise(self, split: str, task_id: str, seed: int, past: Past) -> str | None:
        """The oracle's action at the end of `past`."""
        self._replay(split, task_id, seed, past)
        return self._playing.oracle()

    def demonstrate(self, split: str, task_id: str, seed: int) -> Sequence[tuple[StepResult, str]]:
        """The oracle's actions, each with the scene that it answered, until it wins or the steps run out."""
        scene, moves = self.reset(split, task_id, seed), []
        while not scene.over and (action := self._playing.oracle()) is not None:
            moves.append((scene, action))
            scene = self.step(action)
        return moves

    def _replay(self, split: str, task_id: str, seed: int, past: Past) -> None:
        scene = self.reset(split, task_id, seed)
        for observation, action in past:
            if scene.text != observation or scene.over:
                raise InputError(
                    f"Task {task_id!r} went another way under the same seed and actions, so it can't be forked. "
                    "Draw all of the environment's randomness from self.np_random."
                )
            if action is not None:
                scene = self.step(action)

    def _env(self, split: str) -> TaskEnv:
        if split not in self._envs:
            self._envs[split] = self._recipe.make(split)
        return self._envs[split]


def unwrap(result: Any) -> Any:
    if isinstance(result, Exception):
        raise result
    return result
