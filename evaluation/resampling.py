"""Bootstrap intervals, which resample whole tasks since the steps and attempts of one task are not independent.

Every measure is an array over draws. Draw 0 is the data as it is and the rest are resamples, so one
formula gives the value and its interval, and subtracting two arrays gives a paired difference.
"""

import re
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..common.errors import InputError

Floats = NDArray[np.float64]
Ints = NDArray[np.integer[Any]]
Bools = NDArray[np.bool_]

TAIL = 0.025  # The share on each side of a 95% interval.
MAX_RESAMPLES = 20_000
# More tasks than this are dealt at random into blocks, which are as independent as the tasks are.
# Resampling blocks then costs the same however long the file is.
MAX_BLOCKS = 1_000


@dataclass(frozen=True)
class Draws:
    """How often each row counts in each draw."""

    weights: Floats  # [draws, blocks]
    block: Ints  # [rows]

    @classmethod
    def of_tasks(cls, tasks: int, resamples: int, seed: int) -> Self:
        """Draws with a row for each task. The same arguments give the same draws, which pairs two runs."""
        if not 0 <= resamples <= MAX_RESAMPLES:
            raise InputError(f"Can't take {resamples} resamples. Choose from 0 to {MAX_RESAMPLES:,}.")
        if seed < 0:
            raise InputError(f"The seed is {seed}. Choose one that is 0 or more.")
        random = np.random.default_rng(seed)
        blocks = min(tasks, MAX_BLOCKS)
        resamples = resamples if tasks > 1 else 0  # One task would give an interval of no width.
        weights = np.ones((1 + resamples, blocks))
        for resample in weights[1:]:
            resample[:] = np.bincount(random.integers(blocks, size=blocks), minlength=blocks)
        return cls(weights, random.permutation(tasks) % blocks)

    @classmethod
    def whole(cls, rows: int) -> Self:
        """The data as it is, with no resample."""
        return cls(np.ones((1, 1)), np.zeros(rows, dtype=np.intp))

    def __getitem__(self, rows: Ints | Bools) -> Self:
        return type(self)(self.weights, self.block[rows])

    def by_block(self, bins: Ints, width: int, values: ArrayLike | None = None) -> Floats:
        """The total of `values`, or the count of rows, in each bin: [blocks, width]."""
        blocks = self.weights.shape[1]
        return totals(self.block * width + bins, values, blocks * width).reshape(-1, width)

    def sum_by(self, bins: Ints, width: int, values: ArrayLike | None = None) -> Floats:
        """The total of `values`, or the count of rows, in each bin of each draw: [draws, width]."""
        return self.weights @ self.by_block(bins, width, values)

    def sum(self, values: ArrayLike | None = None) -> Floats:
        """The total of `values`, or the count of rows, in each draw."""
        return self.weights @ totals(self.block, values, self.weights.shape[1])

    def mean(self, values: ArrayLike) -> Floats:
        """The mean of `values` in each draw."""
        return ratio(self.sum(values), self.sum())


def totals(bins: Ints, values: ArrayLike | None = None, width: int = 0) -> Floats:
    """The sum of `values`, or the count of rows, in each bin."""
    return np.bincount(bins, values, width).astype(float, copy=False)


def ratio(numerator: Floats, denominator: Floats, otherwise: float = np.nan) -> Floats:
    result = np.full(np.broadcast_shapes(numerator.shape, denominator.shape), otherwise)
    return np.divide(numerator, denominator, out=result, where=denominator != 0)


@dataclass(frozen=True)
class Estimate:
    """A value and its 95% interval. If either is None, `reason` says why."""

    value: float | None
    low: float | None = None
    high: float | None = None
    reason: str | None = None

    @classmethod
    def of(cls, measure: "Measure") -> Self:
        if isinstance(measure, str):
            return cls(None, reason=measure)
        value, resampled = float(measure[0]), measure[1:]
        if np.isnan(value):
            return cls(None, reason="there is nothing to take it over")
        if not len(resampled):
            return cls(value, reason="there are no resamples of it to take an interval from")
        if np.isnan(resampled).mean() > TAIL:
            return cls(value, reason="too few tasks bear on it for an interval")
        low, high = np.quantile(resampled[~np.isnan(resampled)], [TAIL, 1 - TAIL])
        # Noise only adds to an ECE, so nearly all of its resamples can lie above its value.
        return cls(value, min(float(low), value), max(float(high), value))

    @classmethod
    def of_share(cls, rows: Draws, happened: Bools) -> Self:
        """Resamples never vary when all rows are alike, so that case gets the exact binomial bound."""
        tasks = np.count_nonzero(np.bincount(rows.block))
        if tasks and happened.all():
            return cls(1.0, TAIL ** (1 / tasks), 1.0)
        if tasks and not happened.any():
            return cls(0.0, 0.0, 1 - TAIL ** (1 / tasks))
        return cls.of(rows.mean(happened))

    def above(self, line: float) -> bool:
        """Whether the whole interval lies above the line, by more than rounding error."""
        return self.low is not None and self.low > line + 1e-9

    def below(self, line: float) -> bool:
        return self.high is not None and self.high < line - 1e-9

    @property
    def short(self) -> str:
        """The estimate without leading zeros, so that three fit in 80 columns."""
        return re.sub(r"\b0\.", ".", f"{self}").replace(", ", ",")

    def __format__(self, spec: str) -> str:
        spec = spec or ".3f"
        if self.value is None:
            return "n/a"
        if self.low is None:
            return format(self.value, spec)
        return f"{self.value:{spec}} [{self.low:{spec}}, {self.high:{spec}}]"


Measure = Floats | str  # A value in each draw, or the reason why there is none.


def difference(first: Measure, second: Measure) -> Measure:
    if isinstance(first, str):
        return first
    return second if isinstance(second, str) else first - second
