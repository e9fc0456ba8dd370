"""Deciding how long the model waits for slow environments before it writes its next batch."""

import math
from collections.abc import Iterable
from typing import Any

from ..envs.workers import BackgroundRunner, wait_for_any

GRACE_SECONDS = 0.5
_SHORT_GRACE_SECONDS = 0.02


class StragglerPolicy:
    """Waits for every environment, unless some are silent for `GRACE_SECONDS` after the last that answered.

    Rounding depends on which episodes share a batch, so a run repeats exactly only if its batches do. Once a
    straggler has been left behind they no longer will, and a much shorter grace is enough to fill a batch.
    """

    def __init__(self) -> None:
        self._grace = GRACE_SECONDS

    def wait(self, envs: Iterable[Any]) -> set[BackgroundRunner]:
        """Wait until at least one of the runners has a result. Returns the stragglers, to be left for later."""
        envs = list(envs)
        busy = {env for env in envs if isinstance(env, BackgroundRunner) and env.busy}
        while busy:
            # Starting a worker and loading its data take an uneven time, which is no stall.
            must_wait = len(busy) == len(envs) or any(env.loading for env in busy)
            answered = wait_for_any(busy, math.inf if must_wait else self._grace)
            if not answered and not must_wait:
                self._grace = _SHORT_GRACE_SECONDS
                break
            busy -= answered
        return busy
