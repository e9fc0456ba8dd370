"""A few of a log's episodes with their text, for a person to read."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from ...episodes.logs.log import Log, score_column
from ...episodes.read import read_texts


@dataclass(frozen=True)
class TranscriptStep:
    step: int
    observation: str
    action: str
    scores: Mapping[str, float | None]


@dataclass(frozen=True)
class Transcript:
    task_id: str
    attempt: str
    line: int
    success: bool
    crashed: bool
    steps: tuple[TranscriptStep, ...]


def transcripts(log: Log, episodes: Iterable[int], columns: Mapping[str, str] | None) -> list[Transcript]:
    bounds = np.append(log.starts, len(log.rows)).tolist()
    chosen = [log.rows[bounds[episode] : bounds[episode + 1]].to_dicts() for episode in episodes]
    texts = read_texts(log.source.path, {row["line"] for rows in chosen for row in rows}, columns)

    def transcript(rows: list[dict]) -> Transcript:
        # A table has a line a step, and an episode file a line an episode.
        said = [pair for line in dict.fromkeys(row["line"] for row in rows) for pair in texts[line]]
        steps = tuple(
            TranscriptStep(row["step"], *pair, {name: row[score_column(name)] for name in log.kinds})
            for row, pair in zip(rows, said, strict=True)
        )
        first = rows[0]
        return Transcript(
            first["task_id"], first["attempt"], first["line"], first["success"], first["crashed"], steps
        )

    return list(map(transcript, chosen))
