"""What every estimator does: `fit` on steps and outcomes, then `predict_proba`, as in scikit-learn."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from ..common.errors import InputError
from ..episodes.provenance import mismatches
from ..episodes.records import Provenance, ScoreKind
from ..episodes.signals import Signals

Steps = Sequence[Signals]
Labelled = tuple[Steps, ArrayLike]  # Each step, with its episode's outcome.


@dataclass
class Estimator(ABC):
    """A dataclass of arrays and plain values, which is how it can be stored with no pickle."""

    name: str
    provenance: Provenance | None = None  # Of the policy that it was fitted to.
    tasks: tuple[str, ...] = ()  # The tasks that it was fitted or chosen on.

    is_probability: ClassVar[bool] = True  # Whether `decision_function` gives a probability, or only ranks.

    @abstractmethod
    def fit(self, steps: Steps, success: ArrayLike, validation: Labelled | None = None) -> Self:
        """Learn from steps and their outcomes, and return this estimator.

        Args:
            steps: Each step's signals.
            success: For each step, whether its episode was won.
            validation: Steps and outcomes of other tasks, on which layers, signs and penalties are chosen.
                Without it, the defaults are kept.
        """

    @abstractmethod
    def decision_function(self, steps: Steps) -> np.ndarray:
        """[steps]: higher means likelier to succeed, and NaN that the step lacks what this needs."""

    @property
    def needs(self) -> tuple[str, ...]:
        """The kinds of signal that it reads."""
        return ()

    @property
    def layers(self) -> tuple[int, ...]:
        """The layers whose hidden states it reads."""
        return ()

    @property
    def kinds(self) -> dict[str, ScoreKind]:
        """What each score that it gives predicts, by name."""
        return {self.name: ScoreKind("episode", self.is_probability)}

    def predict_proba(self, steps: Steps) -> np.ndarray:
        """[steps, 2]: the chances of failure and of success."""
        if not self.is_probability:
            raise InputError(f"{self.name} only ranks steps. For a probability, wrap it in Recalibrated.")
        chance = self.decision_function(steps)
        return np.column_stack([1 - chance, chance])

    def scores(self, steps: Steps) -> list[float | None]:
        """`decision_function` as episode files hold it, with None for NaN."""
        values = self.decision_function(steps).tolist() if steps else []
        return [None if np.isnan(value) else value for value in values]

    def check(self, provenance: Provenance) -> None:
        """Refuse a policy other than the one that this was fitted to."""
        for mismatch in mismatches(self.provenance, provenance):
            if mismatch.expected:
                raise InputError(
                    f"{self.name} was fitted for {mismatch}. Fit it again with foresay baselines."
                )


def outcomes(success: ArrayLike, purpose: str = "fit on") -> np.ndarray:
    """The outcomes as an array. They are refused unless they hold both a win and a loss."""
    success = np.asarray(success, dtype=bool)
    if success.all() or not success.any():
        raise InputError(
            f"The steps to {purpose} all have the same outcome, so there is nothing to tell apart. "
            "Raise baselines.tasks, or choose tasks that the agent sometimes wins and sometimes loses."
        )
    return success
