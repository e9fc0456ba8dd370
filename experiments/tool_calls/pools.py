"""For each request a pool of calls: the greedy one as attempt 0, and any sampled ones after it."""

import logging
from dataclasses import replace
from itertools import chain, repeat
from pathlib import Path

from ...common.digests import short_digest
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
from ...rollouts.recording import Plan, record, signals_of
from ...rollouts.seeds import evaluation_tasks
from .labelled import LabelledCall, mark_calls, tools_env

log = logging.getLogger(__name__)


class _PoolRunner(EpisodeRunner):
    def request(self, result: StepResult) -> Request:
        return replace(super().request(result), greedy=self.attempt == 0)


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
        self._envs, self._seed = envs, settings.seed
        self._tasks = evaluation_tasks(single, settings.seed, count or len(single))

    def __len__(self) -> int:
        return len(self._tasks)

    def calls(
        self, policy: Answerer, path: Path, samples: int = 0, with_signals: bool = True
    ) -> list[LabelledCall]:
        """The calls in `path`, which are played first unless the same policy and settings have put them there."""
        plan = Plan(
            path,
            {
                **identity(policy.provenance()),
                "environment": self.split.version,
                "seed": self._seed,
                "requests": short_digest("\0".join(task_id for task_id, _ in self._tasks)),
                "samples": samples,
            },
        )
        if not plan.is_played():
            plan.save()
            size = samples + 1
            runners = (
                _PoolRunner(self.split, task, n, seed) for task, seed in self._tasks for n in range(size)
            )
            results = play(policy, self._envs, self.split, runners, together=size)
            ended = record(progress(results, path.stem, len(self) * size), path, {}, with_signals)
            if not ended.won + ended.failed:
                path.unlink()  # The next run then tries again.
                raise InputError(f"Every episode of {path.stem} was lost. The first: {ended.first_error}")
        played = [episode for episode in read_episodes(path) if isinstance(episode, Episode)]
        signals = chain(*read_signals(signals_of(path)).values()) if with_signals else repeat(None)
        return mark_calls(self.env, played, signals)
