"""Checking a gate in use: has the data moved, what does the gate separate, and which episodes to read."""

import csv
from collections.abc import Mapping
from dataclasses import astuple, dataclass, fields
from math import hypot
from typing import Any

import numpy as np

from ..common.errors import InputError
from ..common.outputs import check_output, writing_output
from ..common.sources import AnyPath
from ..evaluation.protocol import Steps, depth_matched_auroc
from ..evaluation.ranking import levels_of
from ..evaluation.report.transcripts import Transcript, transcripts
from ..evaluation.resampling import Bools, Estimate, ratio, totals
from ..evaluation.result import FORMAT, as_json
from ..evaluation.verdict import MIN_MIXED_TASKS, MIN_OUTCOMES, Finding
from ..evaluation.windows import WINDOWS
from .apply import checked_replay
from .gate import Gate
from .replay import UNKNOWN, GateReplay
from .savings import Savings, savings_of


@dataclass(frozen=True)
class Drift:
    fitted: Estimate
    now: Estimate
    moved: bool  # They differ by more than the two intervals allow.


@dataclass(frozen=True)
class Separation:
    """How much more often passed episodes succeed than withheld ones."""

    overall: Estimate
    within_task: Estimate  # It is taken over the tasks with attempts on both sides.
    tasks_on_both_sides: int
    auroc_depth_matched: Estimate  # If this is 0.5, long episodes just get more chances to dip.
    right_from_wrong: Finding
    text: str


@dataclass(frozen=True)
class SampledEpisode:
    side: str  # passed or withheld
    task_id: str
    attempt: str
    line: int
    success: bool | None  # None if a live gate stopped it
    step: int  # The step at which it was withheld, or else its last.
    score: float | None
    observation: str
    action: str


@dataclass(frozen=True)
class Audit:
    drift: Mapping[str, Drift]
    promise_broken: bool  # The whole interval of the promised figure is on the wrong side of the promise.
    savings: Savings | None  # Only a gate that stops early has them.
    separation: Separation
    sample: tuple[SampledEpisode, ...]
    notes: tuple[str, ...]

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT, **as_json(self)}


def audit_gate(
    gate: Gate | AnyPath,
    path: AnyPath,
    out: AnyPath | None = None,
    *,
    sample: int = 10,
    columns: Mapping[str, str] | None = None,
    outcomes: AnyPath | None = None,
    seed: int = 0,
) -> Audit:
    """Check a gate in use: whether the data has drifted, what the gate separates, and what to review.

    Args:
        gate: A gate, or the file that holds one.
        path: Episodes of tasks that the gate was not fitted on, in any form that `evaluate` reads.
        out: A CSV file for the sample. It replaces nothing but an earlier sample that nobody has changed.
        sample: How many episodes to draw at random from the passed ones, and from the withheld ones.
        columns: The file's names for ours, such as `{"success": "won"}`.
        outcomes: A second file, whose outcomes are joined on by id.
        seed: Seeds the bootstrap and the sample.
    """
    if sample < 0:
        raise InputError(f"Can't sample {sample} episodes. Choose 0 or more.")
    if out is not None:
        check_output(out, "audit sample")
    gate = gate if isinstance(gate, Gate) else Gate.load(gate)
    replay, notes = checked_replay(gate, path, columns, outcomes, seed)
    now = replay.headline(gate.threshold)
    worst_risk = replay.risk_if_lost_failed(gate.threshold)
    if len(replay.log.lost) or "risk_if_lost_failed" in gate.validation:
        now["risk_if_lost_failed"] = worst_risk
    broken = gate.guarantee is not None and worst_risk.above(gate.guarantee.max_risk)
    if saved := savings_of(gate, replay):
        now["successes_kept"] = saved.rules["gate"].successes_kept
        broken = now["successes_kept"].below(saved.keep_successes)
    fitted = {"risk_if_lost_failed": gate.validation.get("risk")} | gate.validation
    audit = Audit(
        drift={name: _drift(fitted.get(name), estimate) for name, estimate in now.items()},
        promise_broken=broken,
        savings=saved,
        separation=_separation(replay, replay.passed(gate.threshold)),
        sample=_sample(replay, gate, sample, columns),
        notes=notes,
    )
    if out is not None:
        _write_review(out, audit.sample)
    return audit


def _drift(fitted: Estimate | None, now: Estimate) -> Drift:
    fitted = fitted or Estimate.of("the gate doesn't record it")
    lower, upper = sorted((fitted, now), key=lambda estimate: estimate.value or 0)
    if lower.value is None or lower.high is None or upper.value is None or upper.low is None:
        return Drift(fitted, now, moved=False)
    # The two samples are independent, so their margins add in quadrature.
    margin = hypot(lower.high - lower.value, upper.value - upper.low)
    return Drift(fitted, now, moved=upper.value - lower.value > margin + 1e-9)


def _separation(replay: GateReplay, passed: Bools) -> Separation:
    if replay.stopped_live.any():
        unknown = Estimate.of(UNKNOWN)
        text = "What the gate separates can't be told, as it stopped episodes. Run some tasks with no gate."
        return Separation(unknown, unknown, 0, unknown, "can't tell", text)
    sides, success = (passed, ~passed), replay.success
    overall = Estimate.of(np.subtract(*(replay.draws[side].mean(success[side]) for side in sides)))
    gaps = np.subtract(
        *(ratio(totals(replay.task, side & success), totals(replay.task, side)) for side in sides)
    )
    split = ~np.isnan(gaps)
    within = Estimate.of(replay.tasks[split].mean(gaps[split]) if split.any() else "no task is on both sides")
    foresight = _depth_matched(replay)
    finding: Finding = "can't tell"
    if min(len(np.unique(replay.task[side])) for side in sides) < MIN_OUTCOMES:
        text = f"What the gate separates can't be told: that takes {MIN_OUTCOMES} tasks on each side."
    elif split.sum() < MIN_MIXED_TASKS:
        text = (
            f"Passed episodes {'do' if overall.above(0) else 'are not shown to do'} better. Telling right "
            f"from wrong apart from easy from hard takes {MIN_MIXED_TASKS} tasks with attempts on both "
            f"sides, and the data has {split.sum()}. Collect more attempts a task."
        )
    elif within.above(0) and foresight.above(0.5):
        finding, text = "yes", "The gate separates right from wrong: at one task, passed attempts do better."
    elif within.above(0):
        finding = "not shown"
        text = (
            "At one task, passed attempts do better, but their length may be all that it takes: at equal "
            "depth the score doesn't tell them apart. Compare the gate with a plain step limit."
        )
    elif overall.above(0):
        finding, text = "not shown", "The gate separates easy from hard, with no sign of right from wrong."
    else:
        finding, text = "not shown", "There is no sign that passed episodes do better than withheld ones."
    return Separation(overall, within, int(split.sum()), foresight, finding, text)


def _depth_matched(replay: GateReplay) -> Estimate:
    log, score = replay.log, replay.log.score(replay.score)
    rows = ~np.isnan(score) & (log.step < WINDOWS[replay.window])
    if not rows.any():
        return Estimate.of("no step in the window has a score")
    steps = Steps(log.task, log.episode, log.step, log.success, replay.tasks)[rows]
    return Estimate.of(depth_matched_auroc(levels_of(score[rows]), steps))


def _sample(
    replay: GateReplay, gate: Gate, size: int, columns: Mapping[str, str] | None
) -> tuple[SampledEpisode, ...]:
    passed, actions_run = replay.passed(gate.threshold), replay.total(replay.ran(gate.threshold))
    random = np.random.default_rng(replay.seed)
    chosen = np.concatenate([random.permutation(np.flatnonzero(side))[:size] for side in (passed, ~passed)])

    def sampled(episode: int, transcript: Transcript) -> SampledEpisode:
        turn = transcript.steps[-1 if passed[episode] else int(actions_run[episode])]
        return SampledEpisode(
            "passed" if passed[episode] else "withheld",
            transcript.task_id,
            transcript.attempt,
            transcript.line,
            None if replay.stopped_live[episode] else transcript.success,
            turn.step,
            turn.scores[gate.score],
            turn.observation,
            turn.action,
        )

    return tuple(map(sampled, chosen, transcripts(replay.log, chosen, columns)))


def _write_review(path: AnyPath, sample: tuple[SampledEpisode, ...]) -> None:
    def as_text(cell: object) -> object:
        """A spreadsheet runs text that starts like a formula."""
        risky = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{cell}" if risky else cell

    with (
        writing_output(path, "audit sample") as draft,
        draft.open("w", encoding="utf-8-sig", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(field.name for field in fields(SampledEpisode))
        writer.writerows(map(as_text, astuple(each)) for each in sample)
