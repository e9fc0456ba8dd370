"""A training run from start to end: warm start, test, play and update, test again.

This is GRPO with these departures. Advantages are not divided by a deviation, nor losses by a length.
An episode is one sequence, whose tokens earn by their role (credit.py). The confidence is not sampled
and reinforced: the score of every number is known, and all are learnt at once (losses.py).

Each stage leaves its result in the run's folder, whole or not at all, and a resumed run skips those it finds.
"""

import gc
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from time import perf_counter

import torch

from ..common.atomic import atomically
from ..common.errors import InputError
from ..common.progress import progress
from ..common.ranks import Ranks
from ..common.stopping import Stopped
from ..config.agent_config import save_agent
from ..config.loading import Overrides, load_settings
from ..config.run_folder import RunFolder
from ..config.settings import Settings
from ..episodes.jsonl import write_episodes
from ..episodes.records import Episode
from ..policy.loading import is_whole, load_tokenizer
from ..policy.policy import Policy
from ..rewards.designs import find_design
from ..rollouts.env_pool import EnvPool
from ..rollouts.seeds import judged_tasks
from ..rollouts.setup import load_policy
from .checkpoints import restore_checkpoint, save_checkpoint
from .learner import Learner
from .metrics import Metrics, MetricsLog, check_trackers, describe
from .offline import OfflineSource
from .online import Episodes, OnlineSource
from .oom import ADVICE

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
    with _memory_explained(), EnvPool(settings.env, settings.compute) as envs, ExitStack() as held:
        course = (OfflineSource if settings.offline.data else OnlineSource)(settings, ranks, envs)
        ranks.wait()
        if ranks.is_main:
            held.enter_context(run.claimed(settings, resume, course.test.version))
        ranks.wait()
        if not all(ranks.each(run.settings_file.exists())):
            raise InputError(
                f"Not every machine sees {run.path}. Put --out on a file system that they share."
            )

        course.prepare()
        # Looked at once and by all alike, before any of them is made.
        done = ranks.each(
            {path for path in (run.warm_start, run.before, run.adapter, run.after) if path.exists()}
        )[0]
        if settings.warmup.steps and run.warm_start not in done:
            _warm_start(course, run.warm_start)
        policy = load_policy(settings, course.train, ranks, run.warm_start if settings.warmup.steps else None)
        if settings.test.before and run.before not in done:
            _test(course, policy, run.before, "test before")
        _reinforce(course, Learner(policy, settings, ranks), run)
        if run.adapter not in done:
            _save(course, policy, run.adapter)
        if run.after not in done:
            _test(course, policy, run.after, "test after")
    return run


def iterate(course: OnlineSource, learner: Learner, iteration: int) -> tuple[Episodes, Metrics]:
    """Play one batch of groups and learn from it."""
    began, waited = perf_counter(), course.ranks.waited
    experience = course.experience(learner, iteration)
    episodes, played = list(chain.from_iterable(experience.groups)), perf_counter()
    learnt = learner.learn(experience.rows, sum(isinstance(each, Episode) for each in episodes), iteration)
    timing = {"seconds": perf_counter() - began, "rollout_seconds": played - began}
    timing["waiting_seconds"] = course.ranks.waited - waited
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
    if is_whole(settings.model.adapter):
        raise InputError(f"model.adapter: {settings.model.adapter} is a whole model. Give it as model.name.")
    find_design(settings.reward.design)
    check_trackers(settings)
    load_tokenizer(settings.model)


def _warm_start(course: OnlineSource, folder: Path) -> None:
    from .sft import demonstrations, warm_start  # TRL takes seconds to import

    settings, ranks = course.settings, course.ranks
    with_adapter = settings.model.model_copy(update={"tuning": "lora"})
    policy = load_policy(settings.model_copy(update={"model": with_adapter}), course.train, ranks)
    warm_start(policy, demonstrations(policy, course.envs, course.train, settings, ranks), settings, ranks)
    _save(course, policy, folder)
    del policy
    gc.collect()  # before the model is loaded again


def _reinforce(course: OnlineSource, learner: Learner, run: RunFolder) -> None:
    settings, ranks, total = course.settings, course.ranks, course.settings.train.iterations
    saved = restore_checkpoint(run.checkpoints, learner)
    with ranks.stop.listening(), ExitStack() as held:
        log = held.enter_context(MetricsLog(run, settings, saved)) if ranks.is_main else None
        bar = held.enter_context(progress(range(saved + 1, total + 1), "train", total, saved))
        for number in bar:
            judged = dict(learner.judge.state)
            try:
                episodes, metrics = iterate(course, learner, number - 1)
            except Stopped:
                learner.judge.state = judged
                if number - 1 > saved:
                    save_checkpoint(run.checkpoints, number - 1, learner)
                raise
            if log:
                write_episodes(run.training_episodes(number), episodes)
                log.write(number, metrics)
                bar.set_postfix({key: metrics[key] for key in _ON_THE_BAR if metrics[key]}, refresh=False)
            if number % settings.log.checkpoint_every == 0 or number == total:
                save_checkpoint(run.checkpoints, saved := number, learner)
        ranks.apart(lambda: None)  # a signal may have come during the last update
    learner.settle()


def _test(course: OnlineSource, policy: Policy, path: Path, label: str) -> None:
    settings, ranks = course.settings, course.ranks
    tasks = list(ranks.share(judged_tasks(course.test.task_ids, settings.seed, settings.test.tasks)))
    groups = ranks.gather(
        course.apart(policy, lambda: list(progress(course.evaluate(policy, tasks), label, len(tasks))))
    )
    if ranks.is_main:
        write_episodes(path, chain.from_iterable(groups))


def _save(course: OnlineSource, policy: Policy, folder: Path) -> None:
    if course.ranks.is_main:
        with atomically(folder) as draft:
            save_agent(draft, policy, course.settings.model.dtype)
            if is_whole(str(draft)):
                policy.chat.tokenizer.save_pretrained(draft)  # so that any server can load the folder
    course.ranks.wait()


@contextmanager
def _memory_explained() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise InputError(ADVICE) from error
