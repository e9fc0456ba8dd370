"""The report's plots, each a small SVG that can stand alone at phone width."""

import io
from base64 import b64encode
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ..calibration import BINS, Bins
from ..protocol import AUROCS, Estimates, Steps
from ..ranking import Tally, levels_of
from ..resampling import Draws, Estimate, Floats, ratio
from .labels import WINDOW_LABELS
from .section import Curves

BLUE, ORANGE, GREEN, GREY = "#0072b2", "#d55e00", "#009e73", "#6b7280"  # told apart with colour blindness
RUNGS = ("pooled", "between\ntasks", "within\na task", "depth-\nmatched")
MAX_STEPS_PLOTTED = 100
STYLE: dict[Any, Any] = {
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.size": 10,
    "legend.fontsize": 8.5,
    "legend.frameon": False,
    "svg.hashsalt": "foresay",  # the same input gives the same bytes
}


@dataclass(frozen=True)
class Plot:
    title: str
    caption: str
    uri: str
    finding: str = ""


def ladder(windows: Estimates, baselines: Mapping[str, Estimates]) -> Plot:
    axes = new_axes("AUROC", "", left=0.22)
    rungs = np.arange(len(AUROCS))
    for shift, colour, (window, label) in zip(
        (-0.2, 0, 0.2), (BLUE, ORANGE, GREEN), WINDOW_LABELS.items(), strict=True
    ):
        value, low, high = as_arrays([windows[window][metric] for metric in AUROCS])
        axes.hlines(rungs + shift, low, high, color=colour)
        axes.plot(value, rungs + shift, "o", color=colour, markersize=4, label=label)
    for name, marker, label in (("depth", "x", "depth alone"), ("depth_with_length", "+", "depth + length")):
        value, _, _ = as_arrays([baselines[name]["all"][metric] for metric in AUROCS])
        axes.plot(value, rungs - 0.2, marker, color=GREY, label=label)
    axes.axvline(0.5, color=GREY, linestyle=":", linewidth=1)
    axes.set_yticks(rungs, RUNGS)
    axes.set(ylim=(len(AUROCS) - 0.5, -0.5), xlim=(min(axes.get_xlim()[0], 0.4), 1.02))
    caption = "Only the last rung is foresight about one attempt. Grey marks are baselines on all steps."
    return finish(axes, "The ladder of AUROCs", caption)


def reliability(confidence: Floats, steps: Steps) -> Plot:
    axes = new_axes("stated chance", "success rate")
    bins = Bins.of(confidence, steps.success, steps.draws)
    used = bins.rows[0] > 0
    stated = ratio(bins.stated, bins.rows)[0, used]
    value, low, high = _band(ratio(bins.wins, bins.rows)[:, used])
    axes.bar(
        (np.arange(BINS) + 0.5) / BINS, bins.rows[0], 0.95 / BINS, color="#dde1e6", label="share of steps"
    )
    axes.plot([0, 1], [0, 1], ":", color=GREY, linewidth=1, label="calibrated")
    axes.vlines(stated, low, high, color=BLUE)
    axes.plot(stated, value, "o-", color=BLUE, markersize=4, label="observed")
    axes.set(xlim=(-0.02, 1.02), ylim=(0, 1.02))
    return finish(axes, "Reliability", "Points below the diagonal are overconfident.")


def risk_coverage(score: Floats, steps: Steps) -> Plot:
    axes = new_axes("coverage: share of steps kept", "risk: share that fail")
    coverage = np.linspace(0.01, 1, 100)
    for values, colour, style, label in (
        (score, BLUE, "-", "score"),
        (-steps.step, GREY, "--", "depth alone"),
    ):
        tally = Tally.of(levels_of(values), steps.success, Draws.whole(len(values)))
        risk = [1 - tally.top_success(share)[0] for share in coverage]
        axes.plot(coverage, risk, style, color=colour, label=label)
    best = np.maximum(0, 1 - steps.success.mean() / coverage)
    axes.plot(coverage, best, ":", color=GREY, linewidth=1, label="best possible")
    axes.set(xlim=(0, 1), ylim=(-0.02, 1.02))
    return finish(axes, "Risk and coverage", "Keeping the highest-scoring steps first. Lower is better.")


def over_steps(score: Floats, steps: Steps) -> Plot:
    axes = new_axes("step", "mean score")
    for outcome, colour, label in ((True, BLUE, "successes"), (False, ORANGE, "failures")):
        rows = (steps.success == outcome) & (steps.step < MAX_STEPS_PLOTTED)
        if rows.any():
            draws, step = steps.draws[rows], steps.step[rows]
            width = int(step.max()) + 1
            value, low, high = _band(ratio(draws.sum_by(step, width, score[rows]), draws.sum_by(step, width)))
            axes.fill_between(np.arange(width), low, high, color=colour, alpha=0.15, linewidth=0)
            axes.plot(value, "o-", color=colour, markersize=3, label=label)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return finish(axes, "Score over steps", "A gap that opens early is one that a gate can use.")


def auroc_curves(curves: Curves) -> Plot:
    axes = new_axes(curves.x, "AUROC")
    for colour, (label, points) in zip(
        (BLUE, ORANGE, GREEN, GREY, "black"), curves.lines.items(), strict=False
    ):
        axes.plot(*zip(*points, strict=True), "o-", color=colour, markersize=3, label=label)
    axes.axhline(0.5, color=GREY, linestyle=":", linewidth=1)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return finish(axes, curves.title, curves.caption)


def new_axes(x: str, y: str, left: float = 0.17) -> Axes:
    """Fixed margins, as working out a layout would take most of the report's time."""
    with matplotlib.rc_context(STYLE):
        axes = Figure(figsize=(3.9, 3.4)).add_axes((left, 0.14, 0.97 - left, 0.72))
        axes.set(xlabel=x, ylabel=y)
    return axes


def finish(axes: Axes, title: str, caption: str, finding: str = "") -> Plot:
    svg = io.BytesIO()
    figure = axes.get_figure(root=True)
    assert figure is not None
    with matplotlib.rc_context(STYLE):
        if axes.get_legend_handles_labels()[0]:
            figure.legend(loc="upper center", ncols=3, columnspacing=1, handletextpad=0.4, handlelength=1.5)
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return Plot(title, caption, "data:image/svg+xml;base64," + b64encode(svg.getvalue()).decode(), finding)


def _band(draws: Floats) -> Floats:
    """From [draws, points] to each point's value, low and high."""
    return as_arrays([Estimate.of(point) for point in draws.T])


def as_arrays(estimates: Sequence[Estimate]) -> Floats:
    """The values, the lows and the highs, with NaN for any that is missing."""
    return np.array([(each.value, each.low, each.high) for each in estimates], dtype=float).T
