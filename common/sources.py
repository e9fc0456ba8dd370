"""Opening a user's file, compressed or not, within one set of limits, and pointing at a place in it."""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import BinaryIO, Literal

from xopen import xopen

from .errors import InputError

# An archive's members may be packed with Zstandard, which the standard library reads from 3.14 on.
if sys.version_info >= (3, 14):
    import zipfile
else:
    from backports.zstd import zipfile

AnyPath = str | PathLike[str]

COMPRESSED = (".gz", ".bz2", ".xz", ".zst")
MAX_LINE_BYTES = 64 << 20  # This also bounds a table's cell.
MAX_WHOLE_BYTES = 1 << 30  # This bounds a file whose whole content is held in memory.
_BLOCK_BYTES = 1 << 18


@dataclass(frozen=True)
class Source:
    """A file, and what its records are counted in, from 1."""

    path: Path
    unit: Literal["line", "item", "row", "sample", "trial", "episode"] = "line"
    # What a record is called, where its number would not help anyone to find it.
    names: dict[int, str] = field(default_factory=dict, compare=False, repr=False)

    def place(self, number: int) -> str:
        if number in self.names:
            return f"{self.path}, {self.unit} {self.names[number]}"
        return f"{self.path}:{number}" if self.unit == "line" else f"{self.path}, {self.unit} {number}"

    def error(self, number: int, message: str) -> InputError:
        return InputError(f"{self.place(number)}: {message}")


def uncompressed_name(path: Path) -> Path:
    return Path(path.stem if path.suffix.lower() in COMPRESSED else path.name)


def format_suffix(path: Path) -> str:
    """The ending that tells the format: `.csv` for `Steps.CSV.gz`."""
    return uncompressed_name(path).suffix.lower()


def check_size(path: Path) -> None:
    """Refuse a file that unpacks to more than may be held in memory, before any of it is held."""
    with _opened(path) as file:
        size = path.stat().st_size
        if path.suffix.lower() in COMPRESSED:
            size = 0
            while size <= MAX_WHOLE_BYTES and (block := file.read(_BLOCK_BYTES)):
                size += len(block)
    refuse_if_too_large(path, size)


def read_bytes(path: Path) -> bytes:
    content = io.BytesIO()
    with _opened(path) as file:
        refuse_if_too_large(path, path.stat().st_size)
        while block := file.read(_BLOCK_BYTES):
            content.write(block)
            refuse_if_too_large(path, content.tell())
    return content.getvalue()


def read_text(path: Path) -> str:
    return _decoded(read_bytes(path), path, first_line=1)


def read_lines(path: Path) -> Iterator[str]:
    """Every line, with its line break as `\\n`. Only a small part of the file is held at a time."""
    return chain.from_iterable(io.StringIO(block, newline=None) for block in _blocks_of_lines(path))


@contextmanager
def opened_archive(path: Path, kind: str) -> Iterator[zipfile.ZipFile]:
    """A file that is a zip archive. `kind` names its format, as in "an Excel workbook"."""
    content = io.BytesIO(read_bytes(path)) if path.suffix.lower() in COMPRESSED else path
    try:
        with zipfile.ZipFile(content) as archive:
            yield archive
    except (InputError, MemoryError):
        raise
    except Exception as error:  # Each decompressor and parser has an error class of its own.
        raise InputError(
            f"Can't read {path} as {kind}: it is damaged, cut off or encrypted ({error}). Save it again."
        ) from None


def _blocks_of_lines(path: Path) -> Iterator[str]:
    line = 1
    with _opened(path) as file:
        while block := file.read(_BLOCK_BYTES):
            begun = len(block) - 1 - block.rfind(b"\n")
            rest = file.readline(MAX_LINE_BYTES + 1)
            if begun + len(rest) > MAX_LINE_BYTES:
                raise Source(path).error(
                    line + block.count(b"\n"),
                    f"the line is over {MAX_LINE_BYTES >> 20} MiB, the limit. Write one record a line.",
                )
            block += rest
            yield _decoded(block, path, line)
            line += block.count(b"\n")


def _decoded(content: bytes, path: Path, first_line: int) -> str:
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = first_line + content.count(b"\n", 0, error.start)
        raise Source(path).error(
            line, "this is not UTF-8 text, or it is cut off. Save the file as UTF-8 (in Excel, 'CSV UTF-8')."
        ) from None


def refuse_if_too_large(path: Path, size: int) -> None:
    if size > MAX_WHOLE_BYTES:
        raise InputError(
            f"{path} holds more than {MAX_WHOLE_BYTES >> 20:,} MiB, the limit for a file that is held in memory. "
            "Keep only the records and keys that are needed. A log can also be saved as JSON Lines or CSV."
        )


@contextmanager
def _opened(path: Path) -> Iterator[BinaryIO]:
    try:
        with xopen(path, "rb", threads=0) as file:
            yield file
    except (InputError, MemoryError):
        raise
    except Exception as error:  # Each decompressor has an error class of its own.
        if isinstance(error, OSError) and error.errno:
            raise InputError(f"{path}: {error.strerror}.") from None
        raise InputError(
            f"Can't read {path}: it is damaged or cut off ({error}). Copy or compress it again."
        ) from None
