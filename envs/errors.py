"""The error for an environment that the user has set up wrongly."""

from collections.abc import Iterable
from difflib import get_close_matches


class EnvError(ValueError):
    """Names the place, the cause and the fix. Commands print it without a traceback."""


def nearest(name: str, known: Iterable[str]) -> str:
    return get_close_matches(name, known, n=1, cutoff=0)[0]
