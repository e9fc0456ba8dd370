"""The user's own functions and classes, named as `module:name`. Settings hold such names, so they can be stored."""

from contextlib import suppress
from itertools import count
from pkgutil import resolve_name
from typing import Any

from .errors import InputError

_unimportable: dict[str, Any] = {}  # Lambdas, partials and what was defined inside a function, by name.


def import_object(path: str, setting: str) -> Any:
    """What `path` names. `setting` is the setting or option that gave it, for the error message."""
    if path in _unimportable:
        return _unimportable[path]
    if "#" in path:
        raise InputError(
            f"{setting}: {path!r} was given as a Python object that has no importable name. Give it again "
            "from Python, or define it at the top level of a module."
        )
    try:
        return resolve_name(path)
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise InputError(
            f"{setting}: can't import {path!r}: {error}. Write it as module:name, and install that module "
            "or run from its folder."
        ) from error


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
    found = import_object(target, setting) if isinstance(target, str) else target
    if not callable(found):
        raise InputError(f"{setting}: {target!r:.80} is not a function or a class. Name one as module:name.")
    return found


def is_importable(path: str) -> bool:
    """Whether another process can find what `path` names."""
    return "#" not in path and not path.startswith(("__main__:", "__main__."))
