"""Small JSON files that carry a format version."""

import json
from pathlib import Path
from typing import Any

from .atomic import atomically
from .errors import InputError


def write_json(path: Path, value: Any) -> None:
    with atomically(path) as draft:
        draft.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def read_versioned(path: Path, newest: int) -> dict[str, Any]:
    try:
        stored = json.loads(path.read_bytes())
        newer = stored["format"] > newest
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged ({error!r}). Restore it from a copy.") from error
    if newer:
        raise InputError(
            f"{path} has format {stored['format']}, and this release reads up to {newest}. Upgrade foresay."
        )
    return stored
