"""Checking a gate in use: has the data moved, what does the gate separate, and which episodes to read."""

import csv
from collections.abc import Mapping
from dataclasses import astuple, dataclass, fields
from math import hypot
from pathlib import Path
from typing import Any

import numpy as np

from ..common.atomic import atomically
from ..common.errors import InputError
from ..episodes.read import AnyPath, episode_file
from ..episodes.source import refuse_to_overwrite
from ..evaluation.protocol import Steps, depth_matched_auroc
from ..evaluation.ranking import levels_of
from ..evaluation.report.transcripts import Transcript, transcripts
from ..evaluation.resampling import Bools, Estimate, ratio, totals
from ..evaluation.result import FORMAT, as_json
from ..evaluation.verdict import MIN_MIXED_TASKS, MIN_OUTCOMES, Finding
from ..evaluation.windows import WINDOWS
from .apply import checked_replay
from .gate import Gate
from .replay import UNKNOWN, Replay


@dataclass(frozen=True)
class Drift:
    fitted: Estimate
    now: Estimate
    moved: bool  # by more than the two intervals allow


@dataclass(frozen=True)
class Separation:
    """How much more often passed episodes succeed than withheld ones."""

    overall: Estimate
    within_task: Estimate  # over the tasks with attempts on both sides
    tasks_on_both_sides: int
    auroc_depth_matched: Estimate  # of the score; at 0.5, long episodes just get more chances to dip
    right_from_wrong: Finding
    text: str


@dataclass(frozen=True)
class Sampled:
    side: str  # passed or withheld
    task_id: str
    attempt: str
    line: int
    success: bool | None  # None if a live gate stopped it
    step: int  # at which it was withheld, or its last
    score: float | None
    observation: str
    action: str


@dataclass(frozen=True)
class Audit:
    drift: Mapping[str, Drift]
    promise_broken: bool  # the risk's whole interval is above the gate's maximum
    separation: Separation
    sample: tuple[Sampled, ...]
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
    seed: int = 0,
) -> Audit:
    """Draws up to `sample` episodes from each side at random. `out` names a CSV to write them to."""
    if sample < 0:
        raise InputError(f"Can't sample {sample} episodes. Choose 0 or more.")
    if out is not None:
        gate_file = () if isinstance(gate, Gate) else (Path(gate),)
        refuse_to_overwrite(Path(out), episode_file(Path(path)), *gate_file)
    gate = gate if isinstance(gate, Gate) else Gate.load(gate)
    replay, notes = checked_replay(gate, path, columns, seed)
    now = replay.headline(gate.threshold)
    audit = Audit(
        drift={name: _drift(gate.validation.get(name), estimate) for name, estimate in now.items()},
        promise_broken=gate.guarantee is not None and now["risk"].above(gate.guarantee.max_risk),
        separation=_separation(replay, replay.passed(gate.threshold)),
        sample=_sample(replay, gate, sample, columns),
        notes=notes,
    )
    if out is not None:
        _write_review(Path(out), audit.sample)
    return audit


def _drift(fitted: Estimate | None, now: Estimate) -> Drift:
    fitted = fitted or Estimate.of("the gate doesn't record it")
    lower, upper = sorted((fitted, now), key=lambda estimate: estimate.value or 0)
    if lower.value is None or lower.high is None or upper.value is None or upper.low is None:
        return Drift(fitted, now, moved=False)
    # The two samples are independent, so their margins add in quadrature.
    margin = hypot(lower.high - lower.value, upper.value - upper.low)
    return Drift(fitted, now, moved=upper.value - lower.value > margin + 1e-9)


def _separation(replay: Replay, passed: Bools) -> Separation:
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


def _depth_matched(replay: Replay) -> Estimate:
    log, score = replay.log, replay.log.score(replay.score)
    rows = ~np.isnan(score) & (log.step < WINDOWS[replay.window])
    if not rows.any():
        return Estimate.of("no step in the window has a score")
    steps = Steps(log.task, log.episode, log.step, log.success, replay.tasks)[rows]
    return Estimate.of(depth_matched_auroc(levels_of(score[rows]), steps))


def _sample(replay: Replay, gate: Gate, size: int, columns: Mapping[str, str] | None) -> tuple[Sampled, ...]:
    passed, actions_run = replay.passed(gate.threshold), replay.total(replay.ran(gate.threshold))
    random = np.random.default_rng(replay.seed)
    chosen = np.concatenate([random.permutation(np.flatnonzero(side))[:size] for side in (passed, ~passed)])

    def sampled(episode: int, transcript: Transcript) -> Sampled:
        turn = transcript.turns[-1 if passed[episode] else int(actions_run[episode])]
        return Sampled(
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


def _write_review(path: Path, sample: tuple[Sampled, ...]) -> None:
    def as_text(cell: object) -> object:
        """A spreadsheet runs text that starts like a formula."""
        risky = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{cell}" if risky else cell

    with atomically(path) as draft, draft.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(field.name for field in fields(Sampled))
        writer.writerows(map(as_text, astuple(each)) for each in sample)
