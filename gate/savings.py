"""What a gate that stops early saves and keeps, beside its baselines."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import inf

import numpy as np

from ..evaluation.resampling import Bools, Estimate, Measure, difference, ratio
from ..evaluation.stopping import COUNTED, Schedule, Stops, Unit, step_costs
from ..evaluation.verdict import against_baselines
from .gate import EarlyStop, Gate
from .replay import UNKNOWN, GateReplay

RULES = {"gate": "", "step_limit": "step_limit_", "logprob": "logprob_"}  # With their figures' prefixes.


@dataclass(frozen=True)
class RuleSavings:
    label: str
    saved: Estimate  # A share of all that the episodes cost.
    successes_kept: (
        Estimate  # As the promise counts them: each task weighs the same, and unknowns are stopped.
    )
    gate_saves_more_by: Estimate | None  # A paired difference, which only a baseline has.


@dataclass(frozen=True)
class Savings:
    keep_successes: float
    unit: Unit
    counted: str
    rules: Mapping[str, RuleSavings]
    text: str

    def figures(self) -> dict[str, Estimate]:
        """The figures under the names that a gate keeps them by."""
        return {
            RULES[name] + figure: getattr(rule, figure)
            for name, rule in self.rules.items()
            for figure in ("saved", "successes_kept")
        }


def rule_labels(early_stop: EarlyStop) -> dict[str, str]:
    limit = early_stop.step_limit
    labels = {"gate": "this gate", "step_limit": f"a {limit}-step limit" if limit else "no step limit"}
    return labels | ({"logprob": early_stop.logprob_score} if early_stop.logprob_score else {})


def savings_of(gate: Gate, replay: GateReplay) -> Savings | None:
    if gate.early_stop and isinstance(gate.threshold, tuple):
        return savings(replay, gate.threshold, gate.early_stop)
    return None


def savings(replay: GateReplay, schedule: Schedule, early_stop: EarlyStop) -> Savings:
    log = replay.log
    costs, unit = step_costs(log)
    has_a_gap = replay.total(replay.follows_a_gap) > 0

    def measure(stops: Stops, level: float, unsure: Bools | bool) -> tuple[Measure, Estimate]:
        if replay.stopped_live.any():
            return UNKNOWN, Estimate.of(UNKNOWN)
        saved = replay.draws.sum(replay.total(costs * (stops.steps < level)))
        kept = _successes_kept(replay, (stops.episodes < level) | unsure)
        return ratio(saved, replay.draws.sum(replay.total(costs))), kept

    limit, logprob = early_stop.step_limit or inf, early_stop.logprob_score
    measured = {
        "gate": measure(Stops.of_schedule(schedule, replay.score, log), 0, has_a_gap),
        "step_limit": measure(Stops.of_step_limit(log), 1 - limit, False),
    }
    if logprob and logprob in log.kinds:
        stops = Stops.of_schedule(early_stop.logprob_threshold, logprob, log)
        measured["logprob"] = measure(stops, 0, has_a_gap)
    elif logprob:
        reason = f"the file has no score {logprob!r}"
        measured["logprob"] = reason, Estimate.of(reason)
    labels, (ours, _) = rule_labels(early_stop), measured["gate"]
    leads = {
        name: Estimate.of(difference(ours, saved)) for name, (saved, _) in measured.items() if name != "gate"
    }
    rules = {
        name: RuleSavings(labels[name], Estimate.of(saved), kept, leads.get(name))
        for name, (saved, kept) in measured.items()
    }
    text = f"The savings can't be told: {UNKNOWN}. Play some tasks with no gate."
    if not replay.stopped_live.any():
        _, comparison = against_baselines({labels[name]: lead for name, lead in leads.items()})
        text = f"Every rule was certified to keep {100 * early_stop.keep_successes:g}%. {comparison}"
    return Savings(early_stop.keep_successes, unit, COUNTED[unit], rules, text)


def _successes_kept(replay: GateReplay, stopped: Bools) -> Estimate:
    success = replay.with_lost(replay.success, True)
    if not success.any():
        return Estimate.of("no episode succeeded")
    draws, kept = replay.draws_with_lost[success], replay.with_lost(~stopped, False)[success]
    if kept.all() or not kept.any():
        return Estimate.of_share(draws, kept)
    share = 1 / np.bincount(replay.task_with_lost)[replay.task_with_lost[success]]
    return Estimate.of(ratio(draws.sum(share * kept), draws.sum(share)))
