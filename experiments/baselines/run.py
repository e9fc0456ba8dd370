"""Every estimator on one policy's episodes: fitted, chosen and judged on three different sets of tasks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import numpy as np

from ...common.errors import InputError
from ...common.outputs import check_output, writing_output
from ...config.loading import Overrides, load_settings
from ...config.run_folder import RunFolder
from ...config.runs import LoadedRun, open_run
from ...episodes.jsonl import write_episodes
from ...episodes.records import ScoreKind
from ...estimators.base import Estimator
from ...estimators.bertscore import load_encoder
from ...estimators.probe import Probe
from ...estimators.store import save_estimator
from ...estimators.suite import fit_suite
from ...evaluation.evaluate import evaluate
from ...evaluation.metrics import auroc
from ...evaluation.report.section import Section
from ...evaluation.result import Evaluation, as_json
from ...rollouts.recording import check_episode_name
from ...rollouts.scorer import field_scores, score_kinds
from ..tool_calls.baselines import CallBaselines, CallFigures
from ..tool_calls.labelled import tools_env
from .analysis import Fitting, estimator_table
from .recorded import Recorded, record_split

_FITTING_SHARE = 0.7  # of the validation tasks that are played; the rest choose
_SCORED, _REPORT, _ESTIMATORS = "file of scored episodes", "report", "folder of estimators"
_CURVES = ("probe", "mice-logistic", "mice-forest", "logprob-platt")


@dataclass(frozen=True)
class Baselines:
    evaluation: Evaluation
    fitting: Fitting
    report: Path
    estimators: Path  # the folder of fitted estimators
    calls: CallFigures | None = None  # where the actions are tool calls

    def to_json(self) -> dict[str, Any]:
        return self.evaluation.to_json() | as_json(self.fitting) | as_json(self.calls or {})

    def sections(self) -> list[Section]:
        return _sections(self.evaluation, self.fitting, self.calls)


def baselines(
    source: str | Path,
    out: str | Path,
    overrides: Overrides | None = None,
    *,
    learning_curves: bool = False,
    on_checkpoint: str | Path | None = None,
    on_env: str | Path | None = None,
    leave_one_api_out: bool = False,
) -> Baselines:
    """Fit every estimator on a run's validation tasks, and judge them all on its test episodes.

    Args:
        source: A run, a checkpoint, or a preset for its untrained model.
        out: The file for the test episodes with every score. The report and the estimators go beside it.
        overrides: Settings to change, by their dotted names.
        learning_curves: Also fit on an eighth, a quarter and half of the fitting tasks.
        on_checkpoint: Judge on this run's or checkpoint's policy, to measure transfer.
        on_env: Judge in the environment of this preset or settings file, to measure transfer.
        leave_one_api_out: On tool calls, also judge MICE on APIs that it was not fitted on.
    """
    out, overrides = Path(out), dict(overrides or {})
    report, folder = out.with_suffix(".html"), out.with_suffix(".estimators")
    run = open_run(source, overrides)
    target = open_run(on_checkpoint, overrides) if on_checkpoint else run
    if on_env:
        target = LoadedRun(target.settings.model_copy(update={"env": load_settings(on_env).env}))
    settings = run.settings.baselines
    check_episode_name(out)
    for path, kind in ((out, _SCORED), (report, _REPORT), (folder, _ESTIMATORS)):
        check_output(path, kind)
    if target.settings.model.name != run.settings.model.name:
        raise InputError(f"{on_checkpoint} is of another base model, whose states an estimator can't read.")
    if leave_one_api_out:
        for each in (run, target):
            tools_env(each.settings, "test")  # This refuses any other environment.
    load_encoder(settings.encoder)
    as_trained = target is run and all(key.startswith(("compute.", "baselines.")) for key in overrides)
    tested = RunFolder(source).after if as_trained and run.settings.test.split == "test" else None

    out.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".signals-", dir=out.parent) as scratch:
        seen = record_split(run, "validation", settings.tasks, settings.attempts, Path(scratch))
        # Shuffled, since a split's tasks often come sorted by kind.
        tasks = np.random.default_rng(run.settings.seed).permutation(np.unique(seen.task_ids)).tolist()
        cut = round(_FITTING_SHARE * len(tasks))

        @cache
        def fitted_on(count: int) -> list[Estimator]:
            return fit_suite(seen.of(tasks[:count]), seen.of(tasks[cut:]), settings.encoder, settings.trees)

        suite = fitted_on(cut)  # first, since it refuses episodes that all ended alike
        test = target.settings.test
        judged = record_split(target, "test", test.tasks, test.attempts, Path(scratch), tested)
        calls = None
        if seen.offers_tools and judged.offers_tools:
            calls = CallBaselines(run.settings, target.settings, seen, judged, tasks[:cut], tasks[cut:])
        estimators = [
            replace(each, provenance=seen.provenance, tasks=tuple(tasks))
            for each in (*suite, *(calls.fit() if calls else ()))
        ]
        scores, costs = _score(estimators, judged)
        if calls and leave_one_api_out:
            scores |= calls.on_new_apis()
        fields = field_scores(estimators, judged.steps)
        figures = calls.figures(estimators, scores) if calls else None
        counts = sorted({cut // part for part in (8, 4, 2, 1)}) if learning_curves else []
        suites = {count: fitted_on(count) for count in counts if len(set(seen.of(tasks[:count])[1])) == 2}
        curves = _learning_curves(suites, judged)

    with writing_output(folder, _ESTIMATORS) as draft:
        for estimator in estimators:
            save_estimator(estimator, draft / f"{estimator.name}.safetensors")
    kinds = dict.fromkeys(scores, ScoreKind()) | score_kinds(estimators)
    with writing_output(out, _SCORED) as draft:
        write_episodes(draft, judged.scored(scores, kinds, fields))
    probe = next(estimator for estimator in estimators if isinstance(estimator, Probe))
    playing = 1000 * judged.seconds["play"] / len(judged.steps)
    fitting = Fitting(costs, playing, probe.layer, probe.auroc_by_layer, curves)
    with writing_output(report, _REPORT) as draft:
        evaluation = evaluate(out, report=draft, sections=lambda result: _sections(result, fitting, figures))
    return Baselines(evaluation, fitting, report, folder, figures)


def _sections(evaluation: Evaluation, fitting: Fitting, calls: CallFigures | None) -> list[Section]:
    return [estimator_table(evaluation, fitting), *(calls.sections() if calls else ())]


def _score(
    estimators: Sequence[Estimator], judged: Recorded
) -> tuple[dict[str, list[float | None]], dict[str, float]]:
    """Each estimator's scores, and its milliseconds a step."""
    scores, costs = {}, {}
    for estimator in estimators:
        began = perf_counter()
        scores[estimator.name] = estimator.scores(judged.steps)
        seconds = perf_counter() - began + sum(judged.seconds[kind] for kind in estimator.needs)
        costs[estimator.name] = 1000 * seconds / len(judged.steps)
    return scores, costs


def _learning_curves(
    suites: Mapping[int, Sequence[Estimator]], judged: Recorded
) -> dict[str, list[tuple[int, float]]]:
    curves: dict[str, list[tuple[int, float]]] = {}
    for count, suite in suites.items():
        for estimator in (each for each in suite if each.name in _CURVES):
            score = auroc(estimator.decision_function(judged.steps), judged.success)
            if not np.isnan(score):  # the test episodes all ended alike
                curves.setdefault(estimator.name, []).append((count, score))
    return curves
