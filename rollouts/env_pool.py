"""An environment's splits, and the runners on which its episodes are played."""

import logging
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Self

from ..common.errors import InputError
from ..config.compute import ComputeSettings
from ..config.env import EnvSettings
from ..envs.content import path_digest
from ..envs.custom import CustomEnv
from ..envs.runner import EnvFailure
from ..envs.workers import BackgroundRunner, open_runners

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Split:
    """A split's tasks, with what the environment says of itself. `TaskEnv` describes each attribute."""

    name: str
    task_ids: Sequence[str]
    instructions: str
    version: str
    max_steps: int
    offers_tools: bool = False
    system: str = ""
    single_turn: bool = False
    can_stall: bool = True


class EnvPool:
    """One runner for each episode that is played at once. Leaving the `with` block closes them."""

    def __init__(self, env: EnvSettings, compute: ComputeSettings) -> None:
        self._recipe, self._data = env.recipe().with_local_data(), env.data
        self.runners = open_runners(
            self._recipe, compute.batch_episodes, compute.workers, compute.env_timeout
        )
        self._warned: set[str] = set()

    def split(self, name: str) -> Split:
        """Make the environment for this split, to learn its tasks."""
        with closing(self._recipe.make(name)) as env:
            for note in env.notes:
                self.warn_once(note, note)
            version = env.version
            # Our own environments know which files they read. The user's may read any that `env.data` holds.
            is_users = isinstance(env, CustomEnv) and env.adapter is None
            if is_users and self._data and (data := Path(self._data).expanduser()).exists():
                version += f", data {path_digest(data)}"
            return Split(
                name=name,
                task_ids=env.task_ids,
                instructions=env.instructions,
                version=version,
                max_steps=env.max_steps,
                offers_tools=env.offers_tools,
                system=env.system,
                single_turn=env.single_turn,
                can_stall=env.can_stall,
            )

    def warn_once(self, topic: str, message: str) -> None:
        """Log the message, unless one on this topic has been logged already."""
        if topic not in self._warned:
            self._warned.add(topic)
            log.warning("%s", message)

    def each(self, method: str, calls: Sequence[tuple[Any, ...]]) -> Iterator[Any]:
        """Call one of `EnvRunner`'s methods with each set of arguments, on every core, and yield the results.

        A call that breaks the environment gives None. For "demonstrate" it raises an `InputError` with the
        traceback, since a warm start would otherwise go on without those tasks.
        """
        idle: SimpleQueue[Any] = SimpleQueue()
        cores = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        for env in self.runners[: max(cores, 1)]:
            idle.put(env)

        def call(arguments: tuple[Any, ...]) -> Any:
            env = idle.get()
            try:
                env.send(method, *arguments)
                return env.receive()
            except EnvFailure as failure:
                place = f"task {arguments[1]!r}"
                if method == "demonstrate":
                    raise InputError(
                        f"The environment broke while its oracle played {place}:\n{failure.details}\n"
                        "Mend it, or set warmup.steps=0."
                    ) from None
                self.warn_once(method, f"The environment broke in {method}() on {place}:\n{failure.details}")
                return None
            finally:
                idle.put(env)

        if not isinstance(self.runners[0], BackgroundRunner):
            yield from map(call, calls)  # Environments need not be thread-safe.
            return
        with ThreadPoolExecutor(idle.qsize()) as threads:
            yield from threads.map(call, calls)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for env in self.runners:
            env.close()
