"""Running one environment, one episode at a time, and turning its crashes into values."""

import signal
import threading
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from ..common.errors import InputError
from .base import StepResult, TaskEnv
from .recipe import EnvRecipe

# Each observation with the action that followed; None after the last.
Past = Sequence[tuple[str, str | None]]


class EnvFailure(Exception):
    """The environment raised, hung or died. `details` is the traceback, if there is one."""

    def __init__(self, message: str, details: str = "") -> None:
        super().__init__(message)
        self.details = details or message

    @classmethod
    def from_error(cls, error: BaseException) -> "EnvFailure":
        # An error can quote a file name that is not valid Unicode, and the message is written to files.
        message = f"{type(error).__name__}: {error}".encode(errors="backslashreplace").decode()
        return cls(message, "".join(traceback.format_exception(error)).rstrip())

    @classmethod
    def from_timeout(cls, seconds: float) -> "EnvFailure":
        return cls(f"the environment gave no answer in {seconds:g} s (compute.env_timeout)")


class ReplayFailure(EnvFailure):
    """The environment broke while it was brought back to a fork's starting point, so the agent isn't at fault."""


class _TimedOut(BaseException):
    """Not an `Exception`, so that the environment's own handlers let it through."""


class EnvRunner:
    """Runs an environment in this process. It has a worker's interface: `send` a call, then `receive` its result.

    Args:
        recipe: How to make the environment.
        timeout: Seconds after which a call is interrupted, or None for no limit.
    """

    def __init__(self, recipe: EnvRecipe, timeout: float | None = None) -> None:
        self._recipe, self._timeout = recipe, timeout
        self._envs: dict[str, TaskEnv] = {}
        self._result: Any = None

    def send(self, method: str, *arguments: Any) -> None:
        self._result = self.call(method, *arguments)

    def receive(self) -> Any:
        return unwrap(self._result)

    def call(self, method: str, *arguments: Any) -> Any:
        """The method's result, or the error that `unwrap` should raise in its place."""
        try:
            with _time_limit(self._timeout):
                return getattr(self, method)(*arguments)
        except InputError as error:
            return error
        except KeyboardInterrupt:
            raise
        except _TimedOut:
            failure = EnvFailure.from_timeout(self._timeout or 0)
        except BaseException as error:  # A grader that runs the model's code can raise SystemExit, too.
            failure = error if isinstance(error, EnvFailure) else EnvFailure.from_error(error)
        # There is no telling what state the environment was left in, so the next episode gets a new one.
        with suppress(Exception, _TimedOut), _time_limit(self._timeout):
            self.close()
        self._envs.clear()
        return failure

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
        observation, reward, terminated, truncated, info = self._playing.step(action)
        return StepResult(
            text=observation,
            admissible=info.get("admissible"),
            done=terminated or truncated,
            success=info["success"],
            truncated=truncated,
            reward=reward if self._playing.graded else None,
        )

    def fork(self, split: str, task_id: str, seed: int, past: Past, action: str, new_seed: int) -> StepResult:
        """Play an episode again as far as `past` goes, then take `action` with randomness from `new_seed`."""
        try:
            self._replay(split, task_id, seed, past)
            self._playing.reseed(new_seed)
        except InputError:
            raise
        except Exception as error:
            raise ReplayFailure.from_error(error) from error
        return self.step(action)

    def advise(self, split: str, task_id: str, seed: int, past: Past) -> str | None:
        """The oracle's action at the end of `past`."""
        self._replay(split, task_id, seed, past)
        return self._playing.oracle()

    def demonstrate(self, split: str, task_id: str, seed: int) -> Sequence[tuple[StepResult, str]]:
        """The oracle's actions, each after the observation that it answered, until the episode ends."""
        result, moves = self.reset(split, task_id, seed), []
        while not result.done and (action := self._playing.oracle()) is not None:
            moves.append((result, action))
            result = self.step(action)
        return moves

    def _replay(self, split: str, task_id: str, seed: int, past: Past) -> None:
        result = self.reset(split, task_id, seed)
        for observation, action in past:
            if result.text != observation or result.done:
                raise InputError(
                    f"Task {task_id!r} went another way under the same seed and actions, so it can't be forked. "
                    "Draw all of the environment's randomness from self.np_random."
                )
            if action is not None:
                result = self.step(action)

    def _env(self, split: str) -> TaskEnv:
        if split not in self._envs:
            self._envs[split] = self._recipe.make(split)
        return self._envs[split]


def unwrap(result: Any) -> Any:
    """Raise the result if it is an error, and otherwise return it."""
    if isinstance(result, Exception):
        raise result
    return result


@contextmanager
def _time_limit(seconds: float | None) -> Iterator[None]:
    """Interrupt the block by an alarm. That takes the main thread, and an alarm that nobody else is using."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    if seconds is None or not in_main_thread or signal.getitimer(signal.ITIMER_REAL)[0]:
        yield
        return

    def interrupt(*_: object) -> None:
        raise _TimedOut

    handler = signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)
