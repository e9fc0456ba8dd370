"""Where a run's episodes come from. By default they are played in an environment."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from math import ceil

import numpy as np
import torch

from ..common.digests import short_digest
from ..common.errors import InputError
from ..common.progress import progress
from ..common.ranks import Ranks
from ..config.settings import Settings
from ..episodes.records import Episode, LostEpisode
from ..episodes.turns import Attempt, Group
from ..policy.engine.vllm_checks import check_server
from ..policy.engine.vllm_engine import VllmEngine, connect
from ..policy.engine.vllm_sampler import VllmSampler
from ..policy.exchange import Answerer
from ..policy.policy import Policy
from ..rollouts.env_pool import EnvPool, Split
from ..rollouts.loading import policy_weights
from ..rollouts.play import play_groups
from ..rollouts.seeds import (
    Purpose,
    Seed,
    evaluation_tasks,
    hold_out,
    shuffled_tasks,
    training_tasks,
    warmup_tasks,
)
from ..rollouts.setup import prepare_tasks
from .advantages import AdvantageEstimator, Sample
from .oom import Result, economise_rollout, within_memory

Tasks = Sequence[tuple[str, Seed]]

_FEWEST_HELD_OUT = 48  # Episodes. Fewer say too little about the number's level.


class OnlineSource:
    def __init__(self, settings: Settings, ranks: Ranks, envs: EnvPool) -> None:
        self.settings, self.ranks, self.envs = settings, ranks, envs
        self.vllm = VllmEngine(settings.compute.vllm, ranks) if settings.compute.vllm else None
        self.train, self.test = self.split("train"), self.split(settings.test.split)
        self.check_unseen(self.test, settings.test.tasks)
        self._digest = short_digest(self.train.version, self.test.version, str(len(self.train.task_ids)))
        trained, self._held_out = hold_out(self.train.task_ids, settings.confidence.held_out_tasks)
        self.train = replace(self.train, task_ids=trained)

    def split(self, name: str) -> Split:
        return self.envs.split(name)

    def check_unseen(self, split: Split, count: int) -> None:
        if shared := [task_id for task_id in split.task_ids[:count] if task_id in self.train.task_ids]:
            raise InputError(f"Tasks such as {shared[0]!r} are in both train and {split.name}. Part them.")

    def data_digest(self) -> str:
        """Changes with the tasks' content, so that a run isn't resumed on other data."""
        return self._digest

    def prepare(self) -> None:
        """Do the slow one-off work of the tasks that the run will play."""
        settings, task_ids = self.settings, self.train.task_ids
        shown = warmup_tasks(task_ids, settings.seed, settings.warmup.steps * settings.warmup.episodes)
        played = shuffled_tasks(task_ids, settings.seed, 0, settings.train.iterations * settings.train.tasks)
        held_out = [task_id for task_id, _ in self.held_out()[0]]
        prepare_tasks(self.envs, self.train, shown + played + held_out, self.ranks)
        prepare_tasks(self.envs, self.test, self.test.task_ids[: settings.test.tasks], self.ranks)

    def collect_groups(self, policy: Policy, iteration: int) -> list[Group]:
        """Play this rank's share of an iteration's tasks. Each group holds the attempts at one task."""
        return self.play_then_sync(policy, partial(self.play_iteration, policy, iteration))

    def play_iteration(self, policy: Answerer, iteration: int) -> list[Group]:
        """The same, without meeting the other ranks."""
        settings = self.settings
        tasks = training_tasks(self.train.task_ids, settings.seed, iteration, settings.train.tasks)
        mine, attempts = self.ranks.shard(tasks), settings.train.attempts
        return list(play_groups(policy, self.envs, self.train, mine, attempts, settings.draws_numbers))

    def compute_advantages(
        self, estimator: AdvantageEstimator, policy: Policy, groups: Sequence[Group]
    ) -> list[Sample]:
        # The value head reads hidden states, which vLLM doesn't give.
        if self.vllm and policy.network.tapped:
            groups = [replace(g, attempts=tuple(_read(policy, a) for a in g.attempts)) for g in groups]
        return estimator.compute_advantages(groups)

    def outcome_weights(self, held_out: Sequence[Episode] = ()) -> tuple[float, float]:
        """The weights of a failure and of a success: in training batches, or among these held-out episodes."""
        return 1.0, 1.0

    @property
    def episodes_to_fit(self) -> int:
        """How many of the latest training episodes the number's final fit reads."""
        return self.settings.confidence.episodes

    def held_out(self) -> tuple[Tasks, int]:
        """The held-out tasks that the final policy plays, and how often: a quarter as many episodes as trained it."""
        settings, train = self.settings, self.settings.train
        if not (settings.uses_confidence_adapter and train.iterations and self._held_out):
            return [], 0
        trained_on = train.iterations * train.tasks * train.attempts
        episodes = max(trained_on // 4, min(trained_on, _FEWEST_HELD_OUT))
        tasks = evaluation_tasks(self._held_out, settings.seed, episodes, Purpose.HELD_OUT)
        return tasks, min(ceil(episodes / len(tasks)), train.attempts)

    def evaluate(
        self, policy: Policy, split: Split, tasks: Tasks, attempts: int, label: str = ""
    ) -> list[Episode | LostEpisode]:
        """Every rank's episodes at these tasks, with no training. `label` names the progress bar, if one is wanted."""
        mine = self.ranks.shard(tasks)

        def play() -> list[list[Episode | LostEpisode]]:
            groups = self.play_tasks(policy, split, mine, attempts)
            return [group.episodes for group in (progress(groups, label, len(mine)) if label else groups)]

        return [
            episode for group in self.ranks.unshard(self.play_then_sync(policy, play)) for episode in group
        ]

    def play_tasks(self, policy: Policy, split: Split, tasks: Tasks, attempts: int) -> Iterator[Group]:
        return play_groups(policy, self.envs, split, tasks, attempts)

    def play_then_sync(self, policy: Policy, play: Callable[[], Result]) -> Result:
        """Play on the run's rollout engine and within the GPU's memory, then wait for the other ranks."""
        economise = partial(economise_rollout, policy.network, self.envs)
        with self.sampling(policy):
            return self.ranks.run_then_sync(partial(within_memory, play, economise))

    @contextmanager
    def sampling(self, policy: Policy) -> Iterator[None]:
        """With `compute.vllm`, the servers sample for the policy in this block, from its weights at the start."""
        own = policy.sampler
        if self.vllm and not isinstance(own, VllmSampler):
            policy.sampler = self.vllm.sampler(policy)
        try:
            yield
        finally:
            policy.sampler = own


def check_vllm(settings: Settings) -> None:
    """Refuse the settings that can't go with `compute.vllm`, and servers that are set up wrongly."""
    urls, is_stale = settings.compute.vllm, settings.train.staleness > 0
    if is_stale and not urls:
        raise InputError(
            "train.staleness=1 needs vLLM to play during the update. Set compute.vllm, or unset it."
        )
    if is_stale and settings.offline.data:
        raise InputError("train.staleness=1 has no rollout to overlap with offline.data. Unset it.")
    if urls and settings.model.tuning == "full":
        raise InputError(
            "compute.vllm is sent LoRA adapters, which model.tuning=full has none of. Unset either."
        )
    if urls and settings.model.quantize:
        raise InputError(
            "compute.vllm would sample from other weights than model.quantize trains. Unset either."
        )
    for server in connect(urls or ()):
        check_server(server, policy_weights(settings.model), settings.sampling)


@torch.inference_mode()
def _read(policy: Policy, attempt: Attempt) -> Attempt:
    """The attempt, with each turn's prompt in our own KV cache."""
    prompts = [np.array(turn.prompt) for turn in attempt.turns]
    _, handles = policy.network.forward_cached(prompts, [turn.kv for turn in attempt.turns])
    turns = (replace(turn, kv=kv) for turn, kv in zip(attempt.turns, handles, strict=True))
    return replace(attempt, turns=tuple(turns))
