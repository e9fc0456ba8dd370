"""Judging a gate on episodes that it was not fitted on."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..common.sources import AnyPath
from ..evaluation.resampling import Estimate
from ..evaluation.result import FORMAT, as_json
from .fit import read_scored
from .gate import Costs, Gate, Threshold
from .replay import UNKNOWN, GateReplay
from .savings import Savings, savings_of

COSTS = ("gate", "always_act", "never_act", "saved_on_always", "saved_on_never")


@dataclass(frozen=True)
class Applied:
    threshold: Threshold
    episodes: int
    lost: int
    passed: int
    failures_let_through: int
    handoffs: int
    handoffs_by_step: Mapping[str, int]
    steps: int
    steps_saved: int  # Recorded actions that would not have run.
    coverage: Estimate
    risk: Estimate  # The share of passed episodes that fail.
    risk_if_lost_failed: Estimate  # The same, if every lost episode had been let through and had failed.
    risk_with_no_gate: Estimate
    cost: Mapping[str, Estimate]  # The mean for an episode.
    savings: Savings | None  # Only a gate that stops early has them.
    notes: tuple[str, ...]

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT, **as_json(self)}


def apply_gate(
    gate: Gate | AnyPath,
    path: AnyPath,
    *,
    error_cost: float | None = None,
    handoff_cost: float | None = None,
    step_cost: float | None = None,
    columns: Mapping[str, str] | None = None,
    outcomes: AnyPath | None = None,
    seed: int = 0,
) -> Applied:
    """Replay episodes through a gate, and give its coverage, risk, handoffs and cost.

    Args:
        gate: A gate, or the file that holds one.
        path: Episodes of tasks that the gate was not fitted on, in any form that `evaluate` reads.
        error_cost: The cost of an episode that is let through and fails. Costs default to the gate's own.
        handoff_cost: The cost of an episode that is withheld.
        step_cost: The cost of each action run in a failed or withheld episode.
        columns: The file's names for ours, such as `{"success": "won"}`.
        outcomes: A second file, whose outcomes are joined on by id.
        seed: Seeds the bootstrap.
    """
    gate = gate if isinstance(gate, Gate) else Gate.load(gate)
    costs = Costs.given(error_cost, handoff_cost, step_cost) or gate.costs
    replay, notes = checked_replay(gate, path, columns, outcomes, seed)
    log, ran, passed = replay.log, replay.ran(gate.threshold), replay.passed(gate.threshold)
    first_withheld = (log.starts + replay.total(ran).astype(int))[~passed]
    # Where steps are missing, a single threshold withholds at the first of them.
    step = log.step if isinstance(gate.threshold, tuple) else log.expected_step
    handoffs = sorted(Counter(step[first_withheld].tolist()).items())
    headline = replay.headline(gate.threshold)
    ungated = Estimate.of_share(replay.draws, ~replay.success)
    return Applied(
        threshold=gate.threshold,
        episodes=len(passed),
        lost=len(log.lost),
        passed=int(passed.sum()),
        failures_let_through=int((passed & ~replay.success).sum()),
        handoffs=int((~passed).sum()),
        handoffs_by_step={str(step): count for step, count in handoffs},
        steps=len(ran),
        steps_saved=int((~ran).sum()),
        coverage=headline["coverage"],
        risk=headline["risk"],
        risk_if_lost_failed=replay.risk_if_lost_failed(gate.threshold),
        risk_with_no_gate=Estimate.of(UNKNOWN) if replay.stopped_live.any() else ungated,
        cost=_costs(replay, gate.threshold, costs),
        savings=savings_of(gate, replay),
        notes=notes,
    )


def checked_replay(
    gate: Gate, path: AnyPath, columns: Mapping[str, str] | None, outcomes: AnyPath | None, seed: int
) -> tuple[GateReplay, tuple[str, ...]]:
    """Refuse a file that the gate doesn't hold for, and note what a reader should know of the rest."""
    log = read_scored(path, gate.score, columns, outcomes)
    predicts = log.kinds[gate.score].predicts
    unchecked = [name for each in log.provenances or [None] for name in gate.check(each, predicts=predicts)]
    gate.check_unseen(log.task_ids)
    replay = GateReplay(log, gate.score, gate.window, seed=seed)
    notes = list(log.notes)
    if unchecked:
        notes.append(
            f"Not recorded in both gate and file, so not checked: {', '.join(dict.fromkeys(unchecked))}."
        )
    if len(log.lost):
        notes.append(f"{len(log.lost):,} of the episodes were lost. {gate.counts_lost_as}.")
    if replay.follows_a_gap.any():
        notes.append(
            "A step that the file lacks might have stopped its episode, so such a success counts as stopped."
            if gate.early_stop
            else "A step that the file lacks has no score, so it withholds if it is inside the gate's window."
        )
    if stopped := int(replay.stopped_live.sum()):
        notes.append(
            f"A live gate stopped {stopped:,} of the episodes. They count as handoffs, of unknown outcome."
        )
    return replay, tuple(notes)


def _costs(replay: GateReplay, threshold: Threshold, costs: Costs | None) -> dict[str, Estimate]:
    if costs is None:
        return dict.fromkeys(COSTS, Estimate.of("no costs were given"))
    charges = replay.charges(costs)
    over_never = replay.draws.mean(replay.total(charges * replay.ran(threshold)))
    gated = costs.handoff + over_never
    always = costs.handoff + replay.draws.mean(replay.total(charges))
    unknown = replay.stopped_live.any()
    return {
        "gate": Estimate.of(gated),
        "always_act": Estimate.of(UNKNOWN if unknown else always),
        "never_act": Estimate(costs.handoff, costs.handoff, costs.handoff),
        "saved_on_always": Estimate.of(UNKNOWN if unknown else always - gated),
        "saved_on_never": Estimate.of(0.0 - over_never),
    }
