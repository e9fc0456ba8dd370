"""SHA-256 digests, which identify data and weights by their content."""

import hashlib
from pathlib import Path

_SHORT = 12  # hexadecimal digits: enough to tell things apart, and few enough to show in a message


def short_digest(*parts: str | bytes) -> str:
    """A digest of the parts, one after another."""
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part.encode(errors="replace") if isinstance(part, str) else part)
    return digest.hexdigest()[:_SHORT]


def file_digest(path: Path) -> str:
    """The whole digest of one file, as `sha256sum` prints it."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
