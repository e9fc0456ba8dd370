"""The user's own search, in place of the local corpus."""

from collections.abc import Callable
from itertools import islice

from ...common.errors import InputError
from ...common.imports import find_callable
from ..awaiting import awaited
from .corpus import passages

Search = Callable[[str, int], list[str]]  # from a query and a count to that many passages or fewer


def open_service(path: str, length: int) -> Search:
    """`path` names a function of a query and a count. Each result is cut to `length` characters."""
    service = find_callable(path, "`service`")

    def search(query: str, count: int) -> list[str]:
        found = awaited(service(query, count))
        if not isinstance(found, list | tuple) or not all(isinstance(each, str) for each in found):
            raise InputError(f"{path} returned {found!r:.80}. It must return a list of strings.")
        return [passage for text in found[:count] for passage in islice(passages(text, length), 1)]

    return search
