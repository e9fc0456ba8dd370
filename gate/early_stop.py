"""Fitting a gate that stops early: some tasks choose its schedule's shape, and the others certify its level."""

from dataclasses import replace
from math import ceil, inf

import numpy as np

from ..evaluation.resampling import Bools, Floats, Ints
from ..evaluation.stopping import (
    MAX_SHAPING_TASKS,
    Schedule,
    Shape,
    Stops,
    best_shape,
    logprob_scores,
    only_tasks,
    random_tasks,
    step_costs,
)
from ..evaluation.windows import WINDOWS
from .gate import EarlyStop, Guarantee, Shortfall
from .replay import GateReplay
from .risk import fewest_tasks, highest_certified, least_risk, tasks_to_stop_any

SHAPING_SHARE = 0.2
# Tasks are set aside only once there are this many times the fewest that can certify anything.
ENOUGH_TO_SHAPE = 5
NO_STOPS: Schedule = (None,)


def fit_early_stop(replay: GateReplay, aim: EarlyStop) -> tuple[Schedule, EarlyStop, Shortfall | None]:
    """The schedule, `aim` with its baselines filled in, and what it would take if nothing is certified."""
    log = replay.log
    guarantee = Guarantee(1 - aim.keep_successes, aim.delta)
    _, schedule = _certified_schedule(replay, [replay.score], guarantee)
    aim = replace(aim, unit=step_costs(log)[1], step_limit=_certified_step_limit(replay, guarantee))
    if logprobs := logprob_scores(log, besides=replay.score):
        score, baseline = _certified_schedule(replay, logprobs, guarantee)
        aim = replace(aim, logprob_score=score, logprob_threshold=baseline or NO_STOPS)
    return (schedule, aim, None) if schedule else (NO_STOPS, aim, _shortfall(replay, guarantee))


def _certified_schedule(
    replay: GateReplay, scores: list[str], guarantee: Guarantee
) -> tuple[str, Schedule | None]:
    """The best of `scores` and its schedule, which is None if no level is certified."""
    log, window = replay.log, WINDOWS[replay.window]
    shaping = _shaping_tasks(replay, guarantee)
    shape = Shape.flat(log, scores[0]).inside(window)
    if shaping.any():
        shape = best_shape(only_tasks(log, shaping), scores, 1 - guarantee.max_risk, window)
    stops = shape.stops(log)
    level = highest_certified(*_evidence(replay, _against_gaps(replay, stops.episodes), shaping), guarantee)
    if level is None:
        return shape.score, None
    if level == inf:  # Hardly any success meets a check, so every episode that does can be stopped.
        level = 1 + np.max(stops.steps, where=stops.steps < inf, initial=0.0)
    return shape.score, shape.schedule(level) if (stops.steps < level).any() else NO_STOPS


def _certified_step_limit(replay: GateReplay, guarantee: Guarantee) -> int | None:
    """A limit has no shape to choose, so every task helps to certify it."""
    no_task = np.zeros(len(replay.log.task_ids), dtype=bool)
    level = highest_certified(
        *_evidence(replay, Stops.of_step_limit(replay.log).episodes, no_task), guarantee
    )
    return None if level is None else round(1 - min(level, 0))


def _shaping_tasks(replay: GateReplay, guarantee: Guarantee) -> Bools:
    """For each task, whether it is set aside. That depends on nothing but how many tasks there are."""
    tasks = len(replay.log.task_ids)
    enough = tasks >= ENOUGH_TO_SHAPE * fewest_tasks(guarantee)
    return random_tasks(replay.log, min(int(SHAPING_SHARE * tasks), MAX_SHAPING_TASKS) if enough else 0)


def _against_gaps(replay: GateReplay, lowest: Floats) -> Floats:
    """A step that the file lacks might have stopped its episode at any level."""
    return np.where(replay.total(replay.follows_a_gap) > 0, -inf, lowest)


def _evidence(replay: GateReplay, lowest: Floats, shaping: Bools) -> tuple[Floats, Bools, Ints]:
    """The episodes of the tasks that are not set aside, with each lost one as a success that is stopped."""
    kept = ~np.isin(replay.task_with_lost, np.flatnonzero(shaping))
    task = np.unique(replay.task_with_lost[kept], return_inverse=True)[1]
    return replay.with_lost(lowest, -inf)[kept], replay.with_lost(replay.success, True)[kept], task


def _shortfall(replay: GateReplay, guarantee: Guarantee) -> Shortfall:
    """The lowest level stops no success that is known, so whether it is certified depends on no shape."""
    lowest = _against_gaps(replay, np.zeros(len(replay.success)))

    def is_certified(laxer: Guarantee) -> bool:
        return highest_certified(*_evidence(replay, lowest, _shaping_tasks(replay, laxer)), laxer) is not None

    risk = least_risk(guarantee, is_certified)
    no_task = np.zeros(len(replay.log.task_ids), dtype=bool)
    needed = tasks_to_stop_any(*_evidence(replay, lowest, no_task), guarantee)
    if needed and needed >= ENOUGH_TO_SHAPE * fewest_tasks(guarantee):
        needed = 10 * ceil(min(needed / (1 - SHAPING_SHARE), needed + MAX_SHAPING_TASKS) / 10)
    return Shortfall(None if risk is None else round(1 - risk, 2), needed)
