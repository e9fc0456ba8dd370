"""Paired differences: both sides are measured on the same draws of the tasks that they share."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import combinations

from .protocol import Estimates, estimates
from .resampling import Estimate, difference
from .runs import Run


@dataclass(frozen=True)
class Difference:
    """`name` less `reference`."""

    name: str
    reference: str
    shared_tasks: int
    success_rate: Estimate
    windows: Estimates


def differences(estimators: Mapping[str, tuple[Run, str | None]]) -> Iterator[Difference]:
    """Between the scores of one run, and between runs on one score. A run with no score has None."""
    narrowed: dict[tuple[str, str], Run] = {}

    def on_shared_tasks(run: Run, other: Run) -> Run:
        if (run.label, other.label) not in narrowed:
            ids = run.log.task_ids
            narrowed[run.label, other.label] = run.on_tasks(
                ids.filter(ids.is_in(other.log.task_ids.implode()))
            )
        return narrowed[run.label, other.label]

    for (reference, (base, base_score)), (name, (run, score)) in combinations(estimators.items(), 2):
        if run is not base and score != base_score and score and base_score:
            continue
        run, base = on_shared_tasks(run, base), on_shared_tasks(base, run)
        if run.log.rows.is_empty():
            yield Difference(name, reference, 0, Estimate.of("they share no task"), {})
            continue
        windows = {}
        if score and base_score:
            theirs = base.scores[base_score]
            windows = {
                window: {metric: difference(measures[metric], theirs[window][metric]) for metric in measures}
                for window, measures in run.scores[score].items()
            }
        success_rate = Estimate.of(run.success_draws - base.success_draws)
        yield Difference(name, reference, len(run.log.task_ids), success_rate, estimates(windows))
