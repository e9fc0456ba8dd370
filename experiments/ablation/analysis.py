"""Arms of several seeds each, compared with intervals that resample both tasks and seeds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np

from ...episodes.jsonl import read_episodes
from ...episodes.read import read_log
from ...evaluation.report.section import Section
from ...evaluation.resampling import Estimate, Measure, difference
from ...evaluation.result import as_json
from ...evaluation.runs import Run, runs_of
from .retries import retry_gain

FORMAT = 1
STOP_BELOW = 0.3
_FIGURES = {
    "brier": ("all", "brier", "Brier score"),
    "ece": ("all", "ece", "ECE"),
    "early_auroc": ("early", "auroc", "Early AUROC"),
    "early_auroc_depth_matched": ("early", "auroc_depth_matched", "Early, depth-matched"),
}
_TABLES = {
    "Tasks solved": ("success", "retry_gain"),
    "Calibration": ("brier", "brier_skill", "ece"),
    "Foresight": ("early_auroc", "early_auroc_depth_matched"),
}
_LABELS = {
    "success": "Success",
    "brier_skill": "Brier skill",
    "retry_gain": "Gain from stopping to retry",
} | {key: label for key, (*_, label) in _FIGURES.items()}

Figures = Mapping[str, Mapping[str, Estimate]]  # By arm and then by metric.


@dataclass(frozen=True)
class Ablation:
    arms: Figures
    less_control: Figures  # Each arm's paired difference from the control.
    tasks: int  # How many tasks every run has an outcome for. Only those are compared.
    lost: int  # Lost episodes, over all the runs.

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT, **as_json(self)}

    def sections(self) -> list[Section]:
        [against] = self.arms.keys() - self.less_control.keys()
        note = f"{self.tasks:,} tasks, {self.lost:,} episodes lost. Intervals resample tasks and seeds."
        return [
            Section(
                f"{topic}: {view}",
                [_LABELS[key] for key in keys],
                {arm: [row[key] for key in keys] for arm, row in table.items()},
                note * (topic == "Foresight"),
            )
            for view, table in (
                ("the mean over seeds", self.arms),
                (f"less the {against}, paired", self.less_control),
            )
            for topic, keys in _TABLES.items()
        ]


def compare_arms(
    arms: Mapping[str, Sequence[Path]],
    stop_below: float = STOP_BELOW,
    resamples: int = 1000,
    against: str = "control",
) -> Ablation:
    """Each arm has its runs in order of seed, and is compared with the arm named `against`."""
    runs = {
        arm: [runs_of(read_log(path), arm, True, resamples, 0)[0] for path in paths]
        for arm, paths in arms.items()
    }
    every = [run for each in runs.values() for run in each]
    shared = reduce(
        lambda ids, run: ids.filter(ids.is_in(run.log.task_ids.implode())), every, every[0].log.task_ids
    )
    # The same seeds are drawn for each arm, as they shared tasks and random numbers. Draw 0 is the data as it is.
    seeds = len(runs[against])
    weights = np.random.default_rng(0).multinomial(seeds, [1 / seeds] * seeds, 1 + resamples) / seeds
    weights[0] = 1 / seeds

    def over_seeds(measures: Sequence[Measure]) -> Measure:
        if reasons := [measure for measure in measures if isinstance(measure, str)]:
            return reasons[0]
        draws = np.column_stack(measures)
        return (draws * weights[: len(draws)]).sum(axis=1) if len(measures) > 1 else draws[:, 0]

    measured = {}
    for arm, each in runs.items():
        figures = [_figures(run.on_tasks(shared), stop_below) for run in each]
        measured[arm] = {key: over_seeds([seed[key] for seed in figures]) for key in figures[0]}
    return Ablation(
        arms={
            arm: {key: Estimate.of(measure) for key, measure in row.items()} for arm, row in measured.items()
        },
        less_control={
            arm: {
                key: Estimate.of(difference(measure, measured[against][key])) for key, measure in row.items()
            }
            for arm, row in measured.items()
            if arm != against
        },
        tasks=len(shared),
        lost=sum(run.lost for run in every),
    )


def _figures(run: Run, stop_below: float) -> dict[str, Measure]:
    figures: dict[str, Measure] = dict.fromkeys([*_FIGURES, "brier_skill"], "no confidence could be read")
    if stated := run.scores.get("stated"):
        figures |= {key: stated[window][metric] for key, (window, metric, _) in _FIGURES.items()}
        brier, constant = figures["brier"], run.baselines_beside("stated")["constant"]["all"]["brier"]
        if not isinstance(brier, str) and not isinstance(constant, str):
            figures["brier_skill"] = 1 - brier / np.where(constant > 0, constant, np.nan)
    episodes, task_ids = read_episodes(run.log.source.path), run.log.task_ids.to_list()
    figures["retry_gain"] = retry_gain(episodes, task_ids, run.steps.tasks, stop_below)
    return {"success": run.success_draws, **figures}
