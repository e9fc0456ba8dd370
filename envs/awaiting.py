"""Calling the user's `async` code from ordinary code."""

import asyncio
import inspect
import os
import threading
from collections.abc import Awaitable
from typing import Any

_loops: dict[int, asyncio.AbstractEventLoop] = {}  # By process id, since a fork has none of the threads.
_starting = threading.Lock()


def awaited(value: Any) -> Any:
    """The value itself, or its result if it is awaitable.

    A process has one event loop, in a thread of its own. So clients that are bound to a loop can be shared
    between episodes, and it works in a notebook, whose main thread is already running a loop.
    """
    if not inspect.isawaitable(value):
        return value
    return asyncio.run_coroutine_threadsafe(_result_of(value), _event_loop()).result()


def is_async(target: Any) -> bool:
    """Whether this is an `async` function, or a class whose `reset` or `step` is one."""
    parts = (target, getattr(target, "reset", None), getattr(target, "step", None))
    return any(map(inspect.iscoroutinefunction, parts))


async def _result_of(value: Awaitable[Any]) -> Any:
    try:
        return await value
    except SystemExit as error:  # It would stop the loop, and with it every other episode.
        raise RuntimeError(f"the environment called exit({error.code!r})") from error


def _event_loop() -> asyncio.AbstractEventLoop:
    with _starting:
        if os.getpid() not in _loops:
            loop = _loops[os.getpid()] = asyncio.new_event_loop()
            threading.Thread(target=loop.run_forever, name="foresay-event-loop", daemon=True).start()
        return _loops[os.getpid()]
