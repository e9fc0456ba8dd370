"""A run's training, from its metrics.jsonl, as smoothed curves with the validation points."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl
from matplotlib.ticker import MaxNLocator

from ...common.json_files import read_records
from ...episodes.read import RUN_EPISODES
from ..resampling import Floats
from .plots import BLUE, GREEN, GREY, ORANGE, Plot, finish, new_axes

VALIDATION = "validation/"
PANELS = {
    "Success": ("success", "mean_confidence", "validation/success"),
    "Reward": ("reward",),
    "Brier score": ("brier", "validation/brier"),
    "Brier skill against depth alone": ("validation/brier_skill",),
    "ECE": ("validation/ece",),
    "Unreadable confidences": ("unreadable",),
    "Loss": ("loss",),
}
LABELS = {"success": "training", "brier": "training", "mean_confidence": "confidence"}
SMOOTHED_OVER = 0.15  # The share of the run that each point of a curve is the mean of.
MAX_DOTS = 500


def training_plots(episodes: Path) -> Iterator[Plot]:
    """The plots, if these are the test episodes of a run's folder. A panel with no figures is left out."""
    folder = episodes.absolute().parent.parent
    if folder / RUN_EPISODES != episodes.absolute() or not (folder / "metrics.jsonl").is_file():
        return
    records = [record for _, record in read_records(folder / "metrics.jsonl")[1]]

    def column(key: str) -> Floats:
        values = (record.get(key) for record in records)
        return np.array([each if isinstance(each, int | float) else np.nan for each in values], dtype=float)

    iterations = column("iteration")
    for title, keys in PANELS.items():
        series = {key: values for key in keys if np.isfinite(values := column(key)).any()}
        # A control states no number, and a sound run leaves none unread. Neither makes a curve.
        is_flat = "unreadable" in series and set(series["unreadable"]) in ({0}, {1})
        if series and not is_flat:
            yield _panel(title, iterations, series)


def smoothed(values: Floats, window: int) -> Floats:
    """The mean of the `window` values around each one. It is centred, so the curve doesn't lag."""
    return pl.Series(values).rolling_mean(window, min_samples=1, center=True).to_numpy()


def _panel(title: str, iterations: Floats, series: dict[str, Floats]) -> Plot:
    axes = new_axes("iteration", "")
    window = 2 * round(SMOOTHED_OVER * len(iterations) / 2) + 1
    colours, caption = iter((BLUE, GREEN)), ""
    for key, values in series.items():
        known = np.isfinite(values)
        x, y = iterations[known], values[known]
        if key.startswith(VALIDATION):
            axes.plot(x, y, "o-", color=ORANGE, markersize=4, linewidth=0.8, label="validation", zorder=3)
            continue
        colour, every = next(colours), len(x) // MAX_DOTS + 1
        axes.plot(x[::every], y[::every], ".", color=colour, markersize=3, alpha=0.3)
        axes.plot(x, smoothed(y, window), color=colour, label=LABELS.get(key, key))
        caption = f"Dots are iterations, and the curve is their mean over {window}." if window > 1 else ""
    if "validation/brier_skill" in series:
        axes.axhline(0, color=GREY, linestyle="--", linewidth=1, label="depth alone")
        caption = "Above 0, the number knows more than the step number does."
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    return finish(axes, title, caption)
