"""Writing that either completes or leaves what was there."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Yield a draft path for a file or a new folder, and move the draft to `path` once it is on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    drafts = path.with_name(f".{path.name}.{os.getpid()}.partial")
    shutil.rmtree(drafts, ignore_errors=True)
    drafts.mkdir()
    try:
        draft = drafts / path.name
        yield draft
        for written in drafts.rglob("*"):
            _flush(written)
        draft.replace(path)
        _flush(path.parent)
    finally:
        shutil.rmtree(drafts, ignore_errors=True)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
