"""What each iteration reports, and where that goes."""

import json
from collections.abc import Sequence
from statistics import fmean
from typing import Any, Self

from accelerate.tracking import TensorBoardTracker, WandBTracker
from accelerate.utils import is_wandb_available

from ..common.atomic import atomically
from ..common.errors import InputError
from ..config.run_folder import RunFolder
from ..config.settings import Settings
from ..episodes.records import Episode, LostEpisode

Metrics = dict[str, float | None]


def describe(groups: Sequence[Sequence[Episode | LostEpisode]]) -> Metrics:
    played = [[episode for episode in group if isinstance(episode, Episode)] for group in groups]
    episodes = [episode for group in played for episode in group]
    steps = [(step.confidence, episode.success) for episode in episodes for step in episode.steps]
    stated = [(confidence, success) for confidence, success in steps if confidence is not None]
    return {
        "success": fmean(episode.success for episode in episodes),
        "brier": fmean((confidence - success) ** 2 for confidence, success in stated) if stated else None,
        "mean_confidence": fmean(confidence for confidence, _ in stated) if stated else None,
        "unreadable": 1 - len(stated) / len(steps),
        "steps": len(steps) / len(episodes),
        "tied_groups": fmean(len({episode.success for episode in group}) == 1 for group in played if group),
        "lost_episodes": sum(map(len, groups)) - len(episodes),
    }


def check_trackers(settings: Settings) -> None:
    if "wandb" in settings.log.trackers and not is_wandb_available():
        raise InputError('log.trackers names wandb, which is not installed. Run: pip install ".[wandb]"')


class MetricsLog:
    """`metrics.jsonl` and the trackers. What was logged past the checkpoint that a run resumes from is dropped."""

    def __init__(self, run: RunFolder, settings: Settings, done: int) -> None:
        self._path = run.metrics
        kept = (
            self._path.read_bytes().splitlines(keepends=True)[:done] if done and self._path.exists() else []
        )
        with atomically(self._path) as draft:
            draft.write_bytes(b"".join(kept))
        self._trackers: list[Any] = []
        if "tensorboard" in settings.log.trackers:
            self._trackers.append(TensorBoardTracker("tensorboard", run.path, purge_step=done + 1))
        if "wandb" in settings.log.trackers:
            name = run.path.resolve().name
            self._trackers.append(WandBTracker("foresay", name=name, dir=run.path, config=settings.flat()))
        for tracker in self._trackers:
            tracker.start()

    def write(self, iteration: int, metrics: Metrics) -> None:
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"iteration": iteration, **metrics}) + "\n")
        for tracker in self._trackers:
            tracker.log({name: value for name, value in metrics.items() if value is not None}, step=iteration)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for tracker in self._trackers:
            tracker.finish()
