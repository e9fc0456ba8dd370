"""Certifying thresholds: Learn then Test (arXiv:2110.01052), with tasks as the unit and a test by betting."""

from math import ceil, log

import numpy as np

from ..evaluation.resampling import Bools, Floats, Ints, totals
from .gate import Guarantee

START_COVERAGE = 0.1
MAX_THRESHOLDS = 200
MAX_STAKE = 0.75  # the share of its wealth that the bettor may lose on one task


def lowest_certified(lowest: Floats, success: Bools, task: Ints, guarantee: Guarantee) -> float | None:
    """Test thresholds from strict to lax, and stop at the first that fails, so no correction is needed.

    Each array has an entry for each episode, and `lowest` is its lowest score in the window. An episode whose
    outcome is unknown is given as a failure with a `lowest` of infinity, which every threshold lets through.
    """
    attempts = np.bincount(task)
    # The bettor meets tasks one by one, and sorted ids may well run from easy to hard.
    task = np.random.default_rng(0).permutation(len(attempts))[task]
    share = 1 / np.bincount(task)[task]
    excess = share * (~success - guarantee.max_risk)
    certified = None
    for threshold in _sequence(lowest, share, guarantee):
        if not _is_below_zero(totals(task, excess * (lowest >= threshold)), guarantee):
            break
        certified = float(threshold)
    return certified


def fewest_tasks(guarantee: Guarantee) -> int:
    """How many tasks must pass, without one failure, before anything can be certified."""
    risk = guarantee.max_risk
    return ceil(log(1 / guarantee.delta) / log(1 + MAX_STAKE * risk / (1 - risk)))


def _sequence(lowest: Floats, share: Floats, guarantee: Guarantee) -> Floats:
    """The thresholds to test, placed without looking at any outcome.

    They start where enough tasks pass for the first test to stand a chance. Lost episodes move that
    on, by as many passing ones as it takes to dilute them to the risk that is allowed.
    """
    readable = np.isfinite(lowest)
    if not readable.any():
        return np.empty(0)
    order = np.argsort(-lowest[readable])
    passing = share[readable][order].cumsum()
    start = max(START_COVERAGE * share.sum(), 3 * fewest_tasks(guarantee))
    start = min(start + share[lowest == np.inf].sum() / guarantee.max_risk, passing[-1])
    places = np.searchsorted(passing, np.linspace(start, passing[-1], MAX_THRESHOLDS))
    return np.unique(lowest[readable][order][places])[::-1]


def _is_below_zero(excess: Floats, guarantee: Guarantee) -> bool:
    """Bet against each task's excess risk in turn. If its mean is 0 or more, no bet has the edge, and
    wealth reaches 1 / delta with probability at most delta (Ville's inequality).
    """
    risk, goal, tasks = guarantee.max_risk, log(1 / guarantee.delta), len(excess)
    # Each bet is sized from earlier tasks only, starting from a guess.
    earlier = np.concatenate([[risk * (1 - risk) / 4], excess[:-1] ** 2])
    spread = earlier.cumsum() / np.arange(1, tasks + 1)
    bets = np.minimum(np.sqrt(2 * goal / (tasks * spread)), MAX_STAKE / (1 - risk))
    return bool(np.log1p(-bets * excess).cumsum().max() >= goal)
