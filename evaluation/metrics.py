"""Each measure as a plain function of scores and outcomes, with no interval."""

import numpy as np
from numpy.typing import ArrayLike

from ..common.errors import InputError
from . import calibration, smoothing
from .ranking import Tally, levels_of
from .resampling import Bools, Draws, Floats


def auroc(scores: ArrayLike, success: ArrayLike) -> float:
    """Ties count half. NaN unless both outcomes occur."""
    return float(_tally(scores, success).auroc()[0])


def aurc(scores: ArrayLike, success: ArrayLike) -> float:
    """The area under the risk-coverage curve; lower is better."""
    return float(_tally(scores, success).aurc()[0])


def top_success(scores: ArrayLike, success: ArrayLike, share: float) -> float:
    """The success rate in the highest-scoring `share` of rows."""
    if not 0 < share <= 1:
        raise InputError(f"The share is {share}. It must be above 0 and at most 1.")
    return float(_tally(scores, success).top_success(share)[0])


def brier(confidence: ArrayLike, success: ArrayLike) -> float:
    return float(calibration.squared_errors(*checked(confidence, success)).mean())


def log_loss(confidence: ArrayLike, success: ArrayLike) -> float:
    """In nats, with the probability given to what happened floored at 0.001."""
    return float(calibration.log_losses(*checked(confidence, success)).mean())


def ece(confidence: ArrayLike, success: ArrayLike) -> float:
    """Ten equal bins [low, high), with 1.0 in the last."""
    confidence, success = checked(confidence, success)
    return float(calibration.Bins.of(confidence, success, Draws.whole(len(success))).ece()[0])


def smooth_ece(confidence: ArrayLike, success: ArrayLike) -> float:
    confidence, success = checked(confidence, success)
    return float(smoothing.smooth_ece(confidence, success, Draws.whole(len(success)))[0])


def etcu(confidence: ArrayLike, success: ArrayLike, threshold: float | None = None) -> float:
    """Expected tool-calling utility at one threshold, or averaged over 0.001 ... 0.999."""
    if threshold is not None and not 0 <= threshold < 1:
        raise InputError(f"The threshold is {threshold}. It must be at least 0 and below 1.")
    thresholds = calibration.ETCU_THRESHOLDS if threshold is None else np.array([threshold])
    return float(calibration.utilities(*checked(confidence, success), thresholds).mean())


def checked(scores: ArrayLike, success: ArrayLike, probability: bool = True) -> tuple[Floats, Bools]:
    scores, success = np.asarray(scores, dtype=float), np.asarray(success)
    if scores.ndim != 1 or scores.shape != success.shape or not scores.size:
        raise InputError(
            f"Got scores of shape {scores.shape} and outcomes of shape {success.shape}. "
            "Give two flat arrays of one length, at least 1."
        )
    if not np.isfinite(scores).all():
        raise InputError("Some scores are missing or infinite. Leave those rows out first.")
    if probability and not (scores.min() >= 0 and scores.max() <= 1):
        raise InputError("Some confidences are outside 0 to 1. Write 85% as 0.85.")
    if not ((success == 0) | (success == 1)).all():
        raise InputError("Some outcomes are neither 0 nor 1.")
    return scores, success.astype(bool)


def _tally(scores: ArrayLike, success: ArrayLike) -> Tally:
    scores, success = checked(scores, success, probability=False)
    return Tally.of(levels_of(scores), success, Draws.whole(len(success)))
