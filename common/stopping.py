"""Stopping on SIGTERM or Ctrl-C, at a point where the weights are those of a finished iteration."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_SIGNALS = (signal.SIGTERM, signal.SIGINT)


class Stopped(KeyboardInterrupt):
    def __init__(self, signal_number: int) -> None:
        super().__init__()
        self.exit_code = 128 + signal_number


class StopRequest:
    def __init__(self) -> None:
        self.signal_number = 0
        self.is_deferred = False
        self.waits_for_check = False  # If set, even work that obeys at once is interrupted only by `check`.
        self._at_once = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Record a stop signal in place of dying of it. Python allows that only in its main thread."""
        in_main = threading.current_thread() is threading.main_thread()
        before = {number: signal.signal(number, self._note) for number in _SIGNALS if in_main}
        try:
            yield
        finally:
            self.signal_number = 0
            for number, handler in before.items():
                signal.signal(number, handler)

    @contextmanager
    def obeyed(self, at_once: bool) -> Iterator[None]:
        """With `at_once`, a stop signal interrupts the work. Use it only for work that is safe to discard."""
        before = self._at_once
        try:
            self._obey(at_once)
            yield
        finally:
            self._obey(before)

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Keep a stop signal for later, even through work that would otherwise obey it."""
        self.is_deferred = True
        try:
            yield
        finally:
            self.is_deferred = False

    def check(self) -> None:
        """Raise `Stopped`, once, if a signal has come and the work under way is safe to discard."""
        if self._at_once and self.signal_number:
            self._at_once = False
            raise Stopped(self.signal_number)

    def _note(self, number: int, _: object) -> None:
        self.signal_number = number
        self._obey(self._at_once)

    def _obey(self, at_once: bool) -> None:
        self._at_once = at_once
        if not self.waits_for_check:
            self.check()
