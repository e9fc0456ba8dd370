"""An environment's splits, and the seats at which its episodes are played."""

import logging
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, Self

from ..config.settings import ComputeSettings, EnvSettings
from ..envs.runner import EnvFailure
from ..envs.workers import Worker, open_runners

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Split:
    name: str
    task_ids: Sequence[str]
    instructions: str
    version: str
    max_steps: int
    offers_tools: bool = False
    system: str = ""  # The user's own system prompt.
    single_turn: bool = False  # An episode is one prompt and one answer.


class EnvPool:
    def __init__(self, env: EnvSettings, compute: ComputeSettings) -> None:
        self._recipe = env.recipe()
        self.runners = open_runners(
            self._recipe, compute.batch_episodes, compute.workers, compute.env_timeout
        )
        self._noted: set[str] = set()

    def split(self, name: str) -> Split:
        with closing(self._recipe.make(name)) as env:
            for note in sorted(set(env.notes) - self._noted):
                log.warning(note)
            self._noted.update(env.notes)
            return Split(
                name,
                env.task_ids,
                env.instructions,
                env.version,
                env.max_steps,
                env.offers_tools,
                env.system,
                env.single_turn,
            )

    def each(self, method: str, calls: Sequence[tuple[Any, ...]]) -> Iterator[Any]:
        """Call a seat's method with each set of arguments, a core a call. A lost call gives None."""
        idle: SimpleQueue[Any] = SimpleQueue()
        cores = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        for env in self.runners[: max(cores, 1)]:
            idle.put(env)

        def call(arguments: tuple[Any, ...]) -> Any:
            env = idle.get()
            try:
                with suppress(EnvFailure):
                    env.send(method, *arguments)
                    return env.receive()
            finally:
                idle.put(env)

        if not isinstance(self.runners[0], Worker):
            yield from map(call, calls)  # environments need not be thread-safe
            return
        with ThreadPoolExecutor(idle.qsize()) as threads:
            yield from threads.map(call, calls)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for env in self.runners:
            env.close()
