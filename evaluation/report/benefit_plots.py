"""What a score would buy, drawn for the report or as one picture."""

import textwrap
from collections.abc import Mapping
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from ...common.errors import InputError
from ...common.outputs import check_output, writing_output
from ...common.sources import AnyPath
from ...episodes.read import read_log
from ..benefit import OURS, Benefit
from ..choosing import choosing
from ..runs import Run, runs_of
from ..stopping import step_costs
from ..tradeoffs import handing_off, stopping_early
from .plots import BLUE, GREEN, GREY, ORANGE, STYLE, Plot, as_arrays, finish, new_axes

PINK = "#cc79a7"
LINES = {  # The label, colour and style of each line but the score's own.
    "step_limit": ("step limit", ORANGE, "--"),
    "shortest": ("shortest", ORANGE, "--"),
    "logprob": ("logprob", GREEN, "--"),
    "vote": ("majority vote", PINK, "--"),
    "random": ("random", GREY, "--"),
    "best_possible": ("best possible", GREY, ":"),
}
STOP, HAND_OFF, CHOOSE = "Stop early", "Hand off", "Choose an attempt"
AXES = {
    STOP: ("successes kept", "{unit} saved"),
    HAND_OFF: ("episodes handed off", "failures caught"),
    CHOOSE: ("attempts chosen among", "success"),
}
NEEDS = {
    STOP: "episodes of several steps, and 10 tasks with each outcome",
    HAND_OFF: "10 tasks with each outcome",
    CHOOSE: "10 tasks with several attempts",
}


def plot_benefits(
    path: AnyPath,
    out: AnyPath,
    *,
    score: str | None = None,
    columns: Mapping[str, str] | None = None,
    outcomes: AnyPath | None = None,
    resamples: int = 1000,
    seed: int = 0,
) -> dict[str, Benefit]:
    """Draw what a score buys as one picture, and return the figures behind each of its panels.

    Args:
        path: Episodes in any form that `evaluate` reads.
        out: A .png or .svg file. It replaces nothing but an earlier picture that nobody has changed.
        score: The score to act on. By default it is the stated confidence, or else the file's first score.
        columns: The file's names for ours, such as `{"success": "won"}`.
        outcomes: A second file, whose outcomes are joined on by id.
        resamples: How many bootstrap resamples of the tasks lie behind each band.
        seed: Seeds the bootstrap.
    """
    kind = Path(out).suffix.lower().removeprefix(".")
    if kind not in ("png", "svg"):
        raise InputError(f"Can't tell how to draw {out}. End its name in .png or .svg.")
    check_output(out, "picture")
    log = read_log(
        path, columns=columns, outcomes=outcomes, scores=[score] if score and score != "stated" else []
    )
    [run] = runs_of(log, Path(path).name, True, resamples, seed)
    if (score := score or run.main_score) is None:
        raise InputError(f"{path} has no readable score, so there is nothing to draw.")
    found = benefits_of(run, score, choosing(run, score, columns))
    if not found:
        raise InputError(f"{path} has too little to draw. That takes {NEEDS[HAND_OFF]}.")
    with matplotlib.rc_context(STYLE), writing_output(out, "picture") as draft:
        figure = Figure(figsize=(4.3 * len(found), 4.7), layout="constrained")
        panels = figure.subplots(1, len(found), squeeze=False)[0]
        for axes, (use, benefit) in zip(panels, found.items(), strict=True):
            _draw(axes, use, benefit, run)
            axes.set_title(use, loc="left", fontweight="bold", fontsize=12, pad=44)
            axes.annotate(
                _headline(benefit), (0, 1), (0, 38), "axes fraction", "offset points", va="top", fontsize=9
            )
            axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.16), ncols=3, columnspacing=1)
        footer = f"{len(log.task_ids):,} tasks. Bands are 95% intervals. Every line's threshold is placed in hindsight."
        figure.supxlabel(textwrap.fill(footer, 55 * len(found)), fontsize=8.5, color=GREY)
        figure.savefig(draft, format=kind, dpi=150, metadata={"Date": None} if kind == "svg" else None)
    return found


def benefits_of(run: Run, score: str, chosen: Benefit | None) -> dict[str, Benefit]:
    """Each use that the episodes can show, under its title."""
    found = {STOP: stopping_early(run, score), HAND_OFF: handing_off(run, score), CHOOSE: chosen}
    return {use: benefit for use, benefit in found.items() if benefit}


def benefit_plot(use: str, benefit: Benefit, run: Run) -> Plot:
    axes = new_axes("", "", left=0.2)
    with matplotlib.rc_context(STYLE):
        _draw(axes, use, benefit, run)
    return finish(axes, use, benefit.note, finding=benefit.text)


def _headline(benefit: Benefit) -> str:
    claim = benefit.text.partition(". ")[0].replace("%, ", "%,\N{NO-BREAK SPACE}") + "."
    return textwrap.fill(claim if benefit.pays == "yes" else f"{claim} Not shown to beat every baseline.", 50)


def _draw(axes: Axes, use: str, benefit: Benefit, run: Run) -> None:
    x = np.array(benefit.x)
    value, low, high = as_arrays(benefit.lines[OURS])
    # Matplotlib would read a name between dollar signs as a formula, and hide one after an underscore.
    name = "confidence" if benefit.score == "stated" else benefit.score[:16].replace("$", r"\$").lstrip("_")
    axes.fill_between(x, low, high, color=BLUE, alpha=0.15, linewidth=0)
    axes.plot(x, value, color=BLUE, linewidth=2, label=name, zorder=3)
    axes.plot(benefit.judged_at, value[benefit.x.index(benefit.judged_at)], "o", color=BLUE, zorder=3)
    for key, (label, colour, style) in LINES.items():
        if key in benefit.lines:
            axes.plot(x, as_arrays(benefit.lines[key])[0], style, color=colour, linewidth=1.4, label=label)
    x_label, y_label = AXES[use]
    axes.set(xlabel=x_label, ylabel=y_label.format(unit=step_costs(run.log)[1]))
    axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(lambda share, _: f"{100 * share:.3g}%")
    if use == CHOOSE:
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    else:
        axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.set_ylim(bottom=0)
    if use == STOP:
        axes.invert_xaxis()
