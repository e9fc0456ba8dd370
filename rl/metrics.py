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
from .advantages import returns

Metrics = dict[str, float | None]

_SMOOTHING = 10  # Iterations that the progress bar averages over.
_FAULT_COUNTS = ("lost_episodes", "crashed_episodes", "cut_prompts", "cut_replies")


def describe(groups: Sequence[Sequence[Episode | LostEpisode]]) -> Metrics:
    """An iteration's rollout metrics. Lost episodes are counted, and left out of every mean."""
    played = [[episode for episode in group if isinstance(episode, Episode)] for group in groups]
    episodes = [episode for group in played for episode in group]
    steps = [step for episode in episodes for step in episode.steps]
    stated = [(s.confidence, e.success) for e in episodes for s in e.steps if s.confidence is not None]
    rewards = [returns(group) for group in played if group]
    return {
        "success": fmean(episode.success for episode in episodes),
        "reward": fmean(reward for group in rewards for reward in group),
        "brier": fmean((confidence - success) ** 2 for confidence, success in stated) if stated else None,
        "mean_confidence": fmean(confidence for confidence, _ in stated) if stated else None,
        "unreadable": 1 - len(stated) / len(steps),
        "steps": len(steps) / len(episodes),
        "tied_groups": fmean(len(set(group)) == 1 for group in rewards),
        "lost_episodes": sum(map(len, groups)) - len(episodes),
        "crashed_episodes": sum(bool(episode.error) for episode in episodes),
        "cut_prompts": sum(step.prompt_cut for step in steps),
        "cut_replies": sum(step.reply_cut for step in steps),
    }


def for_the_bar(rows: Sequence[Metrics]) -> dict[str, str]:
    """Training figures averaged over the latest iterations, the latest validation, and counts of faults."""
    shown = {}
    for name in ("success", "brier"):
        if values := [value for row in rows[-_SMOOTHING:] if (value := row.get(name)) is not None]:
            shown[name] = f"{fmean(values):.2f}"
    latest = next((row for row in reversed(rows) if "validation/success" in row), {})
    for name, label in {"success": "success", "brier_skill": "skill", "ece": "ECE"}.items():
        if (value := latest.get(f"validation/{name}")) is not None:
            shown[f"val {label}"] = f"{value:.2f}"
    return shown | {
        name: str(count) for name in _FAULT_COUNTS if (count := sum(row.get(name) or 0 for row in rows))
    }


def why_nothing_is_learnt(rows: Sequence[Metrics], settings: Settings) -> str | None:
    """If every group so far has tied, a message that says so, with the likely cause."""
    compares_attempts = (
        settings.trains_policy and not settings.offline.data and settings.train.advantage != "ppo"
    )
    if not (compares_attempts and rows and all(row["tied_groups"] == 1 for row in rows)):
        return None
    success = fmean(row["success"] or 0 for row in rows)
    if settings.train.attempts == 1:
        cause = "train.attempts is 1, so there is nothing to compare an episode with. Raise it."
    elif success == 0:
        cause = (
            "No episode succeeded. Check the reward, or use easier tasks, a warm start or a graded reward."
        )
    elif success == 1:
        cause = "Every episode succeeded. Check the reward, or use harder tasks."
    else:
        cause = "A task's attempts all earn the same. Raise sampling.temperature or train.attempts."
    return f"Every group of {len(rows)} iterations tied, so the actions have learnt nothing. {cause}"


def check_trackers(settings: Settings) -> None:
    if "wandb" in settings.log.trackers and not is_wandb_available():
        raise InputError('log.trackers names wandb, which is not installed. Run: pip install ".[wandb]"')


class MetricsLog:
    """`metrics.jsonl` and the trackers. What was logged past the checkpoint that a run resumes from is dropped."""

    def __init__(self, run: RunFolder, settings: Settings, done: int, is_main: bool) -> None:
        self._path = run.metrics
        self.rows: list[Metrics] = []
        self._trackers: list[Any] = []
        if not is_main:  # Only the main rank keeps a log.
            return
        kept = (
            self._path.read_bytes().splitlines(keepends=True)[:done] if done and self._path.exists() else []
        )
        with atomically(self._path) as draft:
            draft.write_bytes(b"".join(kept))
        self.rows = [json.loads(line) for line in kept]
        if "tensorboard" in settings.log.trackers:
            self._trackers.append(TensorBoardTracker("tensorboard", run.path, purge_step=done + 1))
        if "wandb" in settings.log.trackers:
            name = run.path.resolve().name
            self._trackers.append(WandBTracker("foresay", name=name, dir=run.path, config=settings.flat()))
        for tracker in self._trackers:
            tracker.start()

    def write(self, iteration: int, metrics: Metrics) -> None:
        self.rows.append({"iteration": iteration, **metrics})
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(self.rows[-1]) + "\n")
        for tracker in self._trackers:
            tracker.log({name: value for name, value in metrics.items() if value is not None}, step=iteration)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for tracker in self._trackers:
            tracker.finish()
