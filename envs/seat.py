"""A seat: the place where one episode at a time is played."""

from collections.abc import Sequence
from typing import Any

from .base import Scene, TaskEnv
from .errors import EnvError
from .recipe import EnvRecipe


class SeatLost(Exception):
    """The environment raised, hung or died. That costs one episode, and is not the agent's failure."""


class Seat:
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
        except EnvError as error:
            return error
        except Exception as error:
            self._envs.clear()  # there is no telling what state it was left in
            return SeatLost(f"{type(error).__name__}: {error}")

    def close(self) -> None:
        while self._envs:
            self._envs.popitem()[1].close()

    def prepare(self, split: str, task_id: str) -> None:
        self._env(split).prepare(task_id)

    def reset(self, split: str, task_id: str, seed: int) -> Scene:
        self._playing = self._env(split)
        observation, info = self._playing.reset(seed=seed, options={"task_id": task_id})
        return Scene(observation, info.get("admissible"))

    def step(self, action: str) -> Scene:
        observation, _, terminated, truncated, info = self._playing.step(action)
        return Scene(observation, info.get("admissible"), terminated or truncated, info["success"], truncated)

    def demonstrate(self, split: str, task_id: str, seed: int) -> Sequence[tuple[Scene, str]]:
        """The oracle's actions, each with the scene that it answered, until it wins or the steps run out."""
        scene, moves = self.reset(split, task_id, seed), []
        while not scene.over and (action := self._playing.oracle()) is not None:
            moves.append((scene, action))
            scene = self.step(action)
        return moves

    def _env(self, split: str) -> TaskEnv:
        if split not in self._envs:
            self._envs[split] = self._recipe.make(split)
        return self._envs[split]


def unwrap(result: Any) -> Any:
    if isinstance(result, Exception):
        raise result
    return result
