"""From files of episodes to the protocol's figures, verdicts and paired differences."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from ..common.errors import InputError
from ..episodes.log import Log
from ..episodes.read import AnyPath, episode_file, read_log
from ..episodes.source import refuse_to_overwrite
from .comparison import differences
from .protocol import estimates
from .report.section import Section
from .result import Evaluation, RunResult
from .runs import Run, file_labels, runs_of
from .verdict import verdict


def evaluate(
    *paths: AnyPath,
    by: str | None = None,
    columns: Mapping[str, str] | None = None,
    scores: Sequence[str] = (),
    report: AnyPath | None = None,
    resamples: int = 1000,
    seed: int = 0,
    sections: Callable[[Evaluation], Sequence[Section]] | None = None,
) -> Evaluation:
    """Judge every score in some files or run folders, and write an HTML `report` if one is named.

    `by` splits each file on a column, `columns` maps our names to the file's (`{"success": "correct"}`),
    and `scores` names a table's other estimators. `sections` makes further tables for the report.
    """
    if not paths:
        raise InputError("There is nothing to evaluate. Name a file of episodes or a run folder.")
    inputs = [Path(path) for path in paths]
    if report is not None:
        refuse_to_overwrite(Path(report), *map(episode_file, inputs))
    labels = file_labels(inputs)
    logs = [read_log(path, by=by, columns=columns, scores=scores) for path in inputs]
    runs = [
        run
        for log, label in zip(logs, labels, strict=True)
        for run in runs_of(log, label, len(logs) == 1, resamples, seed)
    ]
    named = _named(runs, grouped=by is not None)
    scored = {name: (run, score) for name, (run, score) in named.items() if score is not None}
    result = Evaluation(
        estimators={name: estimates(run.scores[score]) for name, (run, score) in scored.items()},
        verdicts={name: verdict(run, score) for name, (run, score) in scored.items()},
        runs={run.label: _result(run, [n for n in scored if scored[n][0] is run]) for run in runs},
        differences=tuple(differences(named)),
        notes=tuple(
            f"{label}: {note}" if len(logs) > 1 else note
            for log, label in zip(logs, labels, strict=True)
            for note in _notes(log)
        ),
        resamples=resamples,
        seed=seed,
    )
    if report is not None:
        from .report.page import write_report  # matplotlib takes longer to import than a small file to judge

        write_report(Path(report), result, runs, columns, sections(result) if sections else ())
    return result


def _named(runs: Sequence[Run], grouped: bool) -> dict[str, tuple[Run, str | None]]:
    """Each estimator under the shortest name that tells it from the rest."""
    one_score = len({score for run in runs for score in run.log.kinds}) == 1

    def name(run: Run, score: str | None) -> str:
        if score is not None and len(runs) == 1 and not grouped:
            return score
        return run.label if one_score or score is None else f"{run.label}/{score}"

    return {name(run, score): (run, score) for run in runs for score in run.log.kinds or [None]}


def _result(run: Run, estimators: Sequence[str]) -> RunResult:
    log = run.log
    return RunResult(
        path=str(log.source.path),
        estimators=tuple(estimators),
        tasks=len(log.task_ids),
        episodes=len(log.starts),
        steps=len(log.rows),
        lost=run.lost,
        withheld=run.withheld,
        success_rate=run.success_rate,
        baselines={name: estimates(windows) for name, windows in run.baselines.items()},
    )


def _notes(log: Log) -> Iterator[str]:
    yield from log.notes
    if log.lost:
        yield log.lost_note
    if withheld := int(log.withheld[log.starts].sum()):
        yield (
            f"Left out as withheld by a gate: {withheld:,} of the episodes. "
            "The figures describe only what the gate let through."
        )
    if not log.kinds:
        yield "No confidence is stated, so there are only the success rate and the depth lines."
