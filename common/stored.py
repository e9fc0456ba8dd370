"""Format versions, and the small JSON files that carry one."""

import json
from pathlib import Path
from typing import Any

from .atomic import atomically
from .errors import InputError


def write_json(path: Path, value: Any) -> None:
    with atomically(path) as draft:
        draft.write_text(json.dumps(value, indent=2, allow_nan=False) + "\n", encoding="utf-8")


def read_versioned(path: Path, newest: int) -> dict[str, Any]:
    try:
        stored = json.loads(path.read_bytes())
        check_format(stored["format"], newest, "file")
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged ({error!r}). Restore it from a copy.") from error
    return stored


def check_format(found: object, newest: int, what: str) -> None:
    if not any(found in (known, str(known)) for known in range(1, newest + 1)):
        raise InputError(
            f"this is {what} format {found!r:.20}, and this foresay reads up to {newest}. Upgrade foresay."
        )
