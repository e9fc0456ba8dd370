"""MICE (arXiv:2504.20168): how early the layers agree on the action, and how likely it was."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from ..common.errors import InputError
from .base import Estimator, Labelled, Steps, outcomes
from .bertscore import with_similarities
from .logprobs import RawConfidence
from .models import Forest, Logistic


@dataclass
class Mice(Estimator):
    """`mice-logistic` or `mice-forest`, with the paper's settings."""

    encoder: str = "sentence-transformers/all-MiniLM-L6-v2"
    trees: int = 1000
    model: Logistic | Forest | None = None

    @property
    def needs(self) -> tuple[str, ...]:
        return "logprobs", "lens"

    def fit(self, steps: Steps, success: ArrayLike, validation: Labelled | None = None) -> Self:
        features, success = self.features(steps), outcomes(success)
        if self.name == "mice-forest":
            self.model = Forest.fit(features, success, self.trees)
        else:
            self.model = Logistic.fit(features, success, l2=2.0, standardise=False)
        return self

    def decision_function(self, steps: Steps) -> np.ndarray:
        assert self.model, "fit it first"
        return self.model(self.features(steps))

    def features(self, steps: Steps) -> np.ndarray:
        """[steps, layers + 1]: each layer's BERTScore, then the action's probability."""
        if not all(step.lens for step in steps):
            raise InputError("MICE reads the logit lens. Record it with --signals logprobs,lens.")
        similarities = [step.similarities for step in with_similarities(steps, self.encoder)]
        return np.column_stack([similarities, RawConfidence().decision_function(steps)])
