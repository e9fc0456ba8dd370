"""The error for input that the user can mend."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """Names the place, the cause and the fix. Commands print it without a traceback."""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest valid name, or all of them when none is near."""
    known = sorted(known)
    nearest = get_close_matches(name, known, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(known)}."


def nearest(name: str, known: Iterable[str]) -> str:
    """The valid name that is most like `name`, however far it is."""
    return get_close_matches(name, known, n=1, cutoff=0)[0]
