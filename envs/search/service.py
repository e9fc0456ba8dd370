"""The user's own search, in place of the local corpus."""

from collections.abc import Callable
from itertools import islice
from pkgutil import resolve_name

from ...common.errors import InputError
from .corpus import passages

Search = Callable[[str, int], list[str]]  # from a query and a count to that many passages or fewer


def open_service(path: str, length: int) -> Search:
    """Whatever the service raises is left to rise, so that the episode is lost rather than failed."""
    try:
        service = resolve_name(path)
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise InputError(
            f"`service`: can't import {path!r}: {error}. Write it as module:function."
        ) from error
    if not callable(service):
        raise InputError(f"`service`: {path!r} is not a function. Name one that takes a query and a count.")

    def search(query: str, count: int) -> list[str]:
        found = service(query, count)
        if not isinstance(found, list | tuple) or not all(isinstance(each, str) for each in found):
            raise TypeError(f"{path} returned {found!r:.80}. It must return a list of strings.")
        return [passage for text in found[:count] for passage in islice(passages(text, length), 1)]

    return search
