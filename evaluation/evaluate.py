"""From files of episodes to the protocol's figures, verdicts and paired differences."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path

from ..common.errors import InputError
from ..common.outputs import check_output
from ..common.sources import AnyPath
from ..episodes.logs.log import Log
from ..episodes.read import read_log
from .choosing import choosing
from .comparison import RunAndScore, less_depth, paired_difference, pairs_to_compare
from .protocol import estimates
from .report.section import Section
from .result import Evaluation, RunResult
from .runs import Run, file_labels, runs_of
from .verdict import verdict

MAX_ESTIMATORS = 500  # Each costs about a twentieth of a second, however small its file is.


def evaluate(
    *paths: AnyPath,
    by: str | None = None,
    columns: Mapping[str, str] | None = None,
    outcomes: AnyPath | Sequence[AnyPath] | None = None,
    scores: Sequence[str] = (),
    report: AnyPath | None = None,
    resamples: int = 1000,
    seed: int = 0,
    sections: Callable[[Evaluation], Sequence[Section]] | None = None,
) -> Evaluation:
    """Judge every score in some files of episodes.

    Args:
        *paths: Episode files, tables, chat logs or runs' folders. Later ones are compared with earlier ones.
        by: A column or key. Each of its values is judged as a run of its own.
        columns: The file's names for ours, such as `{"success": "won"}`.
        outcomes: A second file for each path, whose outcomes are joined on by id.
        scores: Further columns of a table to judge as scores.
        report: An HTML file to write. It replaces nothing but an earlier report that nobody has changed.
        resamples: How many bootstrap resamples of the tasks lie behind each interval.
        seed: Seeds the bootstrap.
        sections: A function that makes further tables for the report from the result.
    """
    if not paths:
        raise InputError("There is nothing to evaluate. Name a file of episodes or a run folder.")
    inputs = [Path(path) for path in paths]
    if report is not None:
        check_output(report, "report")
    labels = file_labels(inputs)
    logs = [
        read_log(path, by=by, columns=columns, scores=scores, outcomes=joined)
        for path, joined in zip(inputs, _outcomes_for_each(inputs, outcomes), strict=True)
    ]
    runs = [
        run
        for log, label in zip(logs, labels, strict=True)
        for run in runs_of(log, label, len(logs) == 1, resamples, seed)
    ]
    named = _named(runs, grouped=by is not None)
    if len(named) > MAX_ESTIMATORS:
        raise InputError(
            f"That is {len(named):,} scores over all runs, and the limit is {MAX_ESTIMATORS}. Judge fewer at a time."
        )
    scored = {name: (run, score) for name, (run, score) in named.items() if score is not None}
    notes = [
        f"{label}: {note}" if len(logs) > 1 else note
        for log, label in zip(logs, labels, strict=True)
        for note in _notes(log)
    ]
    pairs, every_pair = pairs_to_compare(named)
    if not every_pair:
        notes.append(
            "There are too many pairs to compare them all, so each is compared with the first of its kind."
        )
    result = Evaluation(
        estimators={name: estimates(run.scores[score]) for name, (run, score) in scored.items()},
        verdicts={name: verdict(run, score) for name, (run, score) in scored.items()},
        runs={run.label: _result(run, scored, columns) for run in runs},
        differences=tuple(paired_difference(reference, name, named) for reference, name in pairs),
        notes=tuple(notes),
        resamples=resamples,
        seed=seed,
    )
    if report is not None:
        # Importing matplotlib takes longer than judging a small file.
        from .report.page import write_report

        write_report(Path(report), result, runs, columns, sections(result) if sections else ())
    return result


def _outcomes_for_each(
    inputs: Sequence[Path], outcomes: AnyPath | Sequence[AnyPath] | None
) -> Sequence[AnyPath | None]:
    """Two agents' logs share their ids, so one file for both would give one agent the other's outcomes."""
    files = [outcomes] if isinstance(outcomes, str | PathLike) else list(outcomes or ())
    if files and len(files) != len(inputs):
        raise InputError(
            f"Give --outcomes once for each input, in the same order. That is {len(inputs)} in all, not {len(files)}."
        )
    return files or [None] * len(inputs)


def _named(runs: Sequence[Run], grouped: bool) -> dict[str, RunAndScore]:
    """Each estimator under the shortest name that tells it from the rest."""
    one_score = len({score for run in runs for score in run.log.kinds}) == 1

    def name(run: Run, score: str | None) -> str:
        if score is not None and len(runs) == 1 and not grouped:
            return score
        return run.label if one_score or score is None else f"{run.label}/{score}"

    return {name(run, score): (run, score) for run in runs for score in run.log.kinds or [None]}


def _result(run: Run, scored: Mapping[str, tuple[Run, str]], columns: Mapping[str, str] | None) -> RunResult:
    log = run.log
    estimators = {name: score for name, (its_run, score) in scored.items() if its_run is run}
    own_baselines = {
        name: {baseline: estimates(windows) for baseline, windows in run.baselines_beside(score).items()}
        for name, score in estimators.items()
        if run.needs_own_baselines(score)
    }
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
        own_baselines=own_baselines,
        crashed=int(log.rows["crashed"].gather(log.starts).sum()),
        prompts_cut=int(log.rows["prompt_cut"].sum()),
        replies_cut=int(log.rows["reply_cut"].sum()),
        success_if_lost_failed=int(log.success[log.starts].sum()) / (len(log.starts) + run.lost),
        less_depth={name: less_depth(run, score) for name, score in estimators.items()},
        choosing=choosing(run, run.main_score, columns) if run.main_score else None,
    )


def _notes(log: Log) -> Iterator[str]:
    yield from log.notes
    if len(log.lost):
        yield f"Left out as lost (broken off, or with no step): {len(log.lost):,} of the episodes."
    if withheld := int(log.withheld[log.starts].sum()):
        yield (
            f"Left out as withheld by a gate: {withheld:,} of the episodes. "
            "The figures describe only what the gate let through."
        )
    if not log.kinds:
        yield "No confidence is stated, so there are only the success rate and the depth lines."
