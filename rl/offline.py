"""Training on recorded episodes, with no environment. The labels are the recording policy's outcomes."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from statistics import fmean

from ..common.errors import InputError
from ..common.ranks import Ranks
from ..config.settings import Settings
from ..envs.base import StepResult
from ..envs.splits import split_of
from ..episodes.read import read_whole_episodes
from ..episodes.records import Episode, Provenance
from ..episodes.reply import parse_reply
from ..episodes.turns import Attempt
from ..policy.exchange import Request
from ..policy.policy import Policy
from ..rewards.designs import Design, Peers, find_design
from ..rollouts.env_pool import EnvPool, Split
from ..rollouts.play import EpisodeRunner, play
from ..rollouts.replay import ReplayRunner
from ..rollouts.seeds import Purpose, Seed, shuffled_tasks
from .advantages import Sample, centred, make_row, step_reward
from .learner import Learner
from .online import Episodes, Experience, OnlineSource

_TAGS = re.compile(r"<conf>.{0,12}</conf>|</?(?:think|action|conf)>")
_FOR_THE_ACTION = 0.5  # the paper's reward for writing the recorded one


class ShadowRunner(ReplayRunner):
    """The recorded actions are written for the model, and it states its own confidence in each."""

    def __init__(self, split: Split, recorded: Episode, seed: Seed) -> None:
        super().__init__(split, recorded, seed)
        self.requests: list[Request] = []

    def request(self, scene: StepResult) -> Request:
        said = self.recorded.steps[len(self.answers)].action
        # A chat log's message may hold the recording agent's own tags and number.
        action = _TAGS.sub("", parse_reply(said).action or said).strip()
        self.requests.append(replace(EpisodeRunner.request(self, scene), action=action))
        return self.requests[-1]

    def episode(self, scene: StepResult, provenance: Provenance) -> Episode:
        steps = tuple(answer.step for answer in self.answers)
        return replace(self.recorded, steps=steps, provenance=provenance, score_kinds={})


class OfflineSource(OnlineSource):
    """A file's episodes, split by a hash of their task ids."""

    def __init__(self, settings: Settings, ranks: Ranks, envs: EnvPool) -> None:
        self._path = Path(settings.offline.data or "")
        self._by_task: dict[str, list[Episode]] = defaultdict(list)
        for episode in read_whole_episodes(self._path):
            if isinstance(episode, Episode) and episode.steps and not episode.withheld:
                task_id = episode.task_id or f"episode-{episode.attempt}"
                self._by_task[task_id].append(replace(episode, task_id=task_id))
        longest = max(
            (len(each.steps) for episodes in self._by_task.values() for each in episodes), default=0
        )
        # One limit for all: counting down from an episode's own length would give its outcome away.
        self._max_steps = settings.env.max_steps or longest
        if longest > self._max_steps:
            raise InputError(f"{self._path} has an episode of {longest} steps. Raise env.max_steps to that.")
        super().__init__(settings, ranks, envs)
        self._training = [episode for task_id in self.train.task_ids for episode in self._by_task[task_id]]
        self._rate = fmean(episode.success for episode in self._training)
        if self._rate in (0, 1):
            raise InputError(f"{self._path}: its training episodes all end alike. Add some that don't.")

    def split(self, name: str) -> Split:
        task_ids = sorted(task_id for task_id in self._by_task if split_of(task_id) == name)
        if not task_ids:
            raise InputError(
                f"{self._path}: none of its {len(self._by_task)} tasks with a known outcome is in the {name} "
                "split, which a hash of the task id decides. Add more tasks."
            )
        return Split(name, task_ids, self.settings.offline.instructions, "recorded", self._max_steps)

    def prepare(self) -> None:
        pass

    def experience(self, learner: Learner, iteration: int) -> Experience:
        design = find_design(self.settings.reward.design)
        policy, drawn = learner.policy, self.ranks.share(self._batch(iteration))

        def shadow() -> tuple[list[ShadowRunner], list[Attempt]]:
            games = [ShadowRunner(self.train, *each) for each in drawn]
            return games, list(self._shadow(policy, self.train, games))

        games, attempts = self.apart(policy, shadow)
        peers = learner.judge.peers([[attempt.episode] for attempt in attempts])
        if design.exact:
            rows = [
                replace(make_row(turn, {}, won, design, peers, self.settings), weight=self._weight(won))
                for won, turns in ((attempt.episode.success, attempt.turns) for attempt in attempts)
                for turn in turns
            ]
        else:
            rows = [row for game in games for row in self._resampled(policy, game, design, peers)]
        groups = self.ranks.gather([[attempt.episode] for attempt in attempts])
        return Experience([list(group) for group in groups], [row for row in rows if row.turn.choices])

    def evaluate(self, policy: Policy, tasks: list[tuple[str, Seed]]) -> Iterator[Episodes]:
        games = [
            ShadowRunner(self.test, each, seed) for task_id, seed in tasks for each in self._by_task[task_id]
        ]
        episodes = (attempt.episode for attempt in self._shadow(policy, self.test, games))
        for _, group in groupby(episodes, key=lambda episode: episode.task_id):
            yield list(group)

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

    def _weight(self, success: bool) -> float:
        """What makes an outcome count as often as it truly happens, however often it is drawn."""
        offline = self.settings.offline
        true, drawn = offline.base_rate or self._rate, 0.5 if offline.balance else self._rate
        return true / drawn if success else (1 - true) / (1 - drawn)

    def _shadow(self, policy: Policy, split: Split, games: Sequence[ShadowRunner]) -> Iterator[Attempt]:
        results = play(policy, self.envs, split, games, together=len(self.envs.runners))
        return (result for result in results if isinstance(result, Attempt))  # with no environment, all are

    def _resampled(
        self, policy: Policy, game: ShadowRunner, design: Design, peers: Peers
    ) -> Iterator[Sample]:
        """The paper's recipe: fresh replies at each recorded step, which also earn by matching its action."""
        settings, won, count = self.settings, game.recorded.success, self.settings.offline.replies
        requests = [
            replace(request, action=None, rng=rng, draw_number=settings.draws_numbers)
            for request in game.requests
            for rng in game.rng.spawn(count)
        ]
        answers = dict(policy.answer(requests))
        roles = ("reasoning", "action", "tag", *(["number"] if settings.draws_numbers else []))
        for index, recorded in enumerate(game.requests):
            replies = [answers[index * count + sample] for sample in range(count)]
            rewards = [
                _FOR_THE_ACTION * (reply.step.action == recorded.action)
                + step_reward(reply.step, won, design, peers, settings)
                for reply in replies
            ]
            for reply, advantage in zip(replies, centred(rewards), strict=True):
                yield make_row(reply.turn, dict.fromkeys(roles, advantage), won, design, peers, settings)
