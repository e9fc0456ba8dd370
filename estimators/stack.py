"""Several estimators weighed together."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from .base import Estimator, Labelled, Steps, outcomes
from .models import Logistic, log_odds


@dataclass
class Stack(Estimator):
    """A logistic regression on fitted `members`. Fit it on tasks that they were not fitted on."""

    members: tuple[Estimator, ...] = ()
    model: Logistic | None = None

    @property
    def needs(self) -> tuple[str, ...]:
        return tuple({kind: None for member in self.members for kind in member.needs})

    @property
    def layers(self) -> tuple[int, ...]:
        return tuple({layer: None for member in self.members for layer in member.layers})

    def fit(self, steps: Steps, success: ArrayLike, validation: Labelled | None = None) -> Self:
        features = self._features(steps)
        whole = ~np.isnan(features).any(axis=1)
        # A strong penalty: the members overlap, and the steps of a task count as little more than one.
        self.model = Logistic.fit(features[whole], outcomes(np.asarray(success)[whole]), l2=30.0)
        return self

    def decision_function(self, steps: Steps) -> np.ndarray:
        assert self.model, "fit it first"
        return self.model(self._features(steps))

    def _features(self, steps: Steps) -> np.ndarray:
        scores = ((member, member.decision_function(steps)) for member in self.members)
        return np.column_stack(
            [log_odds(values) if member.is_probability else values for member, values in scores]
        )
