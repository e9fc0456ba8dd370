"""Any score turned into a probability, or a probability recalibrated."""

from dataclasses import dataclass
from typing import Literal, Self, get_args

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import softmax
from sklearn.isotonic import IsotonicRegression

from ..evaluation.metrics import brier
from .base import Estimator, Labelled, Steps, outcomes
from .models import Logistic, log_odds

Method = Literal["platt", "isotonic", "histogram", "kernel"]
METHODS: tuple[Method, ...] = get_args(Method)
_BINS = 25
_BANDWIDTHS = (0.25, 0.1, 0.5, 1.0, 4.0)  # in the scores' standard deviations; the first is the default


@dataclass
class Recalibrated(Estimator):
    """`score` is taken as it is, already fitted. Steps that it can't score stay unscored."""

    score: Estimator | None = None
    method: Method = "platt"
    line: Logistic | None = None  # For Platt scaling.
    knots: np.ndarray | None = None  # [2, points]: scores and chances. For a histogram, each bin's lower edge

    @property
    def needs(self) -> tuple[str, ...]:
        return self._score.needs

    @property
    def layers(self) -> tuple[int, ...]:
        return self._score.layers

    def fit(self, steps: Steps, success: ArrayLike, validation: Labelled | None = None) -> Self:
        values, success = self._readable(steps, success)
        success = outcomes(success)
        if self.method == "platt":
            self.line = Logistic.fit(self._as_feature(values), success, l2=1e-2)
        elif self.method == "isotonic":
            fitted = IsotonicRegression().fit(values, success.astype(float))
            self.knots = np.stack([fitted.X_thresholds_, fitted.y_thresholds_])
        elif self.method == "histogram":
            self.knots = _histogram(
                values, success, (0, 1) if self._score.is_probability else (min(values), max(values))
            )
        else:
            curves = [_kernel(values, success, width) for width in _BANDWIDTHS]
            other, held_out = self._readable(*validation) if validation else ((), ())
            losses = [brier(np.interp(other, *curve), held_out) if len(other) else 0 for curve in curves]
            self.knots = curves[int(np.argmin(losses))]
        return self

    def decision_function(self, steps: Steps) -> np.ndarray:
        values = self._score.decision_function(steps)
        if self.line:
            return self.line(self._as_feature(values))
        assert self.knots is not None, "fit it first"
        if self.method == "histogram":
            chances = self.knots[1][np.searchsorted(self.knots[0][1:], values, side="right")]
        else:
            chances = np.interp(values, *self.knots)
        return np.where(np.isnan(values), np.nan, chances)

    @property
    def _score(self) -> Estimator:
        assert self.score, "give it a score to recalibrate"
        return self.score

    def _readable(self, steps: Steps, success: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        values = self._score.decision_function(steps)
        return values[~np.isnan(values)], np.asarray(success)[~np.isnan(values)]

    def _as_feature(self, values: np.ndarray) -> np.ndarray:
        return (log_odds(values) if self._score.is_probability else values)[:, None]


def _histogram(values: np.ndarray, success: np.ndarray, span: tuple[float, float]) -> np.ndarray:
    """A bin that no step fell in gets the overall rate."""
    edges = span[0] + (span[1] - span[0]) * np.arange(_BINS) / _BINS
    bins = np.searchsorted(edges[1:], values, side="right")
    counts = np.bincount(bins, minlength=_BINS)
    return np.stack(
        [edges, np.where(counts, np.bincount(bins, success, _BINS) / counts.clip(min=1), success.mean())]
    )


def _kernel(values: np.ndarray, success: np.ndarray, width: float) -> np.ndarray:
    """Nadaraya-Watson regression with a Gaussian kernel, at the scores' percentiles."""
    points = np.unique(np.percentile(values, range(101)))
    distances = (points[:, None] - values) / (width * (values.std() or 1.0))
    return np.stack([points, (softmax(-0.5 * distances**2, axis=1) @ success).clip(0, 1)])
