"""Seats in worker processes: environments step while the model works, and a crash stays in its seat."""

import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from types import ModuleType
from typing import Any
from unittest.mock import patch

from .recipe import EnvRecipe
from .runner import EnvFailure, EnvRunner, unwrap


class Worker:
    """A seat with a process to itself, started on first use and again after it is lost."""

    def __init__(self, recipe: EnvRecipe, timeout: float) -> None:
        self._recipe, self._timeout = recipe, timeout
        self._process: Any = None

    def send(self, method: str, *arguments: Any) -> None:
        if self._process is None:
            self._start()
        with suppress(OSError):  # it has died, which `receive` reports
            self._pipe.send((method, *arguments))

    def receive(self) -> Any:
        try:
            if self._pipe.poll(
                2 * self._timeout
            ):  # its own alarm comes first, unless the environment took that over
                return unwrap(self._pipe.recv())
            code = -signal.SIGALRM
        except (EOFError, OSError):
            self._process.join(1)
            code = self._process.exitcode
        self.close()
        if code == -signal.SIGALRM:
            raise EnvFailure(f"the environment gave no answer in {self._timeout:g} s (compute.env_timeout)")
        raise EnvFailure(f"the environment's process died with exit code {code}")

    def close(self) -> None:
        if self._process is None:
            return
        with suppress(OSError):
            self._pipe.send(("close",))
            self._pipe.poll(1)
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)  # with whatever the environment started
        self._process.kill()
        self._process.join()
        self._pipe.close()
        self._process = None
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _start(self) -> None:
        # Forked from a small server that has imported the environment once, and has no torch or CUDA in it.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__, self._recipe.module])
        self._scratch = tempfile.mkdtemp(prefix="foresay-")
        self._pipe, theirs = context.Pipe()
        arguments = theirs, self._recipe, self._timeout, {**os.environ, "TMPDIR": self._scratch}
        process = context.Process(target=_serve, args=arguments)
        # Otherwise every worker would run the user's script again, or at the least import torch through it.
        with patch.dict(sys.modules, __main__=ModuleType("__main__")):
            process.start()
        self._process = process
        theirs.close()


def open_runners(
    recipe: EnvRecipe, count: int, workers: bool, timeout: float
) -> list[EnvRunner] | list[Worker]:
    """No worker can import a class from the user's own script or notebook, so that one plays in this process."""
    importable = recipe.module != "__main__" and "<" not in getattr(
        recipe.spec.entry_point, "__qualname__", ""
    )
    if workers and importable:
        return [Worker(recipe, timeout) for _ in range(count)]
    return [EnvRunner(recipe) for _ in range(count)]


def _serve(pipe: Connection, recipe: EnvRecipe, timeout: float, environment: dict[str, str]) -> None:
    os.setpgid(0, 0)
    os.environ.update(environment)
    tempfile.tempdir = environment["TMPDIR"]
    watcher = threading.Thread(target=_die_with_parent, args=[tempfile.tempdir], daemon=True)
    watcher.start()
    seat = EnvRunner(recipe)
    with suppress(EOFError, OSError):
        while True:
            request = pipe.recv()
            # With no handler the kernel ends the process, even in a C loop that Python can't interrupt.
            signal.setitimer(signal.ITIMER_REAL, timeout)
            result = seat.call(*request)
            signal.setitimer(signal.ITIMER_REAL, 0)
            pipe.send(result)
    watcher.join()


def _die_with_parent(scratch: str) -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
    shutil.rmtree(scratch, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)
