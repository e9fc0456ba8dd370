"""Choosing a gate's threshold on validation episodes."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from ..common.errors import InputError, did_you_mean
from ..episodes.log import STATED, Log
from ..episodes.read import AnyPath, read_log
from ..episodes.records import Provenance
from ..episodes.source import refuse_to_overwrite
from ..evaluation.windows import WINDOWS, Window
from .gate import BOUND_TO, Costs, Gate, Guarantee, identity
from .replay import Replay
from .risk import lowest_certified


def fit_gate(
    path: AnyPath,
    out: AnyPath | None = None,
    *,
    max_risk: float | None = None,
    delta: float = 0.1,
    error_cost: float | None = None,
    handoff_cost: float | None = None,
    step_cost: float | None = None,
    score: str = STATED,
    window: Window = "all",
    columns: Mapping[str, str] | None = None,
) -> Gate:
    """The laxest threshold certified for `max_risk`, the cheapest, or with both the cheapest certified."""
    guarantee = None if max_risk is None else Guarantee(max_risk, delta)
    costs = Costs.given(error_cost, handoff_cost, step_cost)
    if guarantee is None and costs is None:
        raise InputError("Say what the gate is for: give --max-risk, or --error-cost and --handoff-cost.")
    if window not in WINDOWS:
        raise InputError(f"There is no window {window!r}. {did_you_mean(window, WINDOWS)}")
    log = read_scored(path, score, columns)
    if out is not None:
        refuse_to_overwrite(Path(out), log.source.path)
    if log.withheld.any():
        raise InputError(
            f"A gate stopped some episodes in {log.source.path}, so their outcomes are unknown. "
            "Fit on episodes rolled out with no gate."
        )
    provenance = _one_agent(log)
    replay = Replay(log, score, window)
    threshold = -np.inf
    if guarantee:
        threshold = lowest_certified(replay.lowest, replay.success, replay.task, guarantee)
    if costs and threshold is not None:
        threshold = _cheapest(replay, costs, at_least=threshold)
    gate = Gate(
        threshold=threshold,
        score=score,
        predicts=log.kinds[score].predicts,
        window=window,
        guarantee=guarantee,
        costs=costs,
        provenance=provenance,
        validation=replay.headline(threshold),
        tasks=tuple(log.task_ids),
    )
    if out is not None:
        gate.save(out)
    return gate


def read_scored(path: AnyPath, score: str, columns: Mapping[str, str] | None) -> Log:
    log = read_log(path, columns=columns, scores=() if score == STATED else (score,))
    log.score(score)  # refuses a file without it
    return log


def _cheapest(replay: Replay, costs: Costs, at_least: float) -> float | None:
    """The strictest of the cheapest thresholds, or None if withholding everything costs no more."""
    levels, level = np.unique(-replay.lowest_so_far, return_inverse=True)
    thresholds = -levels
    over_never_acting = np.bincount(level, replay.charges(costs)).cumsum()
    over_never_acting[~np.isfinite(thresholds) | (thresholds < at_least)] = np.inf
    rounding = 1e-9 * max(costs.error, costs.handoff, costs.step)
    least = over_never_acting.min()
    return float(thresholds[np.argmax(over_never_acting <= least + rounding)]) if least < -rounding else None


def _one_agent(log: Log) -> Provenance | None:
    for name in BOUND_TO:
        found = sorted({identity(each)[name] for each in log.provenances})
        if len(found) > 1:
            raise InputError(
                f"{log.source.path} has more than one {name}: {found[0]!r:.200} and {found[1]!r:.200}. "
                "A threshold belongs to one, so split the file."
            )
    return log.provenances[0] if log.provenances else None
