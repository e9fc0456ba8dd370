"""Where generated games, downloads and indexes are kept."""

import os
from pathlib import Path

from platformdirs import user_cache_path


def cache_folder(name: str) -> Path:
    folder = Path(os.environ.get("FORESAY_CACHE") or user_cache_path("foresay")) / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder
