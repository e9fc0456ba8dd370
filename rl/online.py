"""Where a run's experience comes from. By default it is played in an environment."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from ..common.errors import InputError
from ..common.ranks import Ranks
from ..config.settings import Settings
from ..episodes.records import Episode, LostEpisode
from ..policy.policy import Policy
from ..rollouts.env_pool import EnvPool, Split
from ..rollouts.play import play_groups
from ..rollouts.seeds import Seed, shuffled_tasks, training_tasks, warmup_tasks
from ..rollouts.setup import prepare_tasks
from .advantages import Sample
from .learner import Learner
from .oom import Result, economise_rollout, within_memory

Episodes = list[Episode | LostEpisode]


@dataclass(frozen=True)
class Experience:
    groups: list[Episodes]  # every process's
    rows: list[Sample]  # this process's


class OnlineSource:
    def __init__(self, settings: Settings, ranks: Ranks, envs: EnvPool) -> None:
        self.settings, self.ranks, self.envs = settings, ranks, envs
        self.train, self.test = self.split("train"), self.split(settings.test.split)
        judged = self.test.task_ids[: settings.test.tasks]
        if shared := [task_id for task_id in judged if task_id in self.train.task_ids]:
            raise InputError(
                f"Tasks such as {shared[0]!r} are in both train and {self.test.name}. Part them."
            )

    def split(self, name: str) -> Split:
        return self.envs.split(name)

    def prepare(self) -> None:
        settings, task_ids = self.settings, self.train.task_ids
        shown = warmup_tasks(task_ids, settings.seed, settings.warmup.steps * settings.warmup.episodes)
        played = shuffled_tasks(task_ids, settings.seed, 0, settings.train.iterations * settings.train.tasks)
        prepare_tasks(self.envs, self.train, shown + played, self.ranks)
        prepare_tasks(self.envs, self.test, self.test.task_ids[: settings.test.tasks], self.ranks)

    def experience(self, learner: Learner, iteration: int) -> Experience:
        settings, policy = self.settings, learner.policy
        tasks = self.ranks.share(
            training_tasks(self.train.task_ids, settings.seed, iteration, settings.train.tasks)
        )
        played = policy, self.envs, self.train, tasks, settings.train.attempts, settings.draws_numbers
        groups = self.apart(policy, lambda: list(play_groups(*played)))
        everyone = self.ranks.gather([group.episodes for group in groups])
        if not any(isinstance(episode, Episode) for group in everyone for episode in group):
            raise InputError(
                f"Every episode of iteration {iteration + 1} was lost. The first: {everyone[0][0]}"
            )
        return Experience(everyone, learner.judge.rows(groups))

    def apart(self, policy: Policy, play: Callable[[], Result]) -> Result:
        """Play within the card's memory, then meet the other processes."""
        economise = partial(economise_rollout, policy.network, self.envs)
        return self.ranks.apart(partial(within_memory, play, economise))

    def evaluate(self, policy: Policy, tasks: list[tuple[str, Seed]]) -> Iterator[Episodes]:
        """The episodes at each of these test tasks."""
        for group in play_groups(policy, self.envs, self.test, tasks, self.settings.test.attempts):
            yield group.episodes
