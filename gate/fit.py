"""Choosing a gate's threshold on validation episodes."""

from collections.abc import Mapping

import numpy as np

from ..common.errors import InputError, did_you_mean
from ..common.outputs import check_output
from ..common.sources import AnyPath
from ..episodes.logs.log import STATED, Log
from ..episodes.provenance import mismatches
from ..episodes.read import read_log
from ..episodes.records import Provenance
from ..evaluation.windows import WINDOWS, Window
from .early_stop import fit_early_stop
from .gate import Costs, EarlyStop, Gate, Guarantee, Shortfall
from .replay import GateReplay
from .risk import lowest_certified, risk_shortfall
from .savings import savings


def fit_gate(
    path: AnyPath,
    out: AnyPath | None = None,
    *,
    max_risk: float | None = None,
    keep_successes: float | None = None,
    delta: float = 0.1,
    error_cost: float | None = None,
    handoff_cost: float | None = None,
    step_cost: float | None = None,
    score: str = STATED,
    window: Window = "all",
    columns: Mapping[str, str] | None = None,
    outcomes: AnyPath | None = None,
) -> Gate:
    """Choose a threshold: the laxest that is certified for a risk, the cheapest, or the cheapest certified.

    With `keep_successes`, choose a threshold for each step instead, to stop doomed episodes early.

    Args:
        path: Validation episodes that were played with no gate, in any form that `evaluate` reads.
        out: A JSON file to save the gate in. It replaces nothing but an earlier gate that nobody has changed.
        max_risk: The share of passed episodes that may fail. Lost episodes count as passed and failed.
        keep_successes: The share of successes that must not be stopped. Lost episodes count as stopped ones.
        delta: The chance that the promise is broken.
        error_cost: The cost of an episode that is let through and fails.
        handoff_cost: The cost of an episode that is withheld.
        step_cost: The cost of each action run in a failed or withheld episode.
        score: The estimator, or the table's column, to gate on.
        window: Check "all" steps, the "early" three, or the "first".
        columns: The file's names for ours, such as `{"success": "won"}`.
        outcomes: A second file, whose outcomes are joined on by id.
    """
    guarantee = None if max_risk is None else Guarantee(max_risk, delta)
    costs = Costs.given(error_cost, handoff_cost, step_cost)
    early_stop = None if keep_successes is None else EarlyStop(keep_successes, delta)
    if not (guarantee or costs or early_stop):
        raise InputError(
            "Say what the gate is for: give --keep-successes, --max-risk, or --error-cost and --handoff-cost."
        )
    if early_stop and (guarantee or costs):
        raise InputError("--keep-successes makes a gate of its own kind. Leave out --max-risk and the costs.")
    if window not in WINDOWS:
        raise InputError(f"There is no window {window!r}. {did_you_mean(window, WINDOWS)}")
    if out is not None:
        check_output(out, "gate")
    log = read_scored(path, score, columns, outcomes)
    if log.withheld.any():
        raise InputError(
            f"A gate stopped some episodes in {log.source.path}, so their outcomes are unknown. "
            "Fit on episodes rolled out with no gate."
        )
    if early_stop and np.isnan(log.score(score)).all():
        raise InputError(
            f"No step in {log.source.path} has a readable score {score!r}. Check the reply format, or "
            "choose another with --score."
        )
    provenance = _one_agent(log)
    replay = GateReplay(log, score, window)
    if early_stop:
        threshold, early_stop, shortfall = fit_early_stop(replay, early_stop)
    else:
        threshold, shortfall = _one_threshold(replay, guarantee, costs)
    validation = replay.headline(threshold)
    if len(log.lost):
        validation["risk_if_lost_failed"] = replay.risk_if_lost_failed(threshold)
    if early_stop and isinstance(threshold, tuple):
        validation |= savings(replay, threshold, early_stop).figures()
    task_ids = dict.fromkeys([*log.task_ids, *log.lost["task_id"].drop_nulls().sort()])
    gate = Gate(
        threshold=threshold,
        score=score,
        predicts=log.kinds[score].predicts,
        window=window,
        guarantee=guarantee,
        costs=costs,
        provenance=provenance,
        validation=validation,
        tasks=tuple(task_ids),
        lost=len(log.lost),
        notes=log.notes,
        early_stop=early_stop,
        shortfall=shortfall,
    )
    if out is not None:
        gate.save(out)
    return gate


def read_scored(
    path: AnyPath, score: str, columns: Mapping[str, str] | None, outcomes: AnyPath | None
) -> Log:
    log = read_log(path, columns=columns, outcomes=outcomes, scores=() if score == STATED else (score,))
    log.score(score)  # This refuses a file that lacks it.
    return log


def _one_threshold(
    replay: GateReplay, guarantee: Guarantee | None, costs: Costs | None
) -> tuple[float | None, Shortfall | None]:
    threshold = -np.inf
    if guarantee:
        lowest, success = replay.with_lost(replay.lowest, np.inf), replay.with_lost(replay.success, False)
        threshold = lowest_certified(lowest, success, replay.task_with_lost, guarantee)
        if threshold is None:
            return None, risk_shortfall(lowest, success, replay.task_with_lost, guarantee)
    return _cheapest(replay, costs, at_least=threshold) if costs else threshold, None


def _cheapest(replay: GateReplay, costs: Costs, at_least: float) -> float | None:
    """The strictest of the cheapest thresholds, or None if withholding everything costs no more."""
    levels, level = np.unique(-replay.lowest_so_far, return_inverse=True)
    thresholds = -levels
    over_never_acting = np.bincount(level, replay.charges(costs)).cumsum()
    over_never_acting[~np.isfinite(thresholds) | (thresholds < at_least)] = np.inf
    rounding = 1e-9 * max(costs.error, costs.handoff, costs.step)
    least = over_never_acting.min()
    return float(thresholds[np.argmax(over_never_acting <= least + rounding)]) if least < -rounding else None


def _one_agent(log: Log) -> Provenance | None:
    for other in log.provenances[1:]:
        for mismatch in mismatches(log.provenances[0], other):
            raise InputError(
                f"{log.source.path} has more than one {mismatch.part}: {mismatch.expected!r:.200} and "
                f"{mismatch.found!r:.200}. A threshold belongs to one, so split the file."
            )
    return log.provenances[0] if log.provenances else None
