"""Progress bars, with the time left. They go to stderr, so that stdout stays the result."""

import os
import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def progress(items: Iterable[Any] | None, label: str, total: int, done: int = 0) -> tqdm:
    """A bar over `items`, or one to update by hand if they are None. Only the main rank shows it."""
    return tqdm(
        items,
        label,
        total,
        initial=done,
        disable=total == done or os.environ.get("RANK", "0") != "0",
        mininterval=0.2 if sys.stderr.isatty() else 30,  # A log file keeps every redraw.
        smoothing=0.05,
        dynamic_ncols=True,
        bar_format="{desc:<17}{bar} {n}/{total}  {elapsed}, {remaining} left{postfix}",
    )
