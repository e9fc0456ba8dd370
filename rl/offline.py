"""Training on recorded episodes, with no environment. The labels are the recording policy's outcomes."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from statistics import fmean

from ..common.digests import short_digest
from ..common.errors import InputError
from ..common.ranks import Ranks
from ..config.settings import Settings
from ..envs.base import StepResult
from ..envs.content import path_digest
from ..envs.splits import split_of
from ..episodes.read import read_whole_episodes
from ..episodes.records import Episode, Provenance
from ..episodes.reply import parse_reply
from ..episodes.turns import Attempt, Group
from ..policy.exchange import Request
from ..policy.policy import Policy
from ..rewards.designs import Peers
from ..rollouts.env_pool import EnvPool, Split
from ..rollouts.play import EpisodeRunner, play
from ..rollouts.replay import ReplayRunner
from ..rollouts.seeds import Purpose, Seed, shuffled_tasks
from .advantages import AdvantageEstimator, Sample, centred, make_sample, step_reward
from .online import OnlineSource, Tasks

log = logging.getLogger(__name__)

_TAGS = re.compile(r"<conf(?:idence)?>[^<]*(?:</conf(?:idence)?>)?|</?(?:think|action)>", re.IGNORECASE)
_ACTION_MATCH_REWARD = 0.5  # For writing the recorded action, as in arXiv:2610.18614.


class ShadowRunner(ReplayRunner):
    """Teacher forcing: the recorded actions are written for the model, which states its own confidence."""

    def __init__(self, split: Split, recorded: Episode, seed: Seed) -> None:
        super().__init__(split, recorded, seed)
        self.requests: list[Request] = []

    def request(self, result: StepResult) -> Request:
        said = self.recorded.steps[len(self.answers)].action
        # A chat log's message may hold the recording agent's own tags and number.
        action = _TAGS.sub("", parse_reply(said).action or said).strip()
        self.requests.append(replace(EpisodeRunner.request(self, result), action=action))
        return self.requests[-1]

    def episode(self, last: StepResult, provenance: Provenance) -> Episode:
        steps = tuple(answer.step for answer in self.answers)
        return replace(self.recorded, steps=steps, provenance=provenance, score_kinds={})


class OfflineSource(OnlineSource):
    """A file's episodes, split by a hash of their task ids."""

    def __init__(self, settings: Settings, ranks: Ranks, envs: EnvPool) -> None:
        self._path = Path(settings.offline.data or "")
        self._outcomes = Path(settings.offline.outcomes) if settings.offline.outcomes else None
        self._by_task: dict[str, list[Episode]] = defaultdict(list)
        recorded = read_whole_episodes(self._path, columns=settings.offline.columns, outcomes=self._outcomes)
        unknown = 0
        for episode in recorded:
            if isinstance(episode, Episode) and episode.steps and not episode.withheld:
                task_id = episode.task_id or f"episode-{episode.attempt}"
                self._by_task[task_id].append(replace(episode, task_id=task_id))
            else:
                unknown += 1
        if unknown:
            log.warning(
                f"{self._path}: {unknown:,} episodes were lost or withheld, and are not trained on. If they "
                "failed more often than the rest, give the true rate of success as offline.base_rate."
            )
        longest = max(
            (len(each.steps) for episodes in self._by_task.values() for each in episodes), default=0
        )
        # One limit for all: counting down from an episode's own length would give its outcome away.
        self._max_steps = settings.env.max_steps or longest
        if longest > self._max_steps:
            raise InputError(f"{self._path} has an episode of {longest} steps. Raise env.max_steps to that.")
        super().__init__(settings, ranks, envs)
        self._training = [episode for task_id in self.train.task_ids for episode in self._by_task[task_id]]
        self._shadowed: list[ShadowRunner] = []  # The runners of the latest iteration.
        self._rate = fmean(episode.success for episode in self._training)
        if self._rate in (0, 1):
            raise InputError(f"{self._path}: its training episodes all end alike. Add some that don't.")

    def split(self, name: str) -> Split:
        task_ids = sorted(task_id for task_id in self._by_task if split_of(task_id) == name)
        if name != "train":  # Only the first few are played, and ids often sort by category.
            task_ids.sort(key=short_digest)
        if not task_ids:
            raise InputError(
                f"{self._path}: none of its {len(self._by_task)} tasks with a known outcome is in the {name} "
                "split, which a hash of the task id decides. Add more tasks."
            )
        return Split(name, task_ids, self.settings.offline.instructions, "recorded", self._max_steps)

    def data_digest(self) -> str:
        return short_digest(*(path_digest(path) for path in (self._path, self._outcomes) if path))

    def prepare(self) -> None:
        pass

    def collect_groups(self, policy: Policy, iteration: int) -> list[Group]:
        """Recorded episodes are not attempts to compare, so each is a group of its own."""

        def shadow() -> list[Group]:
            self._shadowed = [
                ShadowRunner(self.train, *each) for each in self.ranks.shard(self._batch(iteration))
            ]
            return [Group((attempt,)) for attempt in self._shadow(policy, self.train, self._shadowed)]

        return self.play_then_sync(policy, shadow)

    def compute_advantages(
        self, estimator: AdvantageEstimator, policy: Policy, groups: Sequence[Group]
    ) -> list[Sample]:
        peers = estimator.peers(groups)
        if self.settings.design.exact:
            weights = self.outcome_weights()
            samples = [
                replace(make_sample(turn, {}, won, peers, self.settings), weight=weights[won])
                for won, turns in ((a.episode.success, a.turns) for group in groups for a in group.attempts)
                for turn in turns
            ]
        else:
            samples = [each for runner in self._shadowed for each in self._resampled(policy, runner, peers)]
        return [sample for sample in samples if sample.turn.choices]

    def outcome_weights(self, held_out: Sequence[Episode] = ()) -> tuple[float, float]:
        if held_out:
            return self._weights(fmean(episode.success for episode in held_out))
        return self._weights(0.5 if self.settings.offline.balance else self._rate)

    @property
    def episodes_to_fit(self) -> int:
        """At most one epoch, or a pass would repeat recordings, and overfit before it was first checked."""
        return min(super().episodes_to_fit, len(self._training))

    def play_tasks(self, policy: Policy, split: Split, tasks: Tasks, attempts: int) -> Iterator[Group]:
        """Every recorded episode of each task, however many `attempts` are asked for."""
        runners = [
            ShadowRunner(split, each, seed) for task_id, seed in tasks for each in self._by_task[task_id]
        ]
        for _, group in groupby(self._shadow(policy, split, runners), key=lambda each: each.episode.task_id):
            yield Group(tuple(replace(attempt, turns=()) for attempt in group))

    def _batch(self, iteration: int) -> list[tuple[Episode, Seed]]:
        """Each episode comes once an epoch. Balanced, wins and losses alternate, with epochs of their own."""
        train, seed = self.settings.train, self.settings.seed
        pools = [self._training]
        if self.settings.offline.balance:
            pools = [
                [episode for episode in self._training if episode.success == won] for won in (True, False)
            ]
        count = -(-train.tasks * train.attempts // len(pools))
        drawn = zip(*(shuffled_tasks(pool, seed, iteration * count, count) for pool in pools), strict=True)
        episodes = [episode for each in drawn for episode in each]
        return [(episode, (seed, Purpose.TRAIN, iteration, slot)) for slot, episode in enumerate(episodes)]

    def _weights(self, drawn: float) -> tuple[float, float]:
        """Importance weights of a failure and a success, from the success rate `drawn` back to the true one."""
        true = self.settings.offline.base_rate or self._rate
        return ((1 - true) / (1 - drawn), true / drawn) if 0 < drawn < 1 else (1.0, 1.0)

    def _shadow(self, policy: Policy, split: Split, runners: Sequence[ShadowRunner]) -> Iterator[Attempt]:
        results = play(policy, self.envs, split, runners, together=len(self.envs.runners))
        return (result for result in results if isinstance(result, Attempt))  # None can be lost offline.

    def _resampled(self, policy: Policy, runner: ShadowRunner, peers: Peers) -> Iterator[Sample]:
        """For a sampled design: a group of new replies at each recorded step, rewarded for matching its action."""
        settings, won, count = self.settings, runner.recorded.success, self.settings.offline.replies
        requests = [
            replace(request, action=None, rng=rng, draw_number=settings.draws_numbers)
            for request in runner.requests
            for rng in runner.rng.spawn(count)
        ]
        answers = dict(policy.answer(requests))
        roles = ("reasoning", "action", "tag", *(["number"] if settings.draws_numbers else []))
        for index, recorded in enumerate(runner.requests):
            replies = [answers[index * count + sample] for sample in range(count)]
            rewards = [
                _ACTION_MATCH_REWARD * (reply.step.action == recorded.action)
                + step_reward(reply.step, won, peers, settings)
                for reply in replies
            ]
            for reply, advantage in zip(
                replies, centred(rewards, settings.train.advantage == "rloo"), strict=True
            ):
                yield make_sample(reply.turn, dict.fromkeys(roles, advantage), won, peers, settings)
