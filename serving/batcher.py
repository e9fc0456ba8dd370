"""The thread that runs the model, and gathers the requests of many clients into its batches."""

import logging
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from time import perf_counter
from typing import Self

from ..common.errors import InputError
from ..policy.exchange import NoAnswer
from .protocol import ChatReply, ChatRequest
from .responder import Responder

log = logging.getLogger(__name__)

_PATIENCE = 0.1  # How long to wait for one more request, as a share of the time that the last batch took.
_SHORTEST_WAIT, _LONGEST_WAIT = 0.005, 0.25  # Seconds.


@dataclass(frozen=True)
class _Job:
    request: ChatRequest
    result: Future[ChatReply | NoAnswer] = field(default_factory=Future)


class Batcher:
    """Answers up to `batch_requests` requests at a time. It runs inside a `with` block."""

    def __init__(self, responder: Responder, batch_requests: int) -> None:
        self._responder, self._limit = responder, batch_requests
        self._queue: SimpleQueue[_Job | None] = SimpleQueue()  # None asks the thread to stop.
        self._thread = threading.Thread(target=self._run, name="model", daemon=True)

    def submit(self, request: ChatRequest) -> Future[ChatReply | NoAnswer]:
        self._queue.put(job := _Job(request))
        return job.result

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._queue.put(None)
        self._thread.join()

    def _run(self) -> None:
        expected, wait = 0, _SHORTEST_WAIT
        while jobs := self._gather(expected, wait):
            began = perf_counter()
            self._answer([job for job in jobs if job.result.set_running_or_notify_cancel()])
            expected = len(jobs) + self._queue.qsize()
            wait = min(max(_PATIENCE * (perf_counter() - began), _SHORTEST_WAIT), _LONGEST_WAIT)

    def _gather(self, expected: int, wait: float) -> list[_Job]:
        """The next batch, or none when it is time to stop.

        Clients that were just answered are about to ask again. Starting without them would split them into
        two groups that take turns, each in a batch of half the size. A lone client never waits.
        """
        jobs: list[_Job] = []
        job = self._queue.get()
        with suppress(Empty):
            while job is not None:
                jobs.append(job)
                if len(jobs) == self._limit:
                    return jobs
                job = self._queue.get(timeout=wait if len(jobs) < expected else 0)
            self._queue.put(None)  # Those that came before it are still answered.
        return jobs

    def _answer(self, jobs: Sequence[_Job]) -> None:
        try:
            for index, reply in self._responder.respond([job.request for job in jobs]) if jobs else ():
                jobs[index].result.set_result(reply)
            return
        except Exception as error:
            if len(jobs) == 1:
                if not isinstance(error, InputError):
                    log.exception("A request failed.")
                jobs[0].result.set_exception(error)
                return
        # One bad request, or a batch too large for the memory, must not fail the others.
        for job in jobs:
            if not job.result.done():
                self._answer([job])
