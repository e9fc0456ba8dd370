"""Writing that either completes or leaves what was there."""

import errno
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from glob import escape
from pathlib import Path

from filelock import FileLock

# These are matched as text, since libraries written in Rust keep nothing else of the error.
_NO_ROOM = tuple(map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)))


@contextmanager
def atomically(path: Path, *, replace_folder: bool = False) -> Iterator[Path]:
    """Yield a draft path for a file or a folder, and move the draft to `path` once it is on disk.

    A folder that already holds something is replaced only with `replace_folder`. For a path that a user
    chose, use `outputs.writing_output`, which checks what is there first.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    drafts = path.with_name(f".{path.name}.{os.getpid()}.partial")
    shutil.rmtree(drafts, ignore_errors=True)
    try:
        drafts.mkdir()
        draft = drafts / path.name
        yield draft
        for written in drafts.rglob("*"):
            if written.is_file():  # safetensors ignores the umask, and a server may run as another user
                written.chmod(drafts.stat().st_mode & 0o666)
            _flush(written)
        if replace_folder and path.is_dir():
            _swap_folders(draft, path)
        else:
            draft.replace(path)
        _flush(path.parent)
    except Exception as error:
        if cause := next((cause for cause in _NO_ROOM if cause in str(error)), None):
            advice = "What was saved before is whole. Make room, and run the command again."
            raise OSError(f"Can't write {path}: {cause}. {advice}") from error
        raise
    finally:
        shutil.rmtree(drafts, ignore_errors=True)


def made_once(path: Path, make: Callable[[Path], object]) -> Path:
    """Have `make` write a cached file or folder, unless it exists. Processes that ask at once make it once."""
    if not path.exists():
        with FileLock(path.with_name(f".{path.name}.lock")):
            if not path.exists():
                for left_by_a_kill in path.parent.glob(f".{escape(path.name)}.*partial"):
                    shutil.rmtree(left_by_a_kill, ignore_errors=True)
                with atomically(path) as draft:
                    make(draft)
    return path


def _swap_folders(draft: Path, path: Path) -> None:
    """A rename can't replace a folder that holds files, so the old one moves aside, and back if that fails."""
    aside = draft.with_name(f"{path.name}.replaced")
    try:
        path.rename(aside)
        draft.replace(path)
    finally:
        if not path.exists():
            aside.rename(path)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
