"""Every estimator on one policy's episodes: fitted, chosen and judged on three different sets of tasks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import numpy as np

from ..episodes.errors import InputError
from ..episodes.jsonl import read_episodes, write_episodes
from ..episodes.records import Episode, LostEpisode
from ..episodes.signals import KINDS, Signals, read_signals
from ..estimators.base import Estimator, Labelled
from ..estimators.bertscore import load_encoder, with_similarities
from ..estimators.probe import Probe
from ..estimators.store import save_estimator
from ..estimators.suite import fit_suite
from ..evaluation.estimator_table import Fitting, estimator_table
from ..evaluation.evaluate import evaluate
from ..evaluation.metrics import auroc
from ..evaluation.result import Evaluation, as_json
from ..evaluation.section import Section
from ..policy.recorder import Recorder
from .arena import Arena
from .configure import Overrides, load_settings
from .play import games_for, play
from .progress import progress
from .ranks import Ranks
from .replay import count_replayable, replay_file
from .rollout import record, refuse_existing, signals_of
from .run_folder import RunFolder
from .scorer import score_kinds
from .seeds import judged_tasks
from .serving import load_policy, prepare_tasks
from .source import Source, open_source

_FITTING_SHARE = 0.7  # of the validation tasks that are played; the rest choose
_CURVES = ("probe", "mice-logistic", "mice-forest", "logprob-platt", "stack")


@dataclass(frozen=True)
class Baselines:
    evaluation: Evaluation
    fitting: Fitting
    report: Path
    estimators: Path  # the folder of fitted estimators

    def to_json(self) -> dict[str, Any]:
        return self.evaluation.to_json() | as_json(self.fitting)

    def sections(self) -> list[Section]:
        return [estimator_table(self.evaluation, self.fitting)]


@dataclass(frozen=True)
class _Recorded:
    """Episodes with their steps' signals, and what each kind of signal cost."""

    episodes: list[Episode | LostEpisode]
    signals: dict[tuple[str, int], list[Signals]]
    seconds: dict[str, float]

    @property
    def task_ids(self) -> list[str]:
        return list(dict.fromkeys(task_id for task_id, _ in self.signals))

    def of(self, task_ids: Sequence[str]) -> Labelled:
        wanted = set(task_ids)
        played = [e for e in self.episodes if isinstance(e, Episode) and e.task_id in wanted]
        steps = [step for episode in played for step in self.signals[episode.task_id, episode.attempt]]
        return steps, np.array([episode.success for episode in played for _ in episode.steps], dtype=bool)


def baselines(
    run: str | Path,
    out: str | Path,
    overrides: Overrides | None = None,
    *,
    learning_curves: bool = False,
    on_checkpoint: str | Path | None = None,
    on_env: str | Path | None = None,
) -> Baselines:
    """Write the test episodes to `out` with every estimator's score, and beside it a report and the estimators.

    To measure transfer, they are judged `on_checkpoint`'s policy, or in the environment of the preset `on_env`.
    """
    out, overrides = Path(out), dict(overrides or {})
    report, folder = out.with_suffix(".html"), out.with_suffix(".estimators")
    source = open_source(run, overrides)
    target = open_source(on_checkpoint, overrides) if on_checkpoint else source
    if on_env:
        target = Source(target.settings.model_copy(update={"env": load_settings(on_env).env}))
    settings = source.settings.baselines
    refuse_existing(out, report, folder)
    if target.settings.model.name != source.settings.model.name:
        raise InputError(f"{on_checkpoint} is of another base model, whose states an estimator can't read.")
    load_encoder(settings.encoder)
    as_trained = target is source and all(key.startswith(("compute.", "baselines.")) for key in overrides)
    tested = RunFolder(run).after if as_trained and source.settings.test.split == "test" else None

    out.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".signals-", dir=out.parent) as scratch:
        seen = _record(source, "validation", settings.tasks, settings.attempts, Path(scratch))
        test = target.settings.test
        judged = _record(target, "test", test.tasks, test.attempts, Path(scratch), tested)
        # Interleaved, since a split's tasks often come sorted by kind.
        tasks = np.random.default_rng(source.settings.seed).permutation(seen.task_ids).tolist()
        cut = round(_FITTING_SHARE * len(tasks))
        fitting, choosing = tasks[:cut], seen.of(tasks[cut:])
        estimators = fit_suite(seen.of(fitting), choosing, settings.encoder, settings.trees)
        steps, success = judged.of(judged.task_ids)

        scores, costs = {}, {}
        provenance = next(e.provenance for e in seen.episodes if isinstance(e, Episode))
        for estimator in estimators:
            began = perf_counter()
            scores[estimator.name] = estimator.scores(steps)
            seconds = perf_counter() - began + sum(judged.seconds[kind] for kind in estimator.needs)
            costs[estimator.name] = 1000 * seconds / len(steps)
            save_estimator(
                replace(estimator, provenance=provenance, tasks=tuple(tasks)),
                folder / f"{estimator.name}.safetensors",
            )
        write_episodes(out, _scored(judged.episodes, scores, estimators))

        curves: dict[str, list[tuple[int, float]]] = {}
        for size in sorted({len(fitting) // part for part in (8, 4, 2, 1)}) if learning_curves else ():
            part = seen.of(fitting[:size])
            if len(set(np.asarray(part[1]).tolist())) == 2:
                for each in (
                    estimators if size == cut else fit_suite(part, choosing, settings.encoder, settings.trees)
                ):
                    if each.name in _CURVES:
                        curves.setdefault(each.name, []).append((size, _auroc(each, steps, success)))

    probe = next(estimator for estimator in estimators if isinstance(estimator, Probe))
    found = Fitting(
        costs, 1000 * judged.seconds["play"] / len(steps), probe.layer, probe.auroc_by_layer, curves
    )
    evaluation = evaluate(out, report=report, sections=lambda result: [estimator_table(result, found)])
    return Baselines(evaluation, found, report, folder)


def _record(
    source: Source, name: str, tasks: int, attempts: int, scratch: Path, played: Path | None = None
) -> _Recorded:
    """Play a split with every signal on, or replay the episodes that were `played` on it already."""
    settings, path, ranks = source.settings, scratch / f"{name}.jsonl", Ranks()
    with Arena(settings.env, settings.compute) as arena:
        split = arena.split(name)
        policy = load_policy(settings, split, ranks, prompt=source.prompt)
        depth = len(policy.network.layers)
        layers = np.unique(
            np.linspace(0, depth - 1, settings.baselines.layers + 1)[1:].round().astype(int)
        ).tolist()
        recorder = Recorder(policy, KINDS, layers)
        if played and played.is_file():
            total = count_replayable(played, policy.provenance())
            results = replay_file(recorder, arena, split, played, settings.seed)
        else:
            chosen = judged_tasks(split.task_ids, settings.seed, tasks)
            prepare_tasks(arena, split, [task_id for task_id, _ in chosen], ranks)
            total = len(chosen) * attempts
            results = play(recorder, arena, split, games_for(split, chosen, attempts), attempts)
        began = perf_counter()
        record(progress(results, name, total), path, {}, with_signals=True)
        seconds = {kind: float(recorder.seconds[kind]) for kind in KINDS}
        seconds["play"] = perf_counter() - began - sum(seconds.values())

    signals, began = read_signals(signals_of(path)), perf_counter()
    if not signals:
        raise InputError(
            f"Every episode of the {name} split was lost. The first: {next(read_episodes(path))}"
        )
    encoded = iter(
        with_similarities(
            [step for steps in signals.values() for step in steps if step], settings.baselines.encoder
        )
    )
    seconds["lens"] += perf_counter() - began
    return _Recorded(
        list(read_episodes(path)),
        {key: [next(encoded) for _ in steps] for key, steps in signals.items()},
        seconds,
    )


def _scored(
    episodes: Sequence[Episode | LostEpisode],
    scores: dict[str, list[float | None]],
    estimators: Sequence[Estimator],
) -> Iterator[Episode | LostEpisode]:
    rows = (dict(zip(scores, values, strict=True)) for values in zip(*scores.values(), strict=True))
    for episode in episodes:
        if isinstance(episode, Episode):
            steps = tuple(replace(step, scores=next(rows)) for step in episode.steps)
            episode = replace(episode, steps=steps, score_kinds=score_kinds(estimators))
        yield episode


def _auroc(estimator: Estimator, steps: Sequence[Signals], success: Any) -> float:
    values = estimator.decision_function(steps)
    return auroc(values[~np.isnan(values)], success[~np.isnan(values)])
