"""Certifying thresholds: Learn then Test (arXiv:2110.01052), with tasks as the unit and a test by betting."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from math import ceil, log, sqrt

import numpy as np

from ..evaluation.resampling import Bools, Floats, Ints, totals
from .gate import Guarantee, Shortfall

START_COVERAGE = 0.1
MAX_THRESHOLDS = 200
MAX_STAKE = 0.75  # The share of its wealth that the bettor may lose on one task.
MAX_TASKS_ADVISED = 1_000_000


def lowest_certified(lowest: Floats, success: Bools, task: Ints, guarantee: Guarantee) -> float | None:
    """Test thresholds from strict to lax, and stop at the first that fails, so no correction is needed.

    Each array has an entry for each episode, and `lowest` is its lowest score in the window. An episode whose
    outcome is unknown is given as a failure with a `lowest` of infinity, which every threshold lets through.
    """
    task, share = _shuffled(task)
    excess = share * (~success - guarantee.max_risk)
    certified = None
    for threshold in _sequence(lowest, share, guarantee):
        if not _is_below_zero(totals(task, excess * (lowest >= threshold)), guarantee):
            break
        certified = float(threshold)
    return certified


def highest_certified(lowest: Floats, success: Bools, task: Ints, guarantee: Guarantee) -> float | None:
    """The highest level that stops at most `max_risk` of the successes, or None if there is none.

    Each array has an entry for each episode, which is stopped by any level above its `lowest`. An episode
    whose outcome is unknown is given as a success with a `lowest` of -inf, which every level stops.
    """
    task, share = _shuffled(task)
    tasks = int(task.max()) + 1
    bet = _steady_bet(tasks, len(task) / tasks, guarantee)

    def fails(level: float) -> bool:
        excess = totals(task, share * success * ((lowest < level) - guarantee.max_risk))
        return not _wins(bet, excess, guarantee)

    # The bet is the same at every level, so wealth only falls as the level rises, and halving finds the end.
    levels = np.unique(lowest[success & (lowest > -np.inf)]).tolist()
    certified = bisect_left(levels, True, key=fails)
    return levels[certified - 1] if certified else None


def risk_shortfall(lowest: Floats, success: Bools, task: Ints, guarantee: Guarantee) -> Shortfall:
    """What it would take for `lowest_certified`, which has the same arguments, to find a threshold."""
    task_order, share = _shuffled(task)

    def first_test(guarantee: Guarantee, scale: float = 1.0) -> Floats:
        """Each task's excess risk at the first threshold that `scale` times as many tasks would test."""
        threshold = min(_sequence(lowest, scale * share, guarantee)[:1], default=np.nan)
        return totals(task_order, share * (~success - guarantee.max_risk) * (lowest >= threshold))

    tasks = int(task.max()) + 1
    return Shortfall(
        least_risk(guarantee, lambda laxer: _is_below_zero(first_test(laxer), laxer)),
        _tasks_needed(tasks, lambda count: first_test(guarantee, count / tasks), guarantee),
    )


def tasks_to_stop_any(lowest: Floats, success: Bools, task: Ints, guarantee: Guarantee) -> int | None:
    """About how many tasks `highest_certified`, which has the same arguments, needs to find a level."""
    task, share = _shuffled(task)
    excess = totals(task, share * success * ((lowest == -np.inf) - guarantee.max_risk))
    return _tasks_needed(len(excess), lambda _: excess, guarantee)


def least_risk(guarantee: Guarantee, is_certified: Callable[[Guarantee], bool]) -> float | None:
    """The lowest risk above the guarantee's, in whole percent, that is certified."""
    risks = (percent / 100 for percent in range(1, 100) if percent / 100 > guarantee.max_risk + 1e-9)
    return next((risk for risk in risks if is_certified(replace(guarantee, max_risk=risk))), None)


def fewest_tasks(guarantee: Guarantee) -> int:
    """How many tasks must pass, without one failure, before anything can be certified."""
    risk = guarantee.max_risk
    return ceil(log(1 / guarantee.delta) / log(1 + MAX_STAKE * risk / (1 - risk)))


def _shuffled(task: Ints) -> tuple[Ints, Floats]:
    """Each episode's task under a new number, and the episode's share of that task.

    The bettor meets tasks one by one, and sorted ids may well run from easy to hard.
    """
    task = np.random.default_rng(0).permutation(int(task.max()) + 1)[task]
    return task, 1 / np.bincount(task)[task]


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
    return _wins(bets, excess, guarantee)


def _wins(bets: Floats | float, excess: Floats, guarantee: Guarantee) -> bool:
    return bool(np.log1p(-bets * excess).cumsum().max() >= log(1 / guarantee.delta))


def _steady_bet(tasks: int, attempts: float, guarantee: Guarantee) -> float:
    """One bet for every task, sized from a guess at the spread. A poor guess costs power, and never validity."""
    risk = guarantee.max_risk
    return _bet(tasks, risk * (1 - risk) / (2.5 * sqrt(attempts)), guarantee)


def _bet(tasks: int, spread: float, guarantee: Guarantee) -> float:
    return min(sqrt(2 * log(1 / guarantee.delta) / (tasks * spread)), MAX_STAKE / (1 - guarantee.max_risk))


def _tasks_needed(tasks: int, excess_with: Callable[[int], Floats], guarantee: Guarantee) -> int | None:
    """How many tasks like these give the bettor about four chances in five, or None if no number does."""
    while tasks < MAX_TASKS_ADVISED:
        tasks = ceil(1.2 * tasks)
        excess = excess_with(tasks)
        if excess.mean() < 0:
            growth = np.log1p(-_bet(tasks, np.mean(excess**2), guarantee) * excess)
            if tasks * growth.mean() - 0.8 * sqrt(tasks) * growth.std() >= log(1 / guarantee.delta):
                rounding = 10 ** max(len(str(tasks)) - 2, 0)  # Two digits are all that the estimate has.
                return ceil(tasks / rounding) * rounding
    return None
