"""A training run from start to end: warm start, test, play and update, test again.

This is GRPO with these departures. Advantages are not divided by a deviation, nor losses by a length.
An episode is one sequence, whose tokens earn by their role (credit.py). The confidence is not sampled
and reinforced: its expected score is known exactly, and is raised directly (losses.py).

Each stage leaves its result in the run's folder, whole or not at all, and a resumed run skips those it finds.
"""

import gc
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from time import perf_counter

from ..envs.errors import EnvError
from ..episodes.atomic import atomically
from ..episodes.errors import InputError
from ..episodes.jsonl import write_episodes
from ..episodes.records import Episode, LostEpisode
from ..policy.loading import load_tokenizer
from ..policy.policy import Policy
from .arena import Arena, Split
from .card import save_agent
from .checkpoints import restore_checkpoint, save_checkpoint
from .configure import Overrides, load_settings
from .learner import Learner
from .metrics import Metrics, MetricsLog, check_trackers, describe
from .play import play_groups
from .progress import progress
from .ranks import Ranks
from .run_folder import RunFolder
from .seeds import judged_tasks, shuffled_tasks, training_tasks, warmup_tasks
from .serving import load_policy, play_tasks, prepare_tasks
from .settings import Settings


def train(
    source: str | Path | Settings,
    out: str | Path,
    overrides: Overrides | None = None,
    *,
    resume: bool = False,
) -> RunFolder:
    """Train by a preset, a TOML file or settings, with overrides such as `{"control": "format-only"}`."""
    settings, run, ranks = load_settings(source, overrides), RunFolder(out), Ranks()
    run.check(settings, resume)
    _check(settings, ranks)
    with Arena(settings.env, settings.compute) as arena, ExitStack() as held:
        trainer = Trainer(settings, ranks, arena, arena.split("train"))
        test = arena.split(settings.test.split)
        if shared := [
            task for task in test.task_ids[: settings.test.tasks] if task in trainer.split.task_ids
        ]:
            raise EnvError(
                f"{len(shared)} tasks, such as {min(shared)!r}, are in both train and {test.name}. Part them."
            )
        ranks.wait()
        if ranks.is_main:
            held.enter_context(run.claimed(settings, resume, test.version))
        ranks.wait()
        trainer.run(run, test)
    return run


@dataclass
class Trainer:
    settings: Settings
    ranks: Ranks
    arena: Arena
    split: Split

    def run(self, run: RunFolder, test: Split) -> None:
        self._prepare(test)
        if self.settings.warmup.steps and not run.warm_start.exists():
            self._warm_start(run.warm_start)
        start = run.warm_start if self.settings.warmup.steps else None
        policy = load_policy(self.settings, self.split, self.ranks, start)
        if not run.before.exists():
            self._test(policy, test, run.before, "test before")
        self._reinforce(Learner(policy, self.settings, self.ranks), run)
        if self.ranks.is_main and not run.adapter.exists():
            self._save(policy, run.adapter)
        if not run.after.exists():
            self._test(policy, test, run.after, "test after")

    def iterate(self, learner: Learner, iteration: int) -> tuple[list[Episode | LostEpisode], Metrics]:
        """Play one batch of groups and learn from it."""
        train, began = self.settings.train, perf_counter()
        tasks = self.ranks.share(
            training_tasks(self.split.task_ids, self.settings.seed, iteration, train.tasks)
        )
        groups = list(play_groups(learner.policy, self.arena, self.split, tasks, train.attempts))
        everyone = self.ranks.gather([group.episodes for group in groups])
        episodes = list(chain.from_iterable(everyone))
        if all(isinstance(episode, LostEpisode) for episode in episodes):
            raise EnvError(f"Every episode of iteration {iteration + 1} was lost. The first: {episodes[0]}")
        played = perf_counter()
        learnt = learner.update(groups, iteration)
        timing = {"seconds": perf_counter() - began, "rollout_seconds": played - began}
        return episodes, describe(everyone) | learnt | timing

    def _prepare(self, test: Split) -> None:
        settings, task_ids = self.settings, self.split.task_ids
        shown = warmup_tasks(task_ids, settings.seed, settings.warmup.steps * settings.warmup.episodes)
        played = shuffled_tasks(task_ids, settings.seed, 0, settings.train.iterations * settings.train.tasks)
        prepare_tasks(self.arena, self.split, shown + played, self.ranks)
        prepare_tasks(self.arena, test, test.task_ids[: settings.test.tasks], self.ranks)

    def _warm_start(self, folder: Path) -> None:
        from .warm_start import demonstrations, warm_start  # TRL takes seconds to import

        policy = load_policy(self.settings, self.split, self.ranks)
        examples = demonstrations(policy, self.arena, self.split, self.settings, self.ranks)
        warm_start(policy, examples, self.settings, self.ranks)
        if self.ranks.is_main:
            self._save(policy, folder)
        self.ranks.wait()
        del policy
        gc.collect()  # before the model is loaded again

    def _reinforce(self, learner: Learner, run: RunFolder) -> None:
        total, log = self.settings.train.iterations, self.settings.log
        done = restore_checkpoint(run.checkpoints, learner)
        with ExitStack() as held:
            metrics_log = (
                held.enter_context(MetricsLog(run, self.settings, done)) if self.ranks.is_main else None
            )
            bar = progress(range(done + 1, total + 1), "train", total, done)
            for number in bar:
                episodes, metrics = self.iterate(learner, number - 1)
                if metrics_log is None:
                    continue
                write_episodes(run.training_episodes(number), episodes)
                metrics_log.write(number, metrics)
                bar.set_postfix(
                    {key: metrics[key] for key in ("success", "brier", "lost_episodes") if metrics[key]},
                    False,
                )
                if number % log.checkpoint_every == 0 or number == total:
                    save_checkpoint(run.checkpoints, number, learner)

    def _test(self, policy: Policy, split: Split, path: Path, label: str) -> None:
        tasks = self.ranks.share(judged_tasks(split.task_ids, self.settings.seed, self.settings.test.tasks))
        groups = self.ranks.gather(
            list(play_tasks(policy, self.arena, split, tasks, self.settings.test.attempts, label))
        )
        if self.ranks.is_main:
            write_episodes(path, chain.from_iterable(groups))

    def _save(self, policy: Policy, folder: Path) -> None:
        with atomically(folder) as draft:
            save_agent(draft, policy, self.settings.model.dtype)


def _check(settings: Settings, ranks: Ranks) -> None:
    """Refuse now what would otherwise fail after long work."""
    if settings.sampling.temperature == 0 and settings.train.iterations:
        raise InputError(
            "sampling.temperature is 0, so all attempts at a task would be the same. Raise it to train."
        )
    if settings.train.tasks < ranks.count:
        raise InputError(
            f"train.tasks is {settings.train.tasks}, which leaves some of {ranks.count} processes idle. Raise it."
        )
    if settings.warmup.steps and settings.warmup.episodes % ranks.count:
        raise InputError(
            f"warmup.episodes is {settings.warmup.episodes}. Make it a multiple of the {ranks.count} processes."
        )
    check_trackers(settings)
    load_tokenizer(settings.model)
