"""Smooth ECE (Blasiok and Nakkiran, arXiv:2309.12236): residuals under a reflected Gaussian kernel.

The discretisation follows the authors' relplot, so that figures can be compared with published ones.
There the ends of [0, 1] are not mirrored onto themselves, so a confidence of exactly 0 or 1 weighs half.
"""

import numpy as np

from .resampling import Bools, Draws, Floats, ratio

INTERVALS = 1000
SEARCH_STEPS = 10


def smooth_ece(confidence: Floats, success: Bools, draws: Draws) -> Floats:
    """The error in each draw, at the bandwidth where the data's own error equals the bandwidth."""
    residuals = _on_grid(confidence, confidence - success, draws)
    mass = _on_grid(confidence, np.ones_like(confidence), draws)

    def error(weights: Floats, residuals: Floats, mass: Floats, bandwidth: float) -> Floats:
        gap = np.abs(weights @ _smoothed(residuals, bandwidth)).sum(axis=1)
        return ratio(gap, weights @ _smoothed(mass, bandwidth).sum(axis=1))

    whole = np.ones((1, 1)), residuals.sum(axis=0, keepdims=True), mass.sum(axis=0, keepdims=True)
    narrow, wide = 0.0, 1.0
    for _ in range(SEARCH_STEPS):
        middle = (narrow + wide) / 2
        narrow, wide = (middle, wide) if error(*whole, middle)[0] > middle else (narrow, middle)
    return error(draws.weights, residuals, mass, wide)


def _on_grid(confidence: Floats, values: Floats, draws: Draws) -> Floats:
    """Each value split between the two grid points around its confidence: [blocks, INTERVALS + 1]."""
    left, past = _place(confidence)
    grid = draws.by_block(left, INTERVALS + 1, values * (1 - past))
    return grid + draws.by_block(left + 1, INTERVALS + 1, values * past)


def _smoothed(grid: Floats, bandwidth: float) -> Floats:
    """Convolve on the circle that mirroring makes, then read off evenly spaced points."""
    around = np.arange(2 * INTERVALS) / INTERVALS
    distance = np.minimum(around, 2 - around)
    kernel = np.exp(-0.5 * (distance / bandwidth) ** 2) * (distance <= 0.5)
    mirrored = np.concatenate([grid, grid[:, -2:0:-1]], axis=1)
    smooth = np.fft.irfft(np.fft.rfft(mirrored) * np.fft.rfft(kernel))
    left, past = _place(np.linspace(0, 1, min(max(200, round(10 / bandwidth)), INTERVALS + 1)))
    return smooth[:, left] * (1 - past) + smooth[:, left + 1] * past


def _place(points: Floats) -> tuple[np.ndarray, Floats]:
    left = np.minimum((points * INTERVALS).astype(np.intp), INTERVALS - 1)
    return left, points * INTERVALS - left
