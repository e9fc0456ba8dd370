"""An environment's splits, and the seats at which its episodes are played."""

import os
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, Self

from ..envs.seat import SeatLost
from ..envs.workers import Worker, open_seats
from .settings import ComputeSettings, EnvSettings


@dataclass(frozen=True)
class Split:
    name: str
    task_ids: Sequence[str]
    instructions: str
    version: str
    max_steps: int
    offers_tools: bool = False


class Arena:
    def __init__(self, env: EnvSettings, compute: ComputeSettings) -> None:
        self._recipe = env.recipe()
        self.seats = open_seats(self._recipe, compute.batch_episodes, compute.workers, compute.env_timeout)
        self._noted: set[str] = set()

    def split(self, name: str) -> Split:
        with closing(self._recipe.make(name)) as env:
            for note in sorted(set(env.notes) - self._noted):
                print(note, file=sys.stderr)
            self._noted.update(env.notes)
            return Split(name, env.task_ids, env.instructions, env.version, env.max_steps, env.offers_tools)

    def each(self, method: str, calls: Sequence[tuple[Any, ...]]) -> Iterator[Any]:
        """Call a seat's method with each set of arguments, a core a call. A lost call gives None."""
        idle: SimpleQueue[Any] = SimpleQueue()
        cores = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        for seat in self.seats[: max(cores, 1)]:
            idle.put(seat)

        def call(arguments: tuple[Any, ...]) -> Any:
            seat = idle.get()
            try:
                with suppress(SeatLost):
                    seat.send(method, *arguments)
                    return seat.receive()
            finally:
                idle.put(seat)

        if not isinstance(self.seats[0], Worker):
            yield from map(call, calls)  # environments need not be thread-safe
            return
        with ThreadPoolExecutor(idle.qsize()) as threads:
            yield from threads.map(call, calls)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for seat in self.seats:
            seat.close()
