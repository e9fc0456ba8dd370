"""Judging a gate on episodes that it was not fitted on."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..episodes.read import AnyPath
from ..evaluation.resampling import Estimate
from ..evaluation.result import FORMAT, as_json
from .fit import read_scored
from .gate import Costs, Gate
from .replay import UNKNOWN, Replay

COSTS = ("gate", "always_act", "never_act", "saved_on_always", "saved_on_never")


@dataclass(frozen=True)
class Applied:
    threshold: float | None
    episodes: int
    lost: int
    passed: int
    failures_let_through: int
    handoffs: int
    handoffs_by_step: Mapping[str, int]
    steps: int
    steps_saved: int  # recorded actions that would not have run
    coverage: Estimate
    risk: Estimate  # the share of passed episodes that fail
    risk_with_no_gate: Estimate
    cost: Mapping[str, Estimate]  # an episode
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
    seed: int = 0,
) -> Applied:
    """Replay a file through a gate. Costs default to the gate's own."""
    gate = gate if isinstance(gate, Gate) else Gate.load(gate)
    costs = Costs.given(error_cost, handoff_cost, step_cost) or gate.costs
    replay, notes = checked_replay(gate, path, columns, seed)
    log, ran, passed = replay.log, replay.ran(gate.threshold), replay.passed(gate.threshold)
    first_withheld = (log.starts + replay.total(ran).astype(int))[~passed]
    handoffs = sorted(Counter(log.step[first_withheld].tolist()).items())
    headline = replay.headline(gate.threshold)
    ungated = Estimate.of_share(replay.draws, ~replay.success)
    return Applied(
        threshold=gate.threshold,
        episodes=len(passed),
        lost=log.lost.total(),
        passed=int(passed.sum()),
        failures_let_through=int((passed & ~replay.success).sum()),
        handoffs=int((~passed).sum()),
        handoffs_by_step={str(step): count for step, count in handoffs},
        steps=len(ran),
        steps_saved=int((~ran).sum()),
        coverage=headline["coverage"],
        risk=headline["risk"],
        risk_with_no_gate=Estimate.of(UNKNOWN) if replay.stopped_live.any() else ungated,
        cost=_costs(replay, gate.threshold, costs),
        notes=notes,
    )


def checked_replay(
    gate: Gate, path: AnyPath, columns: Mapping[str, str] | None, seed: int
) -> tuple[Replay, tuple[str, ...]]:
    """Refuse a file that the gate doesn't hold for, and note what a reader should know of the rest."""
    log = read_scored(path, gate.score, columns)
    predicts = log.kinds[gate.score].predicts
    unchecked = [name for each in log.provenances or [None] for name in gate.check(each, predicts=predicts)]
    gate.check_unseen(log.task_ids)
    replay = Replay(log, gate.score, gate.window, seed=seed)
    notes = list(log.notes)
    if unchecked:
        notes.append(
            f"Not recorded in both gate and file, so not checked: {', '.join(dict.fromkeys(unchecked))}."
        )
    if log.lost:
        notes.append(log.lost_note)
    if stopped := int(replay.stopped_live.sum()):
        notes.append(
            f"A live gate stopped {stopped:,} of the episodes. They count as handoffs, of unknown outcome."
        )
    return replay, tuple(notes)


def _costs(replay: Replay, threshold: float | None, costs: Costs | None) -> dict[str, Estimate]:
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
