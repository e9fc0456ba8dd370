"""Writing played episodes and their signals, and knowing when a file of them may be used again."""

import json
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..common.digests import file_digest, short_digest
from ..common.errors import InputError
from ..common.outputs import check_output, writing_output
from ..common.stored import read_versioned, write_json
from ..episodes.jsonl import write_episodes
from ..episodes.records import Episode, LostEpisode, ScoreKind
from ..episodes.signals import signal_writer
from ..policy.loading import weights_digest
from .play import Result

_EPISODES, _SIGNALS, _PLAN = "rollout", "folder of signals", "record of a rollout's settings"
_PLAN_FORMAT = 1


@dataclass(frozen=True)
class Rollout:
    """How the episodes ended. Each is counted under one of `won`, `failed`, `withheld` and `lost`."""

    path: Path
    won: int = 0
    failed: int = 0
    withheld: int = 0
    lost: int = 0
    # Episodes in which the environment broke after the agent had acted. None of them is won.
    crashed: int = 0
    escalated: int = 0  # Those of the withheld episodes that a stronger agent played on.
    won_after_escalating: int = 0
    steps: int = 0
    escalated_steps: int = 0  # Those of the steps that the stronger agent took.
    first_error: str = ""  # Of the first episode that crashed or was lost.
    promise: str = ""  # What the gate guarantees of this rollout.


def signals_of(episode_file: Path) -> Path:
    return episode_file.with_suffix(".signals")


def check_episode_name(out: Path) -> None:
    if out.suffix != ".jsonl":
        raise InputError(f"{out}: episodes are written as JSON Lines. End its name in .jsonl.")


def check_recordable(out: Path) -> None:
    """Refuse now a path that `record` would refuse."""
    check_episode_name(out)
    check_output(out, _EPISODES)
    check_output(signals_of(out), _SIGNALS)


def record(
    results: Iterable[Result], out: Path, kinds: Mapping[str, ScoreKind], with_signals: bool
) -> Rollout:
    """Write episodes and their signals as they come, so that memory doesn't grow with the run."""
    check_recordable(out)
    counts: Counter[str] = Counter()
    first_error = ""

    def episodes(write_signals: Any) -> Iterator[Episode | LostEpisode]:
        nonlocal first_error
        for result in results:
            if isinstance(result, LostEpisode):
                counts["lost"] += 1
                first_error = first_error or result.error
                yield result
                continue
            episode = result.episode
            if theirs := sum(bool(step.played_by) for step in episode.steps):
                # Its outcome is not the first agent's, so no measure, gate or update may take it for that.
                episode = replace(episode, withheld=True)
                counts.update(escalated=1, won_after_escalating=int(episode.success), escalated_steps=theirs)
            counts[_ending(episode)] += 1
            counts["steps"] += len(episode.steps)
            counts["crashed"] += bool(episode.error)
            first_error = first_error or episode.error
            if write_signals:
                write_signals(episode, result.signals)
            yield replace(episode, score_kinds={**episode.score_kinds, **kinds})

    with ExitStack() as stack:
        draft = stack.enter_context(writing_output(out, _EPISODES))
        write_signals = None
        if with_signals:
            folder = stack.enter_context(writing_output(signals_of(out), _SIGNALS))
            write_signals = stack.enter_context(signal_writer(folder))
        write_episodes(draft, episodes(write_signals))
        if not with_signals and out.exists() and signals_of(out).is_dir():
            # They describe the episodes that are being replaced, and would pass for those of the new ones.
            check_output(signals_of(out), _SIGNALS)
            shutil.rmtree(signals_of(out).resolve())
    return Rollout(out, **counts, first_error=first_error)  # type: ignore


def _ending(episode: Episode) -> str:
    if episode.withheld:
        return "withheld"
    return "won" if episode.success else "failed"


@dataclass(frozen=True)
class Plan:
    """All that decides the episodes in a file. It is kept beside them, so that only the same plan reuses them."""

    episodes: Path
    settings: Mapping[str, Any]

    def is_played(self) -> bool:
        """Whether the file holds this plan's episodes already. A file with any others is refused."""
        if not self.episodes.exists():
            check_recordable(self.episodes)
            check_output(self._file, _PLAN)
            return False
        if not self._file.is_file():
            raise InputError(
                f"{self.episodes} has no {self._file.name} to say how it was played. Choose another --out."
            )
        old, new = read_versioned(self._file, _PLAN_FORMAT), json.loads(json.dumps(self._stored))
        if changed := sorted(key for key in old.keys() | new.keys() if old.get(key) != new.get(key)):
            raise InputError(
                f"{self.episodes} was played with another {', '.join(changed)}. "
                "Choose another --out, or delete it."
            )
        return True

    def save(self) -> None:
        """Call it before playing, so that the episodes are never there without it."""
        with writing_output(self._file, _PLAN) as draft:
            write_json(draft, self._stored)

    @property
    def _file(self) -> Path:
        return self.episodes.with_suffix(".json")

    @property
    def _stored(self) -> dict[str, Any]:
        return {"format": _PLAN_FORMAT, **self.settings}


def agent_digest(folder: Path) -> str:
    """Identifies a trained agent by all the weights and settings under `folder`, however they are laid out."""
    parts = []
    for each in sorted([folder, *(path for path in folder.rglob("*") if path.is_dir())]):
        weights = weights_digest(each)
        parts.append(each.relative_to(folder).as_posix())
        parts.append("" if weights == str(each) else weights)  # A folder with no weights gives its own name.
        parts += map(file_digest, sorted(each.glob("*.json")))
    return short_digest("\0".join(parts))
