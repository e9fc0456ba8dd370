"""Episode files: JSON Lines, an episode a line."""

import json
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path

from .atomic import atomically
from .records import Episode, LostEpisode

FORMAT = 1


def write_episodes(path: Path, episodes: Iterable[Episode | LostEpisode]) -> None:
    """Write episodes as they come. The file appears only when it is whole."""
    with atomically(path) as draft, draft.open("w", encoding="utf-8") as file:
        for episode in episodes:
            file.write(json.dumps({"format": FORMAT, **asdict(episode)}, allow_nan=False) + "\n")
