"""For each request a pool of calls: the greedy one as attempt 0, and any sampled ones after it."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, repeat
from pathlib import Path

from ...common.errors import InputError
from ...common.progress import progress
from ...config.settings import Settings
from ...envs.base import StepResult
from ...envs.tools.env import ToolsEnv
from ...episodes.jsonl import read_episodes
from ...episodes.provenance import identity
from ...episodes.records import Episode
from ...episodes.signals import read_signals
from ...policy.exchange import Answerer, Request
from ...rollouts.env_pool import EnvPool, Split
from ...rollouts.play import EpisodeRunner, play
from ...rollouts.rollout import record, signals_of
from ...rollouts.seeds import judged_tasks
from .labelled import LabelledCall, mark_calls, tools_env

log = logging.getLogger(__name__)


class _PoolGame(EpisodeRunner):
    def request(self, scene: StepResult) -> Request:
        return replace(super().request(scene), greedy=self.attempt == 0)


class Pools:
    """The first `count` of a split's requests that take one call. Playing on would give a label away."""

    def __init__(self, settings: Settings, envs: EnvPool, split: str, count: int | None = None) -> None:
        self.env: ToolsEnv = tools_env(settings, split)
        self.split: Split = envs.split(split)
        single = [item.id for item in self.env.items.values() if len(item.calls) <= 1]
        if not single:
            raise InputError(f"Every {split} request takes several calls. This needs some that take one.")
        if several := len(self.env.items) - len(single):
            log.warning(f"{several} {split} requests take several calls, and are left out.")
        self._arena, self._tasks = envs, judged_tasks(single, settings.seed, count or len(single))

    def __len__(self) -> int:
        return len(self._tasks)

    def calls(
        self, policy: Answerer, path: Path, samples: int = 0, with_signals: bool = True
    ) -> list[LabelledCall]:
        """Those in `path`, which are played first unless they are there already."""
        if not path.exists():
            size = samples + 1
            games = (_PoolGame(self.split, task, n, seed) for task, seed in self._tasks for n in range(size))
            results = play(policy, self._arena, self.split, games, together=size)
            record(progress(results, path.stem, len(self) * size), path, {}, with_signals)
        episodes = list(read_episodes(path))
        played = [episode for episode in episodes if isinstance(episode, Episode)]
        if not played:
            raise InputError(f"Every episode in {path} was lost. The first: {episodes[0]}")
        self._check(policy, path, played[0], [(e.task_id, e.attempt) for e in episodes], samples)
        signals = chain(*read_signals(signals_of(path)).values()) if with_signals else repeat(None)
        return mark_calls(self.env, played, signals)

    def _check(
        self, policy: Answerer, path: Path, first: Episode, found: Sequence[tuple[str, int]], samples: int
    ) -> None:
        same = (
            identity(first.provenance) == identity(policy.provenance())
            and (first.provenance and first.provenance.env) == self.split.version
            and found == [(task_id, attempt) for task_id, _ in self._tasks for attempt in range(samples + 1)]
        )
        if not same:
            raise InputError(
                f"{path} holds the calls of another model or other settings. Choose another --out."
            )
