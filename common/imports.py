"""The user's own functions and classes, named as `module:name`."""

from pkgutil import resolve_name
from typing import Any

from .errors import InputError


def import_object(path: str, setting: str) -> Any:
    """What `path` names. `setting` is the setting or option that gave it, for the error message."""
    try:
        return resolve_name(path)
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise InputError(
            f"{setting}: can't import {path!r}: {error}. Write it as module:name, and install that module "
            "or run from its folder."
        ) from error
