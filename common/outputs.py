"""An output replaces nothing but an earlier output of its own kind that nobody has changed.

Each output is stamped with a digest of its kind and its content. The stamp is an extended attribute of the file
or folder, so it works for any format and adds nothing to the user's folder. Where the file system has no such
attributes, the stamp is an empty file in the user's state folder.
"""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path

from platformdirs import user_state_path

from .atomic import atomically
from .digests import file_digest, short_digest
from .errors import InputError

log = logging.getLogger(__name__)

_ATTRIBUTE = "user.foresay.output"


def check_output(path: str | PathLike[str], kind: str) -> None:
    """Refuse a path that `writing_output` would refuse. Call it before long work.

    Args:
        path: Where the file or folder will be written. An empty file or folder there may be replaced.
        kind: What the output is, as a noun for messages, such as "report". One kind never replaces another.
    """
    target = Path(path).resolve()
    parent = next(folder for folder in target.parents if folder.exists()) if target.parents else target
    if not parent.is_dir():
        raise InputError(f"Can't write {path}: {parent} is a file, not a folder. Choose another path.")
    if not os.access(parent, os.W_OK):
        raise InputError(f"Can't write {path}: {parent} is read-only. Choose another path.")
    if target.exists() and not _is_empty(target) and not _is_unchanged_output(target, kind):
        raise InputError(
            f"{path} already exists, and is not an unchanged {kind} that foresay wrote, so it was left alone. "
            "Choose another path, or remove it first."
        )


@contextmanager
def writing_output(path: str | PathLike[str], kind: str) -> Iterator[Path]:
    """Yield a draft path, at which to create a file or a folder. It becomes `path` when the block ends.

    The arguments are those of `check_output`. If the block raises, what was at `path` stays as it was.
    """
    check_output(path, kind)
    target = Path(path).resolve()  # A symbolic link stays, and what it points to is written.
    with atomically(target, replace_folder=True) as draft:
        yield draft
        check_output(path, kind)  # Someone may have saved a file there while the draft was written.
        if target.exists() and target.is_dir() != draft.is_dir():
            found = "folder" if target.is_dir() else "file"
            raise InputError(f"{path} is a {found}, which the {kind} can't replace. Choose another path.")
        _keep_stamp(draft, _stamp(draft, kind))


def _is_empty(path: Path) -> bool:
    if path.is_dir():
        return not any(path.iterdir())
    return path.is_file() and path.stat().st_size == 0


def _is_unchanged_output(path: Path, kind: str) -> bool:
    if sys.platform == "linux":
        with suppress(OSError):
            return os.getxattr(path, _ATTRIBUTE).decode() == _stamp(path, kind)
    stamps = _stamps_folder(path)
    return stamps.is_dir() and (stamps / _stamp(path, kind)).exists()


def _stamp(path: Path, kind: str) -> str:
    """A digest of the kind and of a file's bytes, or of the names and bytes of all that a folder holds."""
    parts = [kind]
    for entry in [path, *sorted(path.rglob("*"))]:
        parts += [entry.relative_to(path).as_posix(), file_digest(entry) if entry.is_file() else ""]
    return short_digest("\0".join(parts))


def _keep_stamp(draft: Path, stamp: str) -> None:
    if sys.platform == "linux":
        with suppress(OSError):
            os.setxattr(draft, _ATTRIBUTE, stamp.encode())
            return
    try:
        stamps = _stamps_folder(draft)
        stamps.mkdir(parents=True, exist_ok=True)
        (stamps / stamp).touch()
    except OSError as error:
        log.warning(
            "Can't record that foresay wrote %s (%s). Remove it to write it again.", draft.name, error
        )


def _stamps_folder(path: Path) -> Path:
    """Stamps are filed by their output's size, so that a user's large file is refused without being read."""
    size = sum(entry.stat().st_size for entry in [path, *path.rglob("*")] if entry.is_file())
    return user_state_path("foresay") / "outputs" / str(size)
