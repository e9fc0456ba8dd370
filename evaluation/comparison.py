"""Paired differences: both sides are measured on the same bootstrap resamples of the tasks that they share."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import combinations

import polars as pl

from .protocol import Estimates, estimates
from .resampling import Estimate, difference
from .runs import FEW_TASKS, Run

RunAndScore = tuple[Run, str | None]  # A run and one of its scores, or None if it has no score.

# Past these counts, only the differences from a reference are given. A pair whose sides have different tasks
# or gaps has to be measured again on what they share, which costs far more than a subtraction.
MAX_PAIRS = 500
MAX_REMEASURED_PAIRS = 50


@dataclass(frozen=True)
class Difference:
    """`name` less `reference`."""

    name: str
    reference: str
    shared_tasks: int
    success_rate: Estimate
    windows: Estimates = field(default_factory=dict)
    note: str = ""  # What the difference is taken over, if that is less than all of both sides.

    @property
    def is_given(self) -> bool:
        return self.success_rate.value is not None


def pairs_to_compare(estimators: Mapping[str, RunAndScore]) -> tuple[list[tuple[str, str]], bool]:
    """The (reference, name) pairs, and whether they are all that there are.

    The scores of one run are compared with each other, and runs are compared on the same score.
    """
    pairs = [
        (reference, name)
        for (reference, (base, base_score)), (name, (run, score)) in combinations(estimators.items(), 2)
        if run is base or score == base_score or not (score and base_score)
    ]
    if len(pairs) <= MAX_PAIRS:
        remeasured = sum(
            not _cover_the_same(estimators[first], estimators[second]) for first, second in pairs
        )
        if remeasured <= MAX_REMEASURED_PAIRS:
            return pairs, True
    # Each estimator keeps the first reference in its own run, and the first in another run.
    references: dict[tuple[str, bool], str] = {}
    for reference, name in pairs:
        references.setdefault((name, estimators[reference][0] is estimators[name][0]), reference)
    kept = [(reference, name) for (name, _), reference in references.items()]
    return kept, len(kept) == len(pairs)


def paired_difference(reference: str, name: str, estimators: Mapping[str, RunAndScore]) -> Difference:
    (base, base_score), (run, score) = estimators[reference], estimators[name]
    ids = run.log.task_ids
    shared = ids.filter(ids.is_in(base.log.task_ids.implode()))
    most = max(len(ids), len(base.log.task_ids))
    if len(shared) < min(FEW_TASKS, most / 2):
        reason = f"they share {len(shared):,} of {most:,} tasks, which is too few for a paired difference"
        return Difference(
            name, reference, len(shared), Estimate.of(reason), note=f"{name} and {reference}: {reason}."
        )

    run, base = run.on_tasks(shared), base.on_tasks(shared)
    covered = [f"the {len(shared):,} of {most:,} tasks that they share"] if len(shared) < most else []
    windows = {}
    if score and base_score:
        ours, theirs = run.has_score(score), base.has_score(base_score)
        if _same_steps(run, base) and (ours != theirs).any():
            both = ours & theirs
            covered.append(f"the {both.sum():,} of {len(both):,} steps that have both scores")
            first, second = run.measure(score, both), base.measure(base_score, both)
        else:
            first, second = run.scores[score], base.scores[base_score]
        windows = {
            window: {
                metric: difference(measure, second[window][metric]) for metric, measure in measures.items()
            }
            for window, measures in first.items()
        }
    note = f"{name} less {reference} is taken over {', and '.join(covered)}." if covered else ""
    success_rate = Estimate.of(run.success_draws - base.success_draws)
    return Difference(name, reference, len(shared), success_rate, estimates(windows), note)


def less_depth(run: Run, score: str) -> Estimates:
    """The score's Brier score and AUROC less those of depth alone, on the steps that have the score."""
    depth = run.baselines_beside(score)["depth"]
    return estimates(
        {
            window: {metric: difference(ours[metric], depth[window][metric]) for metric in ("brier", "auroc")}
            for window, ours in run.scores[score].items()
        }
    )


def _same_steps(first: Run, second: Run) -> bool:
    """Whether two runs score the very same episodes, as when one file is scored by two methods."""
    steps = pl.col("task_id", "attempt", "step", "success")
    return first is second or first.log.rows.select(steps).equals(second.log.rows.select(steps))


def _cover_the_same(first: RunAndScore, second: RunAndScore) -> bool:
    (base, base_score), (run, score) = first, second
    if not run.log.task_ids.equals(base.log.task_ids):
        return False
    if score and base_score and _same_steps(run, base):
        return bool((run.has_score(score) == base.has_score(base_score)).all())
    return True
