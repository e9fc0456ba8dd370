"""What a comparison of estimators adds to an evaluation: their costs, the probe's layers, and learning curves."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rich.console import Console

from .result import Evaluation, as_json
from .terminal import print_notes, print_table

Points = Sequence[tuple[int, float]]


@dataclass(frozen=True)
class Appendix:
    milliseconds: Mapping[str, float]  # a step, for each estimator: its signals, then its prediction
    play_milliseconds: float  # a step of the rollout itself, which includes stating the confidence
    probe_layer: int
    probe_auroc_by_layer: Points  # on the tasks that chose the layer
    learning_curves: Mapping[str, Points]  # the test AUROC by the number of fitting tasks

    def to_json(self) -> dict[str, Any]:
        return as_json(self)


def print_baselines(result: Evaluation, appendix: Appendix, console: Console | None = None) -> None:
    console = console or Console()
    less_stated = {each.name: each.windows for each in result.differences}
    rows = [
        [
            name,
            _value(windows["all"]["brier"].value),
            f"{windows['early']['auroc']:.2f}",
            f"{less_stated[name]['early']['auroc']:+.2f}" if less_stated.get(name) else "",
            f"{appendix.milliseconds.get(name, 0):.1f}",
        ]
        for name, windows in result.estimators.items()
    ]
    [run] = result.runs.values()
    for name, label in (("constant", "a constant"), ("depth", "depth alone")):
        windows = run.baselines[name]
        rows.append(
            [label, _value(windows["all"]["brier"].value), f"{windows['early']['auroc']:.2f}", "", ""]
        )
    print_table(console, ["[95% interval]", "Brier", "Early AUROC", "less stated", "ms/step"], rows)
    notes = [
        f"Playing a step took {appendix.play_milliseconds:.0f} ms. The probe reads layer {appendix.probe_layer}."
    ]
    print_notes(console, [*notes, *result.notes])


def _value(value: float | None) -> str:
    return "" if value is None else f"{value:.3f}"
