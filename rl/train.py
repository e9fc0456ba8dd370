"""A training run from start to end: warm start, test, reinforcement learning, the number's final fit, test.

Each stage leaves its result in the run's folder, whole or not at all, and a resumed run skips those it finds.
trainer.py has one iteration of the learning.
"""

import gc
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

from ..common.atomic import atomically
from ..common.errors import InputError
from ..common.progress import progress
from ..common.ranks import Ranks, launch_overrides
from ..common.stopping import Stopped
from ..config.agent_config import read_agent_config, save_agent
from ..config.loading import Overrides, load_settings
from ..config.run_folder import RunFolder
from ..config.settings import Settings
from ..episodes.jsonl import write_episodes
from ..policy.confidence.policy import ConfidencePolicy
from ..policy.loading import is_sharded, is_whole, load_tokenizer, weights_digest
from ..policy.policy import Policy
from ..rollouts.env_pool import EnvPool
from ..rollouts.loading import frozen_prompt, policy_weights, reset_confidence
from ..rollouts.seeds import evaluation_tasks
from ..rollouts.setup import load_policy
from .checkpoints import restore_checkpoint, save_checkpoint
from .final_fit import fit_confidence
from .losses import find_policy_loss
from .metrics import MetricsLog, check_trackers, for_the_bar, why_nothing_is_learnt
from .offline import OfflineSource
from .online import OnlineSource, check_vllm
from .oom import ADVICE
from .sft import demonstrations, warm_start
from .trainer import Trainer
from .validation import Validation

log = logging.getLogger(__name__)

# If every group has tied by this iteration, the user hears of it then and not only at the end.
_TIES_NOTED_AT = 5


def train(
    source: str | Path | Settings,
    out: str | Path,
    overrides: Overrides | None = None,
    *,
    resume: bool = False,
) -> RunFolder:
    """Train an agent, and test it on unseen tasks before and after.

    Args:
        source: A preset's name, a TOML file, a run's `settings.json`, or `Settings`.
        out: The folder for the run. It must be new or empty, unless the run in it is resumed.
        overrides: Settings to change, by dotted name, such as `{"control": "format-only"}`.
        resume: Continue the run in `out` from its latest checkpoint, or start it if there is none.

    Returns:
        The run's folder, whose `adapter` is the trained agent and whose `after` holds its test episodes.
    """
    settings, run = load_settings(source, {**(overrides or {}), **launch_overrides()}), RunFolder(out)
    with open_training(settings, run, resume) as rollouts:
        ranks = rollouts.ranks
        rollouts.prepare()
        # Every rank has to skip the same stages, so the main one looks, before any of them is made.
        stages = (run.warm_start, run.before, run.adapter, run.after)
        done = ranks.all_gather({path for path in stages if path.exists()})[0]
        if settings.warmup.steps and run.warm_start not in done:
            _warm_start(rollouts, run.warm_start)
        if run.adapter not in done:
            start = run.warm_start if settings.warmup.steps else None
            prompt = frozen_prompt(settings, rollouts.train.max_steps)
            policy = load_policy(settings, rollouts.train, ranks, start, prompt, to_train=True)
            split = ", with the model split over them" if is_sharded(policy.model) else ""
            log.info(f"Training on {ranks.count} x {ranks.device.type}{split}. {policy.network.description}")
            if settings.test.before and run.before not in done:
                _test(rollouts, policy, run.before, "test before")
            if isinstance(policy, ConfidencePolicy) and settings.train.iterations:
                reset_confidence(policy, settings)  # The run may have begun from an agent that has one.
            iterations = _reinforce(Trainer(rollouts, policy), run)
            if isinstance(policy, ConfidencePolicy) and iterations:
                fit_confidence(rollouts, policy, run, iterations)
            save(rollouts, policy, run.adapter)
            _test(rollouts, policy, run.after, "test after")
        elif run.after not in done:
            prompt = read_agent_config(run.adapter).prompt
            _test(
                rollouts,
                load_policy(settings, rollouts.train, ranks, run.adapter, prompt),
                run.after,
                "test after",
            )
    return run


@contextmanager
def open_training(settings: Settings, run: RunFolder, resume: bool) -> Iterator[OnlineSource]:
    """Check the settings, start the environments and claim the run's folder."""
    ranks = Ranks()
    if not (resume and run.settings_file.exists()):
        run.check(settings, resume)  # Before anything slow. A resumed run is checked once its data is read.
    check_settings(settings)
    if settings.train.tasks < ranks.count and ranks.is_main and not settings.offline.data:
        log.warning(
            f"train.tasks is {settings.train.tasks}, so only that many of the {ranks.count} ranks play. "
            "All of them share the update."
        )
    with EnvPool(settings.env, settings.compute) as envs, ExitStack() as held:
        rollouts = (OfflineSource if settings.offline.data else OnlineSource)(settings, ranks, envs)
        model = policy_weights(settings.model)
        digests = {"offline.data" if settings.offline.data else "env.data": rollouts.data_digest()}
        digests |= {
            f"model.{key}": weights_digest(name)
            for key in ("name", "adapter")
            if (name := getattr(model, key))
        }
        run.check(settings, resume, digests)
        frozen_prompt(settings, rollouts.train.max_steps)
        ranks.barrier()
        if ranks.is_main:
            held.enter_context(run.claimed(settings, resume, rollouts.test.version, digests))
        ranks.barrier()
        if not all(ranks.all_gather(run.settings_file.exists())):
            raise InputError(
                f"Not every machine sees {run.path}. Put --out on a file system that they share."
            )
        try:
            yield rollouts
        except torch.OutOfMemoryError as error:
            raise InputError(ADVICE) from error


def check_settings(settings: Settings) -> None:
    """Refuse now what would otherwise fail after long work, or be ignored."""
    train, warmup, offline = settings.train, settings.warmup, settings.offline.data
    compared_offline = ("grpo", "rloo") if not settings.design.exact else ("grpo",)
    faults = {
        "validation.patience is set, and this run never validates. Set validation.every within train.iterations.": (
            settings.validation.patience and not 0 < settings.validation_interval <= train.iterations
        ),
        "sampling.temperature is 0, so a task's attempts would be the same. Raise it to train.": (
            settings.sampling.temperature == 0 and train.iterations and settings.trains_policy
        ),
        "model.quantize keeps the base model frozen, so it can't go with model.tuning=full. Use lora.": (
            settings.model.quantize and settings.model.tuning == "full"
        ),
        "Offline there is no oracle. Set warmup.steps=0, and name a warm start as model.adapter.": (
            warmup.steps and offline
        ),
        f"train.advantage={train.advantage} has no meaning offline under this reward design. Leave it unset.": (
            offline and train.advantage not in compared_offline
        ),
        "model.tuning=frozen trains only the confidence adapter. Use an exact design that has one, such as log.": (
            settings.model.tuning == "frozen" and not settings.uses_confidence_adapter
        ),
    }
    for message, applies in faults.items():
        if applies:
            raise InputError(message)
    model = policy_weights(settings.model)
    if is_whole(model.adapter):
        raise InputError(f"model.adapter: {model.adapter} is a whole model. Give it as model.name.")
    find_policy_loss(train.loss)
    check_trackers(settings)
    load_tokenizer(model)
    check_vllm(settings)


def save(rollouts: OnlineSource, policy: Policy, folder: Path) -> None:
    if rollouts.ranks.is_main:
        with atomically(folder) as draft:
            save_agent(draft, policy, rollouts.settings.model.dtype)
    rollouts.ranks.barrier()


def _warm_start(rollouts: OnlineSource, folder: Path) -> None:
    settings, ranks = rollouts.settings, rollouts.ranks
    policy = load_policy(
        load_settings(settings, {"model.tuning": "lora"}), rollouts.train, ranks, to_train=True
    )
    warm_start(
        policy, demonstrations(policy, rollouts.envs, rollouts.train, settings, ranks), settings, ranks
    )
    save(rollouts, policy, folder)
    del policy
    gc.collect()  # The model is about to be loaded again.


def _reinforce(trainer: Trainer, run: RunFolder) -> int:
    """Iterate from the latest checkpoint on, and return how many iterations the policy has had."""
    settings, ranks, total = trainer.settings, trainer.ranks, trainer.settings.train.iterations
    done = saved = restore_checkpoint(run.checkpoints, trainer)
    validation = Validation(trainer, run)
    with ranks.stop.listening(), MetricsLog(run, settings, done, ranks.is_main) as metrics:
        bar = progress(None, "train", total, done)
        while done < total and not ranks.all_gather(validation.is_out_of_patience(metrics.rows))[0]:
            advantages_before = dict(trainer.advantages.state)
            try:
                episodes, figures = trainer.iterate(done)
            except Stopped:
                trainer.advantages.state = advantages_before
                if done > saved:
                    save_checkpoint(run.checkpoints, done, trainer)
                raise
            done += 1
            if validation.is_due(done):
                figures |= validation.run(done, metrics.rows)
            if ranks.is_main:
                write_episodes(run.training_episodes(done), episodes)
                metrics.write(done, figures)
                bar.set_postfix(for_the_bar(metrics.rows), refresh=False)
                if done in (_TIES_NOTED_AT, total) and (why := why_nothing_is_learnt(metrics.rows, settings)):
                    log.warning(why)
            bar.update()
            if done % settings.log.checkpoint_every == 0:
                save_checkpoint(run.checkpoints, saved := done, trainer)
        bar.close()
        if done > saved:
            save_checkpoint(run.checkpoints, done, trainer)
        ranks.run_then_sync(lambda: None)  # A signal may have come during the last update.
    if done < total:
        log.info(
            f"Stopped after iteration {done}, as validation no longer improved. {run.best} has the best agent."
        )
    if trainer.learner:
        trainer.learner.load_ema()
    return done


def _test(rollouts: OnlineSource, policy: Policy, path: Path, label: str) -> None:
    settings = rollouts.settings
    tasks = evaluation_tasks(rollouts.test.task_ids, settings.seed, settings.test.tasks)
    episodes = rollouts.evaluate(policy, rollouts.test, tasks, settings.test.attempts, label)
    if rollouts.ranks.is_main:
        write_episodes(path, episodes)
