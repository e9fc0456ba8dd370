"""An evaluation as one HTML file that needs no network and runs no script."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

import numpy as np
from jinja2 import Environment, StrictUndefined

from ...common.outputs import writing_output
from ..protocol import Estimates
from ..resampling import ratio, totals
from ..result import Evaluation
from ..runs import Run
from . import plots
from .benefit_plots import NEEDS, benefit_plot, benefits_of
from .labels import BASELINE_LABELS, LOOKS_AHEAD, METRIC_LABELS, WINDOW_LABELS
from .section import Section
from .summary import all_notes, describe_run
from .training import training_plots
from .transcripts import Transcript, transcripts

EPISODES_SHOWN = 8  # of each outcome
MAX_SCORES_PLOTTED = 30  # Each takes about a second.
MAX_TURNS_SHOWN = 60
MAX_CHARACTERS_SHOWN = 1500


@dataclass(frozen=True)
class ShownEpisode:
    transcript: Transcript
    mean_score: float | None


def write_report(
    path: Path,
    result: Evaluation,
    runs: Sequence[Run],
    columns: Mapping[str, str] | None,
    sections: Sequence[Section],
) -> None:
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = environment.from_string((files(__package__ or "") / "page.html").read_text(encoding="utf-8"))
    scores = [
        (run, score, name)
        for run in runs
        for score, name in zip(run.log.kinds, result.runs[run.label].estimators, strict=True)
    ]
    page = template.render(
        result=result,
        notes=list(all_notes(result)),
        describe_run=describe_run,
        reasons=_reasons,
        plots={
            name: list(_plots(run, score, result, name)) for run, score, name in scores[:MAX_SCORES_PLOTTED]
        },
        benefits={run.label: _benefit_plots(run, result) for run in runs},
        benefits_need=NEEDS,
        curves={run.label: list(training_plots(run.log.source.path)) for run in runs},
        episodes_to_read={run.label: _episodes_to_read(run, columns) for run in runs},
        sections=[(section, list(map(plots.auroc_curves, section.curves))) for section in sections],
        metric_labels=METRIC_LABELS,
        baseline_labels=BASELINE_LABELS,
        window_labels=WINDOW_LABELS,
        looks_ahead=LOOKS_AHEAD,
        max_turns=MAX_TURNS_SHOWN,
        max_characters=MAX_CHARACTERS_SHOWN,
    )
    with writing_output(path, "report") as draft:
        draft.write_text(page, encoding="utf-8")


def _reasons(windows: Estimates) -> list[str]:
    every = (estimate for estimates in windows.values() for estimate in estimates.values())
    return sorted({each.reason for each in every if each.value is None and each.reason})


def _plots(run: Run, score: str, result: Evaluation, name: str) -> Iterator[plots.Plot]:
    values = run.log.score(score)
    scored = ~np.isnan(values)
    if not scored.any():
        return
    values, steps, windows = values[scored], run.steps[scored], result.estimators[name]
    baselines = result.runs[run.label].own_baselines.get(name, result.runs[run.label].baselines)
    if len(run.log.rows) > len(run.log.task_ids) and windows["all"]["auroc"].value is not None:
        yield plots.ladder(windows, baselines)
    if windows["all"]["ece"].value is not None:
        yield plots.reliability(values, steps)
    yield plots.risk_coverage(values, steps)
    if steps.step.any():
        yield plots.over_steps(values, steps)


def _benefit_plots(run: Run, result: Evaluation) -> dict[str, plots.Plot] | None:
    if run.main_score is None:
        return None
    found = benefits_of(run, run.main_score, result.runs[run.label].choosing)
    return {use: benefit_plot(use, benefit, run) for use, benefit in found.items()}


def _episodes_to_read(run: Run, columns: Mapping[str, str] | None) -> list[ShownEpisode]:
    """The failures with the highest mean of the first score, then the successes with the lowest."""
    log = run.log
    score = log.score(next(iter(log.kinds))) if log.kinds else np.full(len(log.rows), np.nan)
    means = ratio(totals(log.episode, np.nan_to_num(score)), totals(log.episode, ~np.isnan(score)))
    success = log.success[log.starts]
    order = np.argsort(np.where(success, means, -means), kind="stable")
    chosen = np.concatenate([order[success[order] == outcome][:EPISODES_SHOWN] for outcome in (False, True)])
    return [
        ShownEpisode(transcript, None if np.isnan(mean) else float(mean))
        for transcript, mean in zip(transcripts(log, chosen, columns), means[chosen], strict=True)
    ]
