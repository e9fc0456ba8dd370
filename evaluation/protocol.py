"""Every measure of one score, in every window."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from ..common.errors import InputError
from .calibration import Bins, log_losses, squared_errors, utilities
from .metrics import checked
from .ranking import Ranking, Tally, auroc_by_group, levels_of
from .resampling import Bools, Draws, Estimate, Floats, Ints, Measure, ratio, totals
from .smoothing import smooth_ece
from .windows import WINDOWS

Measures = dict[str, Measure]  # Keyed by metric.
Estimates = dict[str, dict[str, Estimate]]  # Keyed by window, then by metric.

AUROCS = ("auroc", "auroc_between_task", "auroc_within_task", "auroc_depth_matched")
SELECTION = ("aurc", "top10_success", "top10_lift", "top25_success", "top25_lift", "triage_success")
CALIBRATION = (
    *(
        "brier",
        "brier_skill",
        "brier_reliability",
        "brier_resolution",
        "brier_uncertainty",
        "brier_within_bins",
    ),
    *("log_loss", "ece", "ece_if_calibrated", "smooth_ece", "mean_confidence", "overconfidence"),
    *("etcu", "etcu_0.1", "etcu_0.5", "etcu_0.9"),
)


@dataclass(frozen=True)
class Steps:
    """Where each step stands and how its episode ended. Tasks and episodes are numbered from 0."""

    task: Ints
    episode: Ints
    step: Ints
    success: Bools
    tasks: Draws  # It has a row for each task.

    def __getitem__(self, rows: Bools) -> Self:
        if rows.all():
            return self
        return type(self)(
            self.task[rows], self.episode[rows], self.step[rows], self.success[rows], self.tasks
        )

    @property
    def draws(self) -> Draws:
        return self.tasks[self.task]

    def task_means(self, values: Floats | Bools, weights: Floats | None = None) -> Floats:
        """Each task's mean, or NaN if it has no step. Rounding keeps the order of summing from breaking a tie."""
        total = totals(self.task, values if weights is None else values * weights)
        return ratio(total, totals(self.task, weights)).round(12)


def protocol(
    scores: ArrayLike,
    success: ArrayLike,
    *,
    task: ArrayLike,
    attempt: ArrayLike,
    step: ArrayLike,
    probability: bool = True,
    resamples: int = 1000,
    seed: int = 0,
) -> Estimates:
    """Every measure with its bootstrap interval, by window and metric. Each array has an entry for each step.

    Args:
        scores: The score at each step, or NaN where it is missing.
        success: Whether the step's episode succeeded.
        task: The step's task, under any label.
        attempt: Which attempt at that task the step belongs to.
        step: The step's number, from 0.
        probability: False for a score that only ranks, which then gets no calibration measures.
        resamples: How many bootstrap resamples of the tasks lie behind each interval.
        seed: Seeds the bootstrap.
    """
    scores, step = np.asarray(scores, dtype=float), np.asarray(step, dtype=np.intp)
    _, success = checked(np.where(np.isnan(scores), 0, scores), success, probability)
    task, attempt = (np.unique(np.asarray(ids), return_inverse=True)[1] for ids in (task, attempt))
    if not task.shape == attempt.shape == step.shape == scores.shape or step.min() < 0:
        raise InputError("Give `task`, `attempt` and `step` an entry for each score, with steps from 0.")
    episode = np.unique(task * (attempt.max() + 1) + attempt, return_inverse=True)[1]
    steps = Steps(task, episode, step, success, Draws.of_tasks(int(task.max()) + 1, resamples, seed))
    return estimates(measure_score(scores, steps, None if probability else "the score only ranks"))


def estimates(windows: Mapping[str, Measures]) -> Estimates:
    return {
        window: {metric: Estimate.of(measure) for metric, measure in measures.items()}
        for window, measures in windows.items()
    }


def measure_score(
    scores: Floats, steps: Steps, not_calibrated: str | None, only: Bools | None = None
) -> dict[str, Measures]:
    """Every measure of a score, by window and metric.

    `not_calibrated` is the reason, if there is one, to give only the ranking measures. `only` narrows the
    steps that are measured, to those that another score has too.
    """
    missing = np.isnan(scores)
    measured = ~missing if only is None else only & ~missing

    def measure(rows: Bools) -> Measures:
        unreadable = {"unreadable": steps.draws[rows].mean(missing[rows])}
        rows = rows & measured
        if not rows.any():
            metrics = (*AUROCS, *SELECTION, *CALIBRATION, "step_success")
            return dict.fromkeys(metrics, "no step in this window has a score") | unreadable
        score, inside = scores[rows], steps[rows]
        calibration = (
            dict.fromkeys(CALIBRATION, not_calibrated) if not_calibrated else _calibration(score, inside)
        )
        step_success = {"step_success": inside.draws.mean(inside.success)}
        return {**measure_ranking(score, inside), **calibration, **step_success, **unreadable}

    return in_each_window(steps, measure)


def in_each_window(steps: Steps, measure: Callable[[Bools], Measures]) -> dict[str, Measures]:
    """Windows nest, so those that hold as many steps are the same, and are measured once."""
    by_size: dict[int, Measures] = {}
    windows: dict[str, Measures] = {}
    for window, end in WINDOWS.items():
        rows = steps.step < end
        size = int(rows.sum())
        if size not in by_size:
            by_size[size] = measure(rows)
        windows[window] = by_size[size]
    return windows


def measure_ranking(score: Floats, steps: Steps, selection: bool = True) -> Measures:
    draws, levels = steps.draws, levels_of(score)
    pooled = Ranking(levels, steps.success, draws)
    task_levels = levels_of(steps.task_means(score))
    measures: Measures = dict.fromkeys(AUROCS, "every step has the same outcome")
    if steps.success.any() and not steps.success.all():
        measures = {
            "auroc": pooled.measure(Tally.auroc),
            "auroc_between_task": Ranking(task_levels[steps.task], steps.success, draws).measure(Tally.auroc),
            "auroc_within_task": _mean_auroc(steps.task, 1, levels, steps),
            "auroc_depth_matched": depth_matched_auroc(levels, steps),
        }
    return measures | _selection(pooled, task_levels, steps) if selection else measures


def depth_matched_auroc(levels: Ints, steps: Steps) -> Measure:
    depths = int(steps.step.max()) + 1
    return _mean_auroc(steps.task * depths + steps.step, depths, levels, steps)


def _mean_auroc(groups: Ints, groups_a_task: int, levels: Ints, steps: Steps) -> Measure:
    mixed, aurocs = auroc_by_group(groups, levels, steps.success)
    if not len(mixed):
        return "no task has both a success and a failure to compare"
    return steps.tasks[mixed // groups_a_task].mean(aurocs)


def _selection(pooled: Ranking, task_levels: Ints, steps: Steps) -> Measures:
    measures: Measures = {"aurc": pooled.measure(Tally.aurc)}
    base_rate = steps.draws.mean(steps.success)
    for percent in (10, 25):
        top = pooled.measure(partial(Tally.top_success, share=percent / 100))
        measures[f"top{percent}_success"] = top
        measures[f"top{percent}_lift"] = ratio(top, base_rate) if base_rate[0] else "no step is a success"
    # Triage is about attempts, so a long one counts no more than a short one.
    task_success = steps.task_means(steps.success, weights=1 / np.bincount(steps.episode)[steps.episode])
    present = np.flatnonzero(~np.isnan(task_success))
    tasks = Ranking(task_levels[present], task_success[present], steps.tasks[present])
    return measures | {"triage_success": tasks.measure(partial(Tally.top_success, share=0.5))}


def _brier_skill(brier: Floats, steps: Steps) -> Measure:
    rate = steps.draws.mean(steps.success)
    best_constant = rate * (1 - rate)
    return 1 - ratio(brier, best_constant) if best_constant[0] else "every step has the same outcome"


def _calibration(confidence: Floats, steps: Steps) -> Measures:
    draws, success = steps.draws, steps.success
    bins = Bins.of(confidence, success, draws)
    brier = draws.mean(squared_errors(confidence, success))
    return {
        "brier": brier,
        "brier_skill": _brier_skill(brier, steps),
        "brier_reliability": bins.reliability(),
        "brier_resolution": bins.resolution(),
        "brier_uncertainty": bins.uncertainty(),
        "brier_within_bins": brier - bins.reliability() + bins.resolution() - bins.uncertainty(),
        "log_loss": draws.mean(log_losses(confidence, success)),
        "ece": bins.ece(),
        "ece_if_calibrated": bins.ece_if_calibrated(),
        "smooth_ece": smooth_ece(confidence, success, draws),
        "mean_confidence": draws.mean(confidence),
        "overconfidence": draws.mean(confidence - success),
        "etcu": draws.mean(utilities(confidence, success)),
        **{f"etcu_{t}": draws.mean(utilities(confidence, success, np.array([t]))) for t in (0.1, 0.5, 0.9)},
    }
