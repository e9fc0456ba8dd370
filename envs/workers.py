"""Environments that run beside the model: they step while it works, and a crash ends only one episode."""

import multiprocessing
import os
import shutil
import signal
import tempfile
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Collection
from contextlib import suppress
from multiprocessing import spawn
from multiprocessing.connection import Connection, wait
from typing import Any
from unittest.mock import patch

from .recipe import EnvRecipe
from .runner import EnvFailure, EnvRunner, unwrap

_PROCESS_NAME = "foresay-env"
_starting_a_process = threading.Lock()
_preparation_data = spawn.get_preparation_data


class BackgroundRunner(ABC):
    """An `EnvRunner` at the other end of a pipe. It starts on first use, and again after it is lost."""

    def __init__(self, recipe: EnvRecipe, timeout: float) -> None:
        self._recipe, self._timeout = recipe, timeout
        self._pipe: Any = None
        self._splits: set[str] = set()  # Those whose environment it has made.
        self.busy = False  # A call's result has yet to be received.
        self.loading = False  # That call has to make the environment first.
        self.deadline = 0.0  # When that call counts as hung, by `time.monotonic`.

    def send(self, method: str, *arguments: Any) -> None:
        """Begin a call of one of `EnvRunner`'s methods."""
        if self.busy:  # An abandoned episode's result must not pass for this call's.
            self.close()
        if self._pipe is None:
            self._pipe, theirs = multiprocessing.Pipe()
            self._start(theirs)
        self.loading = method != "step" and arguments[0] not in self._splits
        if self.loading:
            self._splits.add(arguments[0])
        self.busy, self.deadline = True, time.monotonic() + self._patience
        with suppress(OSError):  # It has died, which `receive` reports.
            self._pipe.send((method, *arguments))

    def receive(self) -> Any:
        """Wait for the call's result. Raises `EnvFailure` if the environment raised, hung or died."""
        try:
            if self._pipe.poll(max(self.deadline - time.monotonic(), 0)):
                result, self.busy = self._pipe.recv(), False
                if isinstance(result, EnvFailure):
                    self._splits.clear()
                return unwrap(result)
            failure = EnvFailure.from_timeout(self._timeout)
        except (EOFError, OSError):
            failure = self._cause_of_death()
        self.close()
        raise failure

    def close(self) -> None:
        if self._pipe is None:
            return
        with suppress(OSError):
            self._pipe.send(("close",))
            self._pipe.poll(0 if self.busy else 1)
        self._stop()
        self._pipe.close()
        self._pipe, self.busy = None, False
        self._splits.clear()

    def fileno(self) -> int:
        return self._pipe.fileno()

    @property
    def _patience(self) -> float:
        return self._timeout

    @abstractmethod
    def _start(self, pipe: Connection) -> None: ...

    @abstractmethod
    def _stop(self) -> None: ...

    def _cause_of_death(self) -> EnvFailure:
        return EnvFailure("the environment stopped without an answer")


class Worker(BackgroundRunner):
    """Runs the environment in a process of its own."""

    _process: Any = None

    @property
    def _patience(self) -> float:
        return 2 * self._timeout  # Its own alarm comes first, unless the environment took that over.

    def _start(self, pipe: Connection) -> None:
        # Forked from a small server that has imported the environment once, and has no torch or CUDA in it.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__, *self._recipe.modules])
        self._scratch = tempfile.mkdtemp(prefix="foresay-")
        arguments = pipe, self._recipe, self._timeout, {**os.environ, "TMPDIR": self._scratch}
        process = context.Process(target=_serve_in_process, args=arguments, name=_PROCESS_NAME)
        with _starting_a_process, patch.object(spawn, "get_preparation_data", _without_main_module):
            process.start()
        self._process = process
        pipe.close()

    def _stop(self) -> None:
        if self._process is not None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)  # With whatever the environment started.
            self._process.kill()
            self._process.join()
            self._process = None
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _cause_of_death(self) -> EnvFailure:
        self._process.join(1)
        if self._process.exitcode == -signal.SIGALRM:
            return EnvFailure.from_timeout(self._timeout)
        return EnvFailure(f"the environment's process died with exit code {self._process.exitcode}")


class ThreadWorker(BackgroundRunner):
    """Runs an `async` environment in this process. The thread waits, while the one event loop does the work."""

    def _start(self, pipe: Connection) -> None:
        threading.Thread(target=_serve, args=(pipe, self._recipe, None), daemon=True).start()

    def _stop(self) -> None:
        """The thread ends when it finds the pipe closed."""


def open_runners(
    recipe: EnvRecipe, count: int, workers: bool, timeout: float
) -> list[EnvRunner | BackgroundRunner]:
    """`count` runners. No worker can import code from the user's script or notebook, so that runs here."""
    if workers and recipe.importable:
        return [Worker(recipe, timeout) for _ in range(count)]
    if workers and recipe.is_async:
        return [ThreadWorker(recipe, timeout) for _ in range(count)]
    # With workers turned off there is no time limit, so that a debugger can pause a step.
    return [EnvRunner(recipe, timeout if workers else None) for _ in range(count)]


def wait_for_any(runners: Collection[BackgroundRunner], seconds: float) -> set[BackgroundRunner]:
    """Wait up to `seconds` for any of these busy runners. Returns those that have answered or run out of time."""
    first_deadline = min(runner.deadline for runner in runners)
    waitable: Any = runners
    answered: Any = wait(waitable, max(min(seconds, first_deadline - time.monotonic()), 0))
    now = time.monotonic()
    return {*answered, *(runner for runner in runners if runner.deadline <= now)}


def _without_main_module(name: str) -> dict[str, Any]:
    """What multiprocessing tells a new process, less the order to run the user's script again."""
    data = _preparation_data(name)
    if name != _PROCESS_NAME:
        return data
    return {key: value for key, value in data.items() if not key.startswith("init_main_from")}


def _serve(pipe: Connection, recipe: EnvRecipe, alarm: float | None) -> None:
    runner = EnvRunner(recipe)
    with suppress(EOFError, OSError), pipe:
        while True:
            request = pipe.recv()
            if alarm:
                # With no handler the kernel ends the process, even in a C loop that Python can't interrupt.
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.setitimer(signal.ITIMER_REAL, alarm)
            result = runner.call(*request)
            if alarm:
                signal.setitimer(signal.ITIMER_REAL, 0)
            pipe.send(result)


def _serve_in_process(pipe: Connection, recipe: EnvRecipe, timeout: float, variables: dict[str, str]) -> None:
    os.setpgid(0, 0)
    # Slurm signals every process of a job. A worker that died of it would fail an episode, so it stays
    # until its parent ends it.
    signal.signal(signal.SIGTERM, lambda *_: None)
    os.environ.update(variables)
    tempfile.tempdir = variables["TMPDIR"]
    watcher = threading.Thread(target=_die_with_parent, args=[tempfile.tempdir], daemon=True)
    watcher.start()
    _serve(pipe, recipe, timeout)
    watcher.join()


def _die_with_parent(scratch: str) -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
    shutil.rmtree(scratch, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)
