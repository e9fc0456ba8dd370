"""An environment of GEM, the General Experience Maker (`gem-llm`)."""

import logging
from importlib.metadata import version
from typing import Any

from ...common.errors import InputError, nearest
from ..splits import split_of
from .base import Adapter, Transition, import_extra, making, require_success_at

_DATA_ATTRIBUTES = ("dataset", "ds")  # Where its data sets, and those of Reasoning Gym, keep their rows.


class GemEnv(Adapter):
    """`id` is GEM's, and any further option goes to `gem.make`."""

    def __init__(
        self, id: str, split: str = "train", success_at: float | None = None, **options: Any
    ) -> None:
        gem = _import_gem()
        registry = gem.ENV_REGISTRY
        if id not in registry:
            raise InputError(
                f"env.id: GEM has no environment {id!r}. The nearest is {nearest(str(id), registry)!r}."
            )
        require_success_at(success_at, id)
        with self.own_randomness(), making(id):
            self._env = gem.make(id, **options)
        self.version = f"{id}, gem-llm {version('gem-llm')}"
        self._data_attribute = next((name for name in _DATA_ATTRIBUTES if hasattr(self._env, name)), None)
        if self._data_attribute:
            # A seed draws from all the rows, so with seeds for tasks the test's rows would be trained on.
            self._rows = getattr(self._env, self._data_attribute)
            self.task_ids = [task for n in range(len(self._rows)) if split_of(task := f"row-{n}") == split]
            self.max_steps = 1
            if hasattr(self._rows, "_fingerprint"):
                self.version += f", data {self._rows._fingerprint}"
            if id.startswith(("math:", "rg:")):  # Their questions don't say so.
                self.instructions = r"Put your final answer in \boxed{}."
        elif not id.endswith("-random"):  # Those draw their limit anew in each episode.
            self.max_steps = getattr(self._env, "max_turns", None)

    def reset(self, *, seed: int, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if self._data_attribute and options:
            setattr(
                self._env, self._data_attribute, [self._rows[int(options["task_id"].removeprefix("row-"))]]
            )
        self.reseed(seed)
        with self.own_randomness():
            observation, info = self._env.reset(seed=seed)
        return _framed(observation, info), {}

    def step(self, action: str) -> Transition:
        with self.own_randomness():
            observation, reward, terminated, truncated, info = self._env.step(action)
        return _framed(observation, info), reward, terminated, truncated, {}

    def close(self) -> None:
        if hasattr(self._env, "close"):
            self._env.close()


def _framed(observation: Any, info: dict[str, Any]) -> Any:
    """GEM leaves it to a wrapper to add the prefix and the suffix, which often holds the board."""
    if not isinstance(observation, str):
        return observation
    return "\n".join(part.strip() for part in (info.get("prefix"), observation, info.get("suffix")) if part)


def _import_gem() -> Any:
    """Importing GEM turns on every library's INFO logs, unless the root logger has a handler."""
    handler = logging.NullHandler()
    logging.root.addHandler(handler)
    try:
        return import_extra("gem.envs.registration", "gem")
    finally:
        logging.root.removeHandler(handler)
