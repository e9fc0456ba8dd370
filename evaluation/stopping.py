"""Rules for stopping an episode early, and what each saves and loses on recorded episodes.

A rule gives each step a margin, and stops an episode at the first step whose margin is below some level.
Raising the level only ever stops more, so one number sets how bold a rule is.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from math import inf
from typing import Literal, Self

import numpy as np
import polars as pl

from ..episodes.logs.log import Log
from .resampling import Bools, Floats, ratio, totals

Unit = Literal["tokens", "steps"]
Schedule = tuple[float | None, ...]  # A threshold for each step, or None for no check. The last one repeats.

COUNTED: dict[Unit, str] = {
    "tokens": "Savings are the tokens that the model wrote in the steps after a stop. The reply that is "
    "stopped has been paid for, and the tokens that the model reads are not recorded.",
    "steps": "The file doesn't give every step's tokens, so savings are counted as the steps after a stop.",
}
MAX_SHAPING_TASKS = 1000  # More would take longer, and choose no better.
# A schedule follows how much is left to save by one of these weights, and rises with the step by another.
# The steepest rise makes it a step limit.
WEIGHTS_OF_WHAT_IS_LEFT = (0.0, 0.25, 0.5, 1.0)
RISES = (-2.0, -1.0, 0.0, 1.0, 2.0, 3.0, 5.0, 10.0, 100.0)
_EDGE = 0.01  # Probabilities are pulled in from 0 and 1 by this much, so that their log odds are finite.


def step_costs(log: Log) -> tuple[Floats, Unit]:
    """What each step cost, in the best unit that the file allows."""
    tokens = log.rows["tokens"]
    if tokens.has_nulls() or not tokens.max():
        return np.ones(len(tokens)), "steps"
    return tokens.to_numpy().astype(float), "tokens"


def logprob_scores(log: Log, besides: str) -> list[str]:
    """The scores that serve as the logprob baseline."""
    return [name for name in log.kinds if "logprob" in name.casefold() and name != besides]


def running_minimum(values: Floats, log: Log) -> Floats:
    """For each step, the lowest value in its episode up to and including it."""
    steps = pl.DataFrame({"value": values, "episode": log.episode})
    return steps.select(pl.col("value").cum_min().over("episode")).to_series().to_numpy()


def last_rows(log: Log) -> np.ndarray:
    """The row of each episode's last step."""
    return np.append(log.starts[1:], len(log.rows)) - 1


def at_each_step(by_step: Floats, log: Log) -> Floats:
    """Each row's entry in a table that goes by the step's number, and whose last entry repeats."""
    return by_step[np.minimum(log.step, len(by_step) - 1)]


def random_tasks(log: Log, count: int) -> Bools:
    """For each task, whether it is among `count` drawn at random. The same file gives the same draw."""
    return np.random.default_rng(1).permutation(len(log.task_ids)) < count


def only_tasks(log: Log, chosen: Bools) -> Log:
    return log if chosen.all() else log.where(pl.lit(pl.Series(chosen[log.task])))


@dataclass(frozen=True)
class Stops:
    """The levels above which a rule stops each episode, and saves each step."""

    episodes: Floats
    steps: Floats

    @classmethod
    def of(cls, margins: Floats, log: Log) -> Self:
        lowest = running_minimum(margins, log)
        # A score comes with its step's reply, so only the later steps are saved.
        before = np.roll(lowest, 1)
        before[log.starts] = inf
        return cls(lowest[last_rows(log)], before)

    @classmethod
    def of_step_limit(cls, log: Log) -> Self:
        """At the level 1 - n, an episode gets n steps. A limit needs no reply to decide, so it pays for none."""
        margins = np.where(log.step > 0, -log.step, inf)
        return cls(margins[last_rows(log)], margins)

    @classmethod
    def of_schedule(cls, schedule: Schedule, score: str, log: Log) -> Self:
        """At the level 0, these are the schedule's own stops."""
        return cls.of(schedule_margins(schedule, score, log), log)


def schedule_margins(schedule: Schedule, score: str, log: Log) -> Floats:
    """How far each step's score is above its threshold. It is infinite if either is missing."""
    margins = log.score(score) - at_each_step(np.array(schedule, dtype=float), log)
    return np.where(np.isnan(margins), inf, margins)


@dataclass(frozen=True)
class Shape:
    """How a threshold moves with the step. Together with a level, it makes a schedule."""

    score: str
    probability: bool  # If so, the offsets are in log odds.
    offsets: Floats  # One for each step, which is -inf where nothing is stopped. The last one repeats.

    @classmethod
    def flat(cls, log: Log, score: str) -> Self:
        return cls(score, log.kinds[score].probability, np.zeros(1))

    def inside(self, window: float) -> Self:
        """The same, but stopping nothing from the step `window` on."""
        if window == inf:
            return self
        offsets = self.offsets[np.minimum(np.arange(int(window)), len(self.offsets) - 1)]
        return type(self)(self.score, self.probability, np.append(offsets, -inf))

    def margins(self, log: Log) -> Floats:
        """A step with no score has an infinite margin, so it goes on."""
        scores = log.score(self.score)
        if self.probability:
            pulled_in = _EDGE + (1 - 2 * _EDGE) * scores
            scores = np.log(pulled_in / (1 - pulled_in))
        margins = scores - at_each_step(self.offsets, log)
        return np.where(np.isnan(margins), inf, margins)

    def stops(self, log: Log) -> Stops:
        return Stops.of(self.margins(log), log)

    def schedule(self, level: float) -> Schedule:
        """The thresholds that stop a step whose margin is below `level`."""
        checked = np.isfinite(self.offsets)
        offsets = np.where(checked, self.offsets, 0.0)
        # The slack keeps rounding from stopping a score that lies exactly at the level.
        thresholds = level + offsets - 1e-9 * (abs(level) + np.abs(offsets) + self.probability)
        if self.probability:
            thresholds = ((1 + np.tanh(thresholds / 2)) / 2 - _EDGE) / (1 - 2 * _EDGE)
            checked &= thresholds > 0
        return tuple(float(each) if used else None for each, used in zip(thresholds, checked, strict=True))


def best_shape(log: Log, scores: Sequence[str], keep: float, window: float = inf) -> Shape:
    """The shape that saves the most on these tasks, over all of `scores`. Judge it on other tasks.

    Few successes are lost at any one level, so a shape is rated by its mean saving over a range of levels.
    """
    log = only_tasks(log, random_tasks(log, MAX_SHAPING_TASKS))
    costs, _ = step_costs(log)
    success = log.success[log.starts]
    if not success.any():
        return Shape.flat(log, scores[0]).inside(window)
    shares_lost = np.minimum((1 - keep) * np.linspace(0.2, 1.2, 21), 1)

    def saving(shape: Shape) -> float:
        stops = shape.stops(log)
        levels = np.quantile(stops.episodes[success], shares_lost, method="lower")
        return float(np.mean([costs @ (stops.steps < level) for level in levels]))

    return max((shape.inside(window) for score in scores for shape in _shapes(log, score, costs)), key=saving)


def _shapes(log: Log, score: str, costs: Floats) -> list[Shape]:
    """The candidates, the flattest first, so that it wins a tie."""
    flat = Shape.flat(log, score)
    margins = flat.margins(log)
    spread = margins[np.isfinite(margins)].std() if np.isfinite(margins).any() else 0.0
    spent = costs.cumsum()
    left = ratio(
        totals(log.step, spent[last_rows(log)][log.episode] - spent), totals(log.step), otherwise=0.0
    )
    worth_stopping = left > 0
    if not worth_stopping.any():
        return [flat]
    log_left = np.log(np.where(worth_stopping, left / left.max(), 1.0))
    depth = np.log1p(np.arange(len(left))) / np.log(len(left))
    return [
        Shape(
            score,
            flat.probability,
            np.where(worth_stopping, (spread or 1.0) * (weight * log_left + rise * depth), -inf),
        )
        for weight, rise in sorted(product(WEIGHTS_OF_WHAT_IS_LEFT, RISES), key=lambda pair: abs(pair[1]))
    ]
