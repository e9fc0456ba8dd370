"""Python objects given as settings. A setting holds the object's name, so that it can be stored."""

from contextlib import suppress
from itertools import count
from typing import Any

from ..common.errors import InputError
from ..common.imports import import_object

_unimportable: dict[str, Any] = {}  # Lambdas, partials and what was defined inside a function, by name.


def name_of(target: Any) -> str:
    """The `module:name` of a class or function. One that can't be imported is remembered under that name."""
    named = target if hasattr(target, "__qualname__") else type(target)
    path = f"{named.__module__}:{named.__qualname__}"
    with suppress(InputError):
        if import_object(path, "") is target:
            return path
    # The mark keeps two lambdas apart, and keeps a bound method from being taken for its class's function.
    names = (f"{path}#{number}" for number in count(1))
    return next(name for name in names if _unimportable.setdefault(name, target) == target)


def find_callable(target: Any, setting: str) -> Any:
    """The class or function that `target` is or names. `setting` gave it, for the error message."""
    if isinstance(target, str) and "#" in target and target not in _unimportable:
        raise InputError(
            f"{setting}: {target!r} was given as a Python object that has no importable name. Give it again "
            "from Python, or define it at the top level of a module."
        )
    found = target
    if isinstance(target, str):
        found = _unimportable[target] if target in _unimportable else import_object(target, setting)
    if not callable(found):
        raise InputError(f"{setting}: {target!r:.80} is not a function or a class. Name one as module:name.")
    return found


def is_importable(path: str) -> bool:
    """Whether another process can find what `path` names."""
    return "#" not in path and not path.startswith(("__main__:", "__main__."))
