"""One agent's episodes, from a file or a part of one, with everything measured on them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from os.path import commonpath
from pathlib import Path
from typing import Self

import numpy as np
import polars as pl

from ..common.errors import InputError
from ..common.sources import uncompressed_name
from ..episodes.logs.log import Log
from .baselines import measure_baselines
from .protocol import Measures, Steps, measure_score
from .resampling import Bools, Draws, Estimate, Floats

MAX_GROUPS = 30
FEW_TASKS = 20  # With fewer tasks than this, bootstrap intervals are too narrow.


@dataclass(frozen=True)
class Run:
    label: str
    log: Log  # It holds only the episodes whose outcome is known.
    lost: int
    withheld: int
    resamples: int
    seed: int

    @cached_property
    def steps(self) -> Steps:
        log = self.log
        tasks = Draws.of_tasks(len(log.task_ids), self.resamples, self.seed)
        return Steps(log.task, log.episode, log.step, log.success, tasks)

    @cached_property
    def scores(self) -> dict[str, dict[str, Measures]]:
        """Every measure, by score, window and metric."""
        return {name: self.measure(name) for name in self.log.kinds}

    def measure(self, score: str, only: Bools | None = None) -> dict[str, Measures]:
        """Measure a score on the steps that have it, or `only` on some of those."""
        return measure_score(self.log.score(score), self.steps, self._why_only_ranks(score), only)

    def has_score(self, score: str) -> Bools:
        return ~np.isnan(self.log.score(score))

    @cached_property
    def main_score(self) -> str | None:
        """The first score that can be read at some step. That is the stated confidence, if there is one."""
        return next((score for score in self.log.kinds if self.has_score(score).any()), None)

    @cached_property
    def baselines(self) -> dict[str, dict[str, Measures]]:
        """The baselines on the steps that have the run's first readable score, or on all steps if it has none."""
        return measure_baselines(self.steps, self._baseline_steps)

    def baselines_beside(self, score: str) -> dict[str, dict[str, Measures]]:
        """The baselines on the very steps that have this score."""
        if not self.needs_own_baselines(score):
            return self.baselines
        return self._own_baselines[score]

    @cached_property
    def _own_baselines(self) -> dict[str, dict[str, dict[str, Measures]]]:
        scores = filter(self.needs_own_baselines, self.log.kinds)
        return {score: measure_baselines(self.steps, self.has_score(score)) for score in scores}

    def needs_own_baselines(self, score: str) -> bool:
        scored = self.has_score(score)
        return bool(scored.any() and (scored != self._baseline_steps).any())

    @cached_property
    def _baseline_steps(self) -> Bools:
        return self.has_score(self.main_score) if self.main_score else np.ones(len(self.log.rows), dtype=bool)

    @property
    def success_draws(self) -> Floats:
        return self.steps.draws[self.log.starts].mean(self.log.success[self.log.starts])

    @property
    def success_rate(self) -> Estimate:
        return Estimate.of_share(self.steps.draws[self.log.starts], self.log.success[self.log.starts])

    @property
    def mixed_tasks(self) -> int:
        """How many tasks have both a success and a failure."""
        log = self.log
        wins = np.bincount(log.task, log.success)
        return int(((wins > 0) & (wins < np.bincount(log.task))).sum())

    def on_tasks(self, task_ids: pl.Series) -> Self:
        if len(task_ids) == len(self.log.task_ids):
            return self
        log = self.log.where(pl.col("task_id").is_in(task_ids.implode()))
        return replace(self, log=log)

    def _why_only_ranks(self, score: str) -> str | None:
        kind = self.log.kinds[score]
        if kind.predicts != "episode":
            return f"the score predicts a {kind.predicts}, not the episode's outcome"
        return None if kind.probability else "the score is not a probability"


def runs_of(log: Log, file_label: str, alone: bool, resamples: int, seed: int) -> list[Run]:
    """A run for each of the log's groups, in the order in which the file has them."""
    groups = log.rows.group_by("group").agg(pl.min("line")).sort("line")["group"].to_list()
    if len(groups) > MAX_GROUPS:
        raise InputError(
            f"--by gives {len(groups):,} groups in {log.source.path}. The limit is {MAX_GROUPS}."
        )
    runs = []
    for group in groups:
        label = file_label
        if group:
            label = group if alone else f"{file_label}/{group}"
        part = log.where(pl.col("group") == group)
        known = part.where(~pl.col("withheld"))
        if known.rows.is_empty():
            raise InputError(
                f"A gate withheld every episode of {label!r}, so no outcome is known. Roll out with no gate."
            )
        lost = len(log.lost.filter(group=group))
        runs.append(Run(label, known, lost, len(part.starts) - len(known.starts), resamples, seed))
    return runs


def file_labels(paths: Sequence[Path]) -> list[str]:
    """Short names that tell the inputs apart."""
    paths = [path.absolute() for path in paths]
    if repeated := [path for path, count in Counter(paths).items() if count > 1]:
        raise InputError(f"{repeated[0]} is given twice. Name each input once.")
    names = [path.name if path.is_dir() else uncompressed_name(path).stem for path in paths]
    if len(set(names)) == len(names):
        return names
    shared = commonpath([path.parent for path in paths])
    return [path.relative_to(shared).as_posix() for path in paths]
