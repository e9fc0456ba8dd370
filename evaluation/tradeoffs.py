"""What acting on a low score trades for what: stopping early, and handing off.

These curves place each threshold in hindsight, for the score and for its baselines alike. A gate certifies one.
"""

import numpy as np

from ..episodes.logs.log import Log
from .benefit import OURS, Benefit
from .resampling import Bools, Draws, Floats, ratio
from .runs import Run
from .stopping import (
    COUNTED,
    Stops,
    best_shape,
    last_rows,
    logprob_scores,
    only_tasks,
    random_tasks,
    step_costs,
)
from .verdict import MIN_OUTCOMES

KEPT = tuple(percent / 100 for percent in (*range(50, 90, 4), *range(90, 101)))
HANDED_OFF = tuple(percent / 100 for percent in range(0, 101, 5))
JUDGED_AT_KEPT = 0.9
JUDGED_AT_HANDED_OFF = 0.3
MAX_LEVELS = 400  # A curve is drawn through this many thresholds at most.


def stopping_early(run: Run, score: str) -> Benefit | None:
    """The share of tokens saved against the share of successes kept, or None if nothing could be saved."""
    log = run.log
    if len(log.rows) == len(log.starts) or not _has_both_outcomes(log):
        return None
    costs, unit = step_costs(log)
    first_half = random_tasks(log, len(log.task_ids) // 2)

    def line(tasks: Bools, stops: Stops) -> Floats:
        episodes, steps = tasks[log.task[log.starts]] & log.success[log.starts], tasks[log.task]
        levels = _levels(stops.episodes[episodes])
        lost = _share_below(levels, stops.episodes[episodes], run.steps.draws[log.starts[episodes]])
        saved = _share_below(levels, stops.steps[steps], run.steps.draws[steps], costs[steps])
        return _read_off(1 - np.array(KEPT), lost, saved)

    def with_best_shape(scores: list[str]) -> Floats:
        """Each half of the tasks is stopped by the shape that the other half chose."""
        shapes = [
            (half, best_shape(only_tasks(log, ~half), scores, JUDGED_AT_KEPT))
            for half in (first_half, ~first_half)
        ]
        return np.mean([line(half, shape.stops(log)) for half, shape in shapes], axis=0)

    limit = Stops.of_step_limit(log)
    lines = {
        OURS: with_best_shape([score]),
        "step_limit": np.mean([line(half, limit) for half in (first_half, ~first_half)], axis=0),
    }
    if logprobs := logprob_scores(log, besides=score):
        lines["logprob"] = with_best_shape(logprobs)
    claim = f"Stopping early saves {{}} of the {unit} while keeping {JUDGED_AT_KEPT:.0%} of the successes."
    note = f"{COUNTED[unit]} A gate that certifies its promise saves less."
    return Benefit.of(score, len(log.task_ids), KEPT, lines, JUDGED_AT_KEPT, claim, note)


def handing_off(run: Run, score: str) -> Benefit | None:
    """The share of failures caught against the share of episodes handed off, at their first low score."""
    log = run.log
    if not _has_both_outcomes(log):
        return None
    draws, failed = run.steps.draws[log.starts], ~log.success[log.starts]
    # Anyone can tell a failure at its last step, when a handoff is of no more use.
    window = int(np.median(log.step[last_rows(log)[failed]])) // 2 + 1

    def line(scores: Floats) -> Floats:
        # As under a gate with a maximum risk, a step with no score is handed off first.
        scores = np.where(log.step < window, np.nan_to_num(scores, nan=-np.inf), np.inf)
        lowest = np.minimum.reduceat(scores, log.starts)
        levels = _levels(lowest)
        shares = _share_below(levels, lowest, draws), _share_below(levels, lowest[failed], draws[failed])
        return _read_off(np.array(HANDED_OFF), *shares)

    lines = {OURS: line(log.score(score))}
    lines["random"] = np.broadcast_to(HANDED_OFF, lines[OURS].shape)
    if logprobs := [line(log.score(name)) for name in logprob_scores(log, besides=score)]:
        lines["logprob"] = max(logprobs, key=lambda each: each[0, HANDED_OFF.index(JUDGED_AT_HANDED_OFF)])
    note = "An episode is handed off if its first score is below a threshold."
    if window > 1:
        lines["step_limit"] = line(-log.step.astype(float))
        note = (
            "An episode is handed off at its first score below a threshold. Every rule has to act within "
            f"{window} steps, which is half of a typical failure, while there is still time to help."
        )
    claim = f"Handing off {JUDGED_AT_HANDED_OFF:.0%} of the episodes catches {{}} of the failures."
    return Benefit.of(score, len(log.task_ids), HANDED_OFF, lines, JUDGED_AT_HANDED_OFF, claim, note)


def _has_both_outcomes(log: Log) -> bool:
    task, success = log.task[log.starts], log.success[log.starts]
    return min(len(np.unique(task[side])) for side in (success, ~success)) >= MIN_OUTCOMES


def _levels(margins: Floats) -> Floats:
    """Thresholds that run from stopping nothing to stopping everything that can be."""
    levels = np.unique(margins)
    if len(levels) > MAX_LEVELS:
        levels = np.unique(np.quantile(margins, np.linspace(0, 1, MAX_LEVELS), method="lower"))
    return np.unique([-np.inf, *levels, np.inf])


def _share_below(levels: Floats, margins: Floats, draws: Draws, weights: Floats | None = None) -> Floats:
    """[draws, levels]: the share of the rows, or of their weight, whose margin is below each level."""
    by_level = draws.sum_by(np.searchsorted(levels, margins, side="right"), len(levels) + 1, weights)
    below = by_level.cumsum(axis=1)
    return ratio(below[:, :-1], below[:, -1:])


def _read_off(points: Floats, x: Floats, y: Floats) -> Floats:
    """[draws, points]: each draw's curve at the points. Between two thresholds, it is a mix of the two."""
    unknown = np.full(len(points), np.nan)
    return np.array(
        [unknown if np.isnan(xs[0]) else np.interp(points, xs, ys) for xs, ys in zip(x, y, strict=True)]
    )
