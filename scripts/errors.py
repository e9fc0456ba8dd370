"""Ending a command on a fault that the user can mend."""

import sys
from collections.abc import Callable

from ..calls.errors import CallError
from ..episodes.errors import InputError


def run_plainly(command: Callable[[], object]) -> None:
    """Print such a fault as a message. Anything else is our bug, and keeps its traceback."""
    sys.path.append("")  # the user's own environment or handoff may be a file in the working folder
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore
    try:
        command()
    except Exception as error:
        from ..envs.errors import EnvError  # importing it loads Gymnasium, so only once something has failed

        if not isinstance(error, InputError | EnvError | CallError | OSError | FloatingPointError):
            raise
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
