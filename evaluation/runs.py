"""One agent's episodes, from a file or a part of one, with everything measured on them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from os.path import commonpath
from pathlib import Path
from typing import Self

import numpy as np
import polars as pl

from ..common.errors import InputError
from ..episodes.log import Log
from ..episodes.source import uncompressed_name
from .baselines import measure_baselines
from .protocol import Measures, Steps, measure_score
from .resampling import Draws, Estimate, Floats

MAX_GROUPS = 30


@dataclass(frozen=True)
class Run:
    label: str
    log: Log  # only the episodes whose outcome is known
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
        """By score, window and metric."""
        log = self.log
        return {name: measure_score(log.score(name), self.steps, self._why_ranks(name)) for name in log.kinds}

    @cached_property
    def baselines(self) -> dict[str, dict[str, Measures]]:
        return measure_baselines(self.steps)

    def baselines_beside(self, score: str) -> dict[str, dict[str, Measures]]:
        """On the very steps that have this score."""
        scored = ~np.isnan(self.log.score(score))
        return self.baselines if scored.all() else measure_baselines(self.steps, scored)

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
        return type(self)(self.label, log, self.lost, self.withheld, self.resamples, self.seed)

    def _why_ranks(self, score: str) -> str | None:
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
        label = (group if alone else f"{file_label}/{group}") if group else file_label
        part = log.where(pl.col("group") == group)
        known = part.where(~pl.col("withheld"))
        if known.rows.is_empty():
            raise InputError(
                f"A gate withheld every episode of {label!r}, so no outcome is known. Roll out with no gate."
            )
        runs.append(Run(label, known, log.lost[group], len(part.starts) - len(known.starts), resamples, seed))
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
