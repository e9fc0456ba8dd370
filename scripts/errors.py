"""Running a command: showing the library's log, and ending plainly on a fault that the user can mend."""

import logging
import sys
from collections.abc import Callable

from ..common.errors import InputError


def run_plainly(command: Callable[[], object]) -> None:
    """Print such a fault as a message. Anything else is our bug, and keeps its traceback."""
    sys.path.append("")  # The user's own environment or handoff may be a file in the working folder.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore
    log = logging.getLogger("foresay")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        command()
    except (InputError, OSError, FloatingPointError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
