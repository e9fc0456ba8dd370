"""Fetching an official file, and telling whether a file is the official one."""

from pathlib import Path
from typing import NamedTuple

import gdown
from gdown.exceptions import DownloadError

from ..common.digests import file_digest
from ..common.errors import InputError

_PATIENCE_SECONDS = 60


class OfficialFile(NamedTuple):
    name: str
    url: str
    sha256: str | None  # None where no checksum is known

    def matches(self, path: Path) -> bool:
        return file_digest(path) == self.sha256


def download(file: OfficialFile, folder: Path, mirror: str | None) -> Path:
    """Fetch into `folder`, going on from any earlier attempt. A file with the wrong checksum is not kept."""
    url = f"{mirror.rstrip('/')}/{file.name}" if mirror else file.url
    path = folder / file.name
    if file.sha256 is None:
        path.unlink(missing_ok=True)  # nothing could tell a bad earlier copy from a good one
    try:
        if not path.exists():
            gdown.download(url, str(path), resume=True, use_cookies=False, timeout=_PATIENCE_SECONDS)
    except (DownloadError, OSError) as error:
        raise InputError(
            f"Could not fetch {url}: {' '.join(str(error).split())}\n"
            f"Run the command again to go on, or save it as {file.name} and name its folder with --from."
        ) from error
    if file.sha256 and not file.matches(path):
        path.unlink()
        raise InputError(
            f"{url} is not the official {file.name}: its SHA-256 should be {file.sha256}. "
            "Run the command again, or name a folder of files that you trust with --from."
        )
    return path
