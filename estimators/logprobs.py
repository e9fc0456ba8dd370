"""Scores that need no training: the stated number, and statistics of the reply's logprobs."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import compress
from statistics import fmean
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from ..episodes.signals import Signals
from ..evaluation.metrics import auroc
from .base import Estimator, Labelled, Steps, outcomes


def _position_weighted(step: Signals) -> float:
    """The i-th choice counts 1/i, since the first ones commit the rest."""
    weights = [1 / place for place in range(1, len(step.logprobs) + 1)]
    return fmean(step.logprobs, weights) if weights else 0.0


# A reply in which every token was forced has a probability of 1.
STATISTICS: dict[str, Callable[[Signals], float | None]] = {
    "logprob-mean": lambda step: fmean(step.logprobs or [0.0]),
    "logprob-min": lambda step: min(step.logprobs, default=0.0),
    "logprob-sum": lambda step: sum(step.logprobs),
    "logprob-weighted": _position_weighted,
    "logprob-action": lambda step: sum(compress(step.logprobs, step.in_action)),
    "entropy": lambda step: -fmean(step.entropies or [0.0]),
    "agreement": lambda step: step.agreement,
}


@dataclass
class LogprobScore(Estimator):
    """One of `STATISTICS`. Fitting only chooses its sign, since a sure model can be the one that is stuck."""

    sign: float = 1.0

    is_probability = False

    @property
    def needs(self) -> tuple[str, ...]:
        return ("agreement",) if self.name == "agreement" else ("logprobs",)

    def fit(self, steps: Steps, success: ArrayLike, validation: Labelled | None = None) -> Self:
        self.sign = 1.0
        if validation:
            other_steps, held_out = validation
            if auroc(self.decision_function(other_steps), outcomes(held_out, "choose on")) < 0.5:
                self.sign = -1.0
        return self

    def decision_function(self, steps: Steps) -> np.ndarray:
        return self.sign * np.array([STATISTICS[self.name](step) for step in steps], dtype=float)


@dataclass
class RawConfidence(Estimator):
    """A statistic of the logprobs as a probability. By default, that of the whole action or value."""

    name: str = "raw"
    statistic: str = "logprob-action"

    @property
    def needs(self) -> tuple[str, ...]:
        return ("logprobs",)

    def fit(self, steps: Steps, success: ArrayLike, validation: Labelled | None = None) -> Self:
        return self

    def decision_function(self, steps: Steps) -> np.ndarray:
        return np.exp(LogprobScore(self.statistic).decision_function(steps)).clip(max=1)


@dataclass
class Stated(Estimator):
    name: str = "stated"

    def fit(self, steps: Steps, success: ArrayLike, validation: Labelled | None = None) -> Self:
        return self

    def decision_function(self, steps: Steps) -> np.ndarray:
        return np.array([step.stated for step in steps], dtype=float)

    @property
    def needs(self) -> tuple[str, ...]:
        return ("logprobs",)  # the cheapest kind; every kind brings the stated number with it
