"""Finding a data set's files in a folder, and the split that each one's name gives."""

import re
from collections.abc import Callable
from pathlib import Path

from .content import visible_files

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "dev", "val", "valid", "eval", "evaluation"), "validation"),
    **dict.fromkeys(("test", "testing", "holdout", "heldout"), "test"),
}
_DOCUMENTATION = re.compile(
    r"(readme|licen[sc]e|notice|source|citation)\b.*|.*\.(md|py|toml|ya?ml)", re.IGNORECASE
)
_NAMED_IN_A_NOTE = 5

FileTest = Callable[[Path], bool]


def files_by_split(
    data: Path, what: str, is_readable: FileTest, holds_tasks: FileTest, ignored: FileTest = lambda _: False
) -> tuple[dict[Path, str | None], list[str]]:
    """Every file of tasks, with the split that its path names or None, and a note on any others.

    Args:
        data: A file, which is taken as it is, or a folder, whose sub-folders are searched too.
        what: What the note calls the tasks.
        is_readable: Whether a file's format is known.
        holds_tasks: Whether a readable file holds tasks, and not a description of them, for instance.
        ignored: Whether a file has another use, and needs no note.
    """
    if not data.is_dir():
        return {data: None}, []
    candidates = [
        path
        for path in visible_files(data)
        if not ignored(path) and (is_readable(path) or not _DOCUMENTATION.fullmatch(path.name))
    ]
    files = {path: _split_in(path.relative_to(data)) for path in candidates if is_readable(path)}
    if len(files) > 1:
        # A file that is named for a split has to hold tasks, and its reader says so if it doesn't.
        files = {path: split for path, split in files.items() if split or holds_tasks(path)}
    left_out = [path.relative_to(data).as_posix() for path in candidates if path not in files]
    if not left_out:
        return files, []
    names = ", ".join(left_out[:_NAMED_IN_A_NOTE]) + (", ..." if len(left_out) > _NAMED_IN_A_NOTE else "")
    return files, [
        f"{data}: {len(left_out)} of its files hold no {what} in a known format, and are not read: {names}."
    ]


def _split_in(path: Path) -> str | None:
    """The last word of the path that names a split."""
    words = re.findall("[a-z]+", path.as_posix().lower())
    return next((SPLIT_NAMES[word] for word in reversed(words) if word in SPLIT_NAMES), None)
