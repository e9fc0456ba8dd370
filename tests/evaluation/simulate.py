"""Simulated agents whose confidence knows just what a test wants it to."""

from pathlib import Path

import numpy as np
import polars as pl

from foresay.common.sources import Source
from foresay.episodes.logs.log import STATED, Log
from foresay.episodes.records import ScoreKind
from foresay.gate.early_stop import fit_early_stop
from foresay.gate.replay import GateReplay
from foresay.gate.risk import lowest_certified
from foresay.gate.savings import savings

LONGEST = 20


def simulate(
    tasks,
    attempts=4,
    *,
    seed=0,
    task_skill=1.0,
    drift=0.012,
    foresight=0.0,
    decay=0.0,
    noise=0.1,
    alike=False,
):
    """A row a step. Failures run longer than successes.

    The confidence follows the task's chance by `task_skill`, the outcome by `foresight` at once and by
    `drift` a step, and falls by `decay` a step whatever happens. With `alike`, a task's attempts end alike.
    """
    random = np.random.default_rng(seed)
    chance = random.beta(1.3, 1.3, (tasks, 1))
    success = np.broadcast_to(random.random((tasks, 1 if alike else attempts)) < chance, (tasks, attempts))
    length = np.where(
        success, random.integers(2, 12, success.shape), random.integers(8, LONGEST, success.shape)
    )
    task, attempt, step = np.nonzero(np.arange(LONGEST) < length[..., None])
    success = success[task, attempt]
    belief = 0.5 + task_skill * (chance[:, 0] - 0.5 + random.normal(0, noise, tasks))
    confidence = belief[task] + np.where(success, 1, -1) * (foresight + drift * step) - decay * step
    confidence += random.normal(0, noise, len(step))
    return pl.DataFrame(
        {
            "task_id": task + seed * 10_000_000,  # two seeds share no task
            "attempt": attempt,
            "step": step,
            "confidence": confidence.clip(0, 1).round(2),
            "success": success.astype(int),
        }
    )


def calibrated(tasks, attempts=4, *, seed=0, clue=0.35, horizon=30, alike=False):
    """An agent that states the true chance, given its task, its depth and a noisy clue at each step.

    Failures run to the horizon. It also has token counts, a weak logprob, and a last action to vote on.
    """
    random = np.random.default_rng(seed)
    chance = random.beta(2.4, 1.6, (tasks, 1))
    shape = (tasks, 1 if alike else attempts)
    success = random.random(shape) < chance
    length = np.where(success, random.integers(3, horizon + 1, shape), horizon)
    sign, steps = np.where(success, 1, -1)[..., None], np.arange(horizon)
    evidence = (2 * clue * (clue * sign + random.normal(size=(*shape, horizon)))).cumsum(axis=2)
    still_running = np.minimum((horizon - steps) / (horizon - 2), 1)
    odds = (chance / (1 - chance))[..., None] * still_running * np.exp(evidence)
    success, length = (np.broadcast_to(each, (tasks, attempts)) for each in (success, length))
    task, attempt, step = np.nonzero(steps < length[..., None])
    success = success[task, attempt]
    confidence = np.broadcast_to(odds / (1 + odds), (tasks, attempts, horizon))[task, attempt, step]
    return pl.DataFrame(
        {
            "task_id": task + seed * 10_000_000,
            "attempt": attempt,
            "step": step,
            "confidence": confidence.round(2),
            "success": success.astype(int),
            "tokens": random.integers(5, 40, len(step)),
            "score_logprob": -random.gamma(2, np.where(success, 0.4, 0.5)).round(3),
            "action": np.where(success, "right", random.choice(["wrong", "also wrong"], len(step))),
        }
    )


def as_log(steps):
    """Simulated steps as a log, without the time that it takes to write and read a file."""
    rows = steps.with_columns(
        pl.col("task_id", "attempt").cast(pl.String),
        pl.col("success") == 1,
        pl.col("confidence").alias(f"score:{STATED}"),
        group=pl.lit(""),
        withheld=False,
        tokens=steps.get_column("tokens", default=None),
    )
    return Log(Source(Path("simulated")), rows, {STATED: ScoreKind()})


def fitted_early_stops(aim, trials, tasks, agent=calibrated, population=3000, **options):
    """For each of many fits: the true share of successes kept, of tokens saved, and that its step limit saves."""
    truth = GateReplay(as_log(agent(population, seed=100_000, **options)), STATED, "all", resamples=0)
    fits = np.zeros((3, trials))
    for seed in range(trials):
        replay = GateReplay(as_log(agent(tasks, seed=seed, **options)), STATED, "all")
        gate, limit = savings(truth, *fit_early_stop(replay, aim)[:2]).rules.values()
        fits[:, seed] = gate.successes_kept.value, gate.saved.value, limit.saved.value
    return fits


def by_episode(steps):
    """Each episode's lowest confidence, its outcome, and its task's number."""
    episodes = steps.group_by("task_id", "attempt", maintain_order=True).agg(
        pl.min("confidence"), pl.first("success")
    )
    task = episodes["task_id"].rle_id().to_numpy().astype(int)
    return episodes["confidence"].to_numpy(), episodes["success"].to_numpy() == 1, task


def fitted_gates(guarantee, trials, tasks, population=20_000, lost=0.0, **agent):
    """For each of many fits: its true risk, and its true coverage as a share of the best within the risk.

    A share `lost` of the failures in each fitting set have no outcome.
    """
    lowest, success, _ = by_episode(simulate(population, seed=100_000, **agent))
    thresholds = np.unique(lowest)
    coverage = np.array([(lowest >= each).mean() for each in thresholds])
    risk = np.array([1 - success[lowest >= each].mean() for each in thresholds])
    best = coverage[risk <= guarantee.max_risk].max()
    fits = np.zeros((2, trials))
    for seed in range(trials):
        lowest, success, task = by_episode(simulate(tasks, seed=seed, **agent))
        is_lost = ~success & (np.random.default_rng([seed, 1]).random(len(task)) < lost)
        threshold = lowest_certified(np.where(is_lost, np.inf, lowest), success, task, guarantee)
        if threshold is not None:
            place = np.searchsorted(thresholds, threshold)
            fits[:, seed] = risk[place], coverage[place] / best
    return fits
