"""A data set from the Hugging Face Hub, as a folder of files that every worker can read."""

import re
from pathlib import Path

from ...common.atomic import made_once
from ...common.errors import InputError
from ..cache import cache_folder
from ..content import content_digest
from .prompt_files import is_readable

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def local_copy(data: str | Path, subset: str | None = None) -> Path:
    """`data` itself if it is a file or folder. An `owner/name` is fetched, with a file for each of its splits."""
    path = Path(data).expanduser()
    if path.exists():
        if subset is not None:
            raise InputError(f"env.subset is for a data set on the Hub, and {path} is not one. Leave it out.")
        return path
    # A mistyped path must not be sent to the Hub.
    if not _HUB_NAME.fullmatch(str(data)) or is_readable(path) or path.parent.exists():
        raise InputError(
            f"{data}: no such file or folder. Set env.data to your prompts, or to a Hub owner/name."
        )
    import datasets  # It takes a second, which workers are spared.

    try:
        splits = datasets.load_dataset(str(data), subset)
    except Exception as error:
        # The Hub's client, the network and Arrow each have error classes of their own.
        raise InputError(
            f"{data} is no file or folder, and can't be loaded from the Hub: {error}\n"
            "Check the name. If the data set has several configurations, name one as env.subset."
        ) from error

    def export(folder: Path) -> None:
        folder.mkdir()
        for name, rows in splits.items():
            rows.to_parquet(folder / f"{name}.parquet")

    files = [Path(file["filename"]) for rows in splits.values() for file in rows.cache_files]
    return made_once(cache_folder("hub") / f"{str(data).replace('/', '--')}-{content_digest(files)}", export)
