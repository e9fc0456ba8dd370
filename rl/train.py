"""A training run from start to end: warm start, test, play and update, test again.

This is GRPO with these departures. Advantages are not divided by a deviation, nor losses by a length.
An episode is one sequence, whose tokens earn by their role (credit.py). The confidence is not sampled
and reinforced: its expected score is known exactly, and is raised directly (losses.py).

Each stage leaves its result in the run's folder, whole or not at all, and a resumed run skips those it finds.
"""

import gc
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from time import perf_counter

from ..episodes.atomic import atomically
from ..episodes.errors import InputError
from ..episodes.jsonl import write_episodes
from ..episodes.records import Episode
from ..policy.loading import load_tokenizer
from ..policy.policy import Policy
from ..rewards.designs import find_design
from .arena import Arena
from .card import save_agent
from .checkpoints import restore_checkpoint, save_checkpoint
from .configure import Overrides, load_settings
from .course import Course, Episodes
from .learner import Learner
from .metrics import Metrics, MetricsLog, check_trackers, describe
from .offline import OfflineCourse
from .progress import progress
from .ranks import Ranks
from .run_folder import RunFolder
from .seeds import judged_tasks
from .serving import load_policy
from .settings import Settings

_ON_THE_BAR = ("success", "brier", "lost_episodes")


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
    check_settings(settings, ranks.count)
    with Arena(settings.env, settings.compute) as arena, ExitStack() as held:
        course = (OfflineCourse if settings.offline.data else Course)(settings, ranks, arena)
        ranks.wait()
        if ranks.is_main:
            held.enter_context(run.claimed(settings, resume, course.test.version))
        ranks.wait()

        course.prepare()
        if settings.warmup.steps and not run.warm_start.exists():
            _warm_start(course, run.warm_start)
        policy = load_policy(settings, course.train, ranks, run.warm_start if settings.warmup.steps else None)
        if settings.test.before and not run.before.exists():
            _test(course, policy, run.before, "test before")
        _reinforce(course, Learner(policy, settings, ranks), run)
        if not run.adapter.exists():
            _save(course, policy, run.adapter)
        if not run.after.exists():
            _test(course, policy, run.after, "test after")
    return run


def iterate(course: Course, learner: Learner, iteration: int) -> tuple[Episodes, Metrics]:
    """Play one batch of groups and learn from it."""
    began = perf_counter()
    experience = course.experience(learner, iteration)
    episodes, played = list(chain.from_iterable(experience.groups)), perf_counter()
    learnt = learner.learn(experience.rows, sum(isinstance(each, Episode) for each in episodes), iteration)
    timing = {"seconds": perf_counter() - began, "rollout_seconds": played - began}
    return episodes, describe(experience.groups) | learnt | timing


def check_settings(settings: Settings, processes: int) -> None:
    """Refuse now what would otherwise fail after long work."""
    train, warmup = settings.train, settings.warmup
    if settings.sampling.temperature == 0 and train.iterations:
        raise InputError(
            "sampling.temperature is 0, so a task's attempts would be the same. Raise it to train."
        )
    if train.tasks < processes:
        raise InputError(f"train.tasks is {train.tasks}, too few for {processes} processes. Raise it.")
    if warmup.steps and warmup.episodes % processes:
        raise InputError(
            f"warmup.episodes is {warmup.episodes}. Make it a multiple of the {processes} processes."
        )
    if warmup.steps and settings.offline.data:
        raise InputError(
            "Offline there is no oracle. Set warmup.steps=0, and name a warm start as model.adapter."
        )
    find_design(settings.reward.design)
    check_trackers(settings)
    load_tokenizer(settings.model)


def _warm_start(course: Course, folder: Path) -> None:
    from .warm_start import demonstrations, warm_start  # TRL takes seconds to import

    settings, ranks = course.settings, course.ranks
    policy = load_policy(settings, course.train, ranks)
    warm_start(policy, demonstrations(policy, course.arena, course.train, settings, ranks), settings, ranks)
    _save(course, policy, folder)
    ranks.wait()
    del policy
    gc.collect()  # before the model is loaded again


def _reinforce(course: Course, learner: Learner, run: RunFolder) -> None:
    settings, total = course.settings, course.settings.train.iterations
    done = restore_checkpoint(run.checkpoints, learner)
    with ExitStack() as held:
        log = held.enter_context(MetricsLog(run, settings, done)) if course.ranks.is_main else None
        bar = progress(range(done + 1, total + 1), "train", total, done)
        for number in bar:
            episodes, metrics = iterate(course, learner, number - 1)
            if log is None:
                continue
            write_episodes(run.training_episodes(number), episodes)
            log.write(number, metrics)
            bar.set_postfix({key: metrics[key] for key in _ON_THE_BAR if metrics[key]}, refresh=False)
            if number % settings.log.checkpoint_every == 0 or number == total:
                save_checkpoint(run.checkpoints, number, learner)


def _test(course: Course, policy: Policy, path: Path, label: str) -> None:
    settings, ranks = course.settings, course.ranks
    tasks = list(ranks.share(judged_tasks(course.test.task_ids, settings.seed, settings.test.tasks)))
    groups = ranks.gather(list(progress(course.examine(policy, tasks), label, len(tasks))))
    if ranks.is_main:
        write_episodes(path, chain.from_iterable(groups))


def _save(course: Course, policy: Policy, folder: Path) -> None:
    if course.ranks.is_main:
        with atomically(folder) as draft:
            save_agent(draft, policy, course.settings.model.dtype)
