"""Identifying the user's data by its content, so that a run can tell whether it has changed."""

from collections.abc import Iterable
from pathlib import Path

from ..common.atomic import made_once
from ..common.digests import file_digest, short_digest
from .cache import cache_folder

_WORTH_KEEPING = 16 << 20  # Bytes. Less than this is read in a few milliseconds.

Stamp = tuple[Path, int, int, int]


def stamp(path: Path) -> Stamp:
    """Changes whenever the file does, even if its modification time is set back."""
    status = path.stat()
    return path.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def content_digest(files: Iterable[Path], root: Path | None = None) -> str:
    """A digest of what the files hold, which stays the same when they are moved, copied or touched.

    Large data is read once, and its digest is kept in the cache folder until a file changes.

    Args:
        files: In a fixed order.
        root: If given, each file's name below this folder counts too.
    """
    files = list(files)
    names = [path.relative_to(root).as_posix() if root else "" for path in files]
    stamps = [stamp(path) for path in files]

    def read_all() -> str:
        return short_digest(
            *(f"{name} {file_digest(path)}\n" for name, path in zip(names, files, strict=True))
        )

    if sum(size for _, size, _, _ in stamps) < _WORTH_KEEPING:
        return read_all()
    kept = cache_folder("digests") / short_digest(ascii((names, stamps)))
    return made_once(kept, lambda draft: draft.write_text(read_all())).read_text()


def visible_files(folder: Path) -> list[Path]:
    """Every file below the folder, in order, less the hidden ones and Python's caches."""
    found = []
    for entry in sorted(folder.iterdir()):
        if entry.name.startswith((".", "__pycache__", "__MACOSX")):
            continue
        if entry.is_file():
            found.append(entry)
        elif entry.is_dir() and not folder.resolve().is_relative_to(entry.resolve()):
            # A link that leads back up is not followed.
            found += visible_files(entry)
    return found


def path_digest(path: Path) -> str:
    """The digest of a file, or of all that a folder holds."""
    return content_digest(visible_files(path), path) if path.is_dir() else content_digest([path])
