"""Opening an input file, compressed or not, and pointing at a place in it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Literal

from xopen import xopen

from ..common.errors import InputError

COMPRESSED = (".gz", ".bz2", ".xz", ".zst")
MAX_LINE_BYTES = 64 << 20
MAX_WHOLE_BYTES = 1 << 30  # for the formats that can't be read a line at a time


@dataclass(frozen=True)
class Source:
    path: Path
    unit: Literal["line", "item", "row"] = "line"  # what its records are counted in, from 1

    def error(self, number: int, message: str) -> InputError:
        place = f":{number}" if self.unit == "line" else f", {self.unit} {number}"
        return InputError(f"{self.path}{place}: {message}")


def uncompressed_name(path: Path) -> Path:
    return Path(path.stem if path.suffix.lower() in COMPRESSED else path.name)


def read_whole(path: Path) -> bytes:
    chunks, size = [], 0
    with _opened(path) as file:
        for chunk in iter(lambda: file.read(1 << 20), b""):
            chunks.append(chunk)
            size += len(chunk)
            if max(size, path.stat().st_size) > MAX_WHOLE_BYTES:
                raise InputError(
                    f"{path} holds more than {MAX_WHOLE_BYTES >> 20:,} MiB, the limit for its format. "
                    "Drop the columns that aren't needed, or save it as JSON Lines or uncompressed Parquet."
                )
    return b"".join(chunks)


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Each line that isn't blank, with its number."""
    with _opened(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES + 1), b""), start=1):
            if len(line) > MAX_LINE_BYTES:
                raise Source(path).error(
                    number, f"the line is over {MAX_LINE_BYTES >> 20} MiB. Write one episode a line."
                )
            text = as_text(line, path, number)
            if text.strip():
                yield number, text


def as_text(content: bytes, path: Path, first_line: int = 1) -> str:
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = first_line + content.count(b"\n", 0, error.start)
        raise Source(path).error(
            line, "this is not UTF-8 text, or it is cut off. Save the file as UTF-8 (in Excel, 'CSV UTF-8')."
        ) from None


def refuse_to_overwrite(out: Path, *inputs: Path) -> None:
    if out.is_dir():
        raise InputError(f"{out} is a folder. Name a file to write.")
    if out.exists() and any(out.samefile(path) for path in inputs):
        raise InputError(f"{out} is also an input. Choose another name for the output.")


@contextmanager
def _opened(path: Path) -> Iterator[BinaryIO]:
    try:
        with xopen(path, "rb", threads=0) as file:
            yield file
    except InputError:
        raise
    except Exception as error:  # each decompressor has an error class of its own
        if isinstance(error, OSError) and error.errno:
            raise InputError(f"{path}: {error.strerror}.") from None
        raise InputError(f"{path} is damaged or cut off ({error}). Copy or compress it again.") from None
