"""How well a probability matches what happened."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from .resampling import Bools, Draws, Floats, Measure, ratio

BINS = 10
LOG_LOSS_FLOOR = 0.001  # keeps one wrong 0 or 1 from making the loss infinite
ETCU_THRESHOLDS = np.arange(1, 1000) / 1000


def squared_errors(confidence: Floats, success: Bools) -> Floats:
    return (confidence - success) ** 2


def log_losses(confidence: Floats, success: Bools) -> Floats:
    return -np.log(np.maximum(np.where(success, confidence, 1 - confidence), LOG_LOSS_FLOOR))


def utilities(confidence: Floats, success: Bools, thresholds: Floats = ETCU_THRESHOLDS) -> Floats:
    """Acting when confidence > t earns 1 on a success and costs t / (1 - t) on a failure; averaged over t."""
    acted = np.searchsorted(thresholds, confidence)
    cost = np.concatenate([[0.0], np.cumsum(thresholds / (1 - thresholds))])
    return np.where(success, acted, -cost[acted]) / len(thresholds)


@dataclass(frozen=True)
class Bins:
    """Totals in equal bins [low, high), with 1.0 in the last, as shares of all rows: [draws, BINS]."""

    rows: Floats
    stated: Floats
    wins: Floats

    @classmethod
    def of(cls, confidence: Floats, success: Bools, draws: Draws) -> Self:
        # k / 10 is the very float that a stated 0.3 is; linspace's 0.30000000000000004 is not.
        bins = np.searchsorted(np.arange(1, BINS) / BINS, confidence, side="right")
        total = draws.sum()[:, None]
        return cls(*(ratio(draws.sum_by(bins, BINS, each), total) for each in (None, confidence, success)))

    def ece(self) -> Floats:
        return np.abs(self.stated - self.wins).sum(axis=1)

    def ece_if_calibrated(self) -> Measure:
        """The ECE that sampling noise alone gives: that of each resample's gaps, less the data's own."""
        gaps = self.stated - self.wins
        noise = np.abs(gaps[1:] - gaps[0]).sum(axis=1)
        if np.isnan(noise).all():
            return "it needs resamples of two tasks or more"
        return np.nanmean(noise, keepdims=True)

    def reliability(self) -> Floats:
        return ratio((self.stated - self.wins) ** 2, self.rows, otherwise=0.0).sum(axis=1)

    def resolution(self) -> Floats:
        expected = self.rows * self.wins.sum(axis=1, keepdims=True)
        return ratio((self.wins - expected) ** 2, self.rows, otherwise=0.0).sum(axis=1)

    def uncertainty(self) -> Floats:
        rate = self.wins.sum(axis=1)
        return rate * (1 - rate)
