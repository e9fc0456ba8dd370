"""A linear probe on one hidden state."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from ..common.errors import InputError
from ..evaluation.metrics import auroc, log_loss
from .base import Estimator, Labelled, Steps, outcomes
from .models import Logistic

_L2 = (1e1, 1e2, 1e3, 1e4)


@dataclass
class Probe(Estimator):
    """Its layer and penalty are those with the lowest log loss on the validation tasks."""

    name: str = "probe"
    layer: int = 0
    model: Logistic | None = None
    auroc_by_layer: tuple[tuple[int, float], ...] = ()  # on the validation tasks
    after: bool = False  # on a field: read the state at the end of its value, not the one before it

    @property
    def needs(self) -> tuple[str, ...]:
        return ("hidden",)

    @property
    def layers(self) -> tuple[int, ...]:
        return (self.layer,)

    def fit(self, steps: Steps, success: ArrayLike, validation: Labelled | None = None) -> Self:
        success, recorded = outcomes(success), steps[0].layers or (self.layer,)
        if validation is None:
            self.layer = recorded[2 * len(recorded) // 3]
            self.model = Logistic.fit(self._states(steps, self.layer), success, l2=1e3)
            return self
        held_out = outcomes(validation[1], "choose on")
        trials = []
        for layer in recorded:
            features, other = self._states(steps, layer), self._states(validation[0], layer)
            models = [Logistic.fit(features, success, l2) for l2 in _L2]
            loss, model = min(((log_loss(m(other), held_out), m) for m in models), key=lambda trial: trial[0])
            trials.append((loss, layer, model, auroc(model(other), held_out)))
        _, self.layer, self.model, _ = min(trials, key=lambda trial: trial[0])
        self.auroc_by_layer = tuple((layer, score) for _, layer, _, score in trials)
        return self

    def decision_function(self, steps: Steps) -> np.ndarray:
        assert self.model, "fit it first"
        return self.model(self._states(steps, self.layer))

    def _states(self, steps: Steps, layer: int) -> np.ndarray:
        rows = [
            states[step.layers.index(layer)]
            for step in steps
            if (states := step.hidden_after if self.after else step.hidden) is not None
            and layer in step.layers
        ]
        if len(rows) < len(steps):
            raise InputError(
                f"The probe reads layer {layer}. Record it with --signals hidden --layers {layer}."
            )
        return np.array(rows, dtype=float)
