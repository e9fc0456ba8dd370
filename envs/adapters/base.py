"""What the adapters share. Each has Gymnasium's `reset` and `step`, and `CustomEnv` checks what it gives."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import numpy as np

from ...common.errors import InputError

Transition = tuple[Any, Any, bool, bool, dict[str, Any]]  # Observation, reward, terminated, truncated, info.


class Adapter:
    notes: Sequence[str] = ()
    _random_state: tuple[Any, Any] | None = None

    def final_reward(self) -> Any:
        """Called once when an episode ends, at the step limit too. It is added to the last step's reward."""
        return 0.0

    def reseed(self, seed: int) -> None:
        """Seed the generators that `own_randomness` lends out."""
        self._random_state = random.Random(seed).getstate(), np.random.RandomState(seed).get_state()

    @contextmanager
    def own_randomness(self) -> Iterator[None]:
        """Give this episode its own state of Python's and NumPy's global generators.

        These libraries draw from them. Episodes that share a process would otherwise disturb each other.
        """
        if self._random_state is None:
            self.reseed(0)
        outside = _swap_random_state(self._random_state)
        try:
            yield
        finally:
            self._random_state = _swap_random_state(outside)


def import_extra(module: str, extra: str) -> Any:
    """Import a library that only one kind of environment needs."""
    try:
        return import_module(module)
    except ImportError as error:
        raise InputError(
            f"env.name = {extra!r} needs a library: {error}. Run `pip install '.[{extra}]'`."
        ) from error


@contextmanager
def making(env_id: str) -> Iterator[None]:
    """Explain the two usual reasons why another library can't make an environment."""
    try:
        yield
    except ImportError as error:
        raise InputError(f"{env_id} needs a further library. Install the one named here: {error}") from error
    except TypeError as error:
        raise InputError(f"{env_id} can't be made: {error}. Check the settings under [env].") from error


def require_success_at(success_at: float | None, name: str) -> None:
    if success_at is None:
        raise InputError(
            f"{name} gives only a reward, and the confidence predicts a yes or no. Set env.success_at to the "
            "total reward that counts as success."
        )


def _swap_random_state(state: Any) -> tuple[Any, Any]:
    before = random.getstate(), np.random.get_state()
    random.setstate(state[0])
    np.random.set_state(state[1])
    return before
