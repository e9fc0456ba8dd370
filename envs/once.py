"""Making a cached file or folder once, however many processes ask for it at the same time."""

import shutil
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock


def made_once(path: Path, make: Callable[[Path], object]) -> Path:
    """`make` writes a file or a folder at the path it is given. `path` then appears whole or not at all."""
    if path.exists():
        return path
    with FileLock(path.with_name(f".{path.name}.lock")):
        if not path.exists():
            drafts = path.with_name(f".{path.name}.partial")
            shutil.rmtree(drafts, ignore_errors=True)  # left by a process that was killed
            drafts.mkdir()
            try:
                make(drafts / path.name)
                (drafts / path.name).replace(path)
            finally:
                shutil.rmtree(drafts)
    return path
