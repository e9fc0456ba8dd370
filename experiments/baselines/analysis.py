"""Every estimator in one table, with what it costs, the probe's layers and learning curves."""

from collections.abc import Mapping
from dataclasses import dataclass

from ...evaluation.report.section import Curves, Points, Section
from ...evaluation.result import Evaluation


@dataclass(frozen=True)
class Fitting:
    milliseconds: Mapping[str, float]  # a step, for each estimator: its signals, then its prediction
    play_milliseconds: float  # a step of the rollout itself, which includes stating the confidence
    probe_layer: int
    probe_auroc_by_layer: Points  # on the tasks that chose the layer
    learning_curves: Mapping[str, Points]  # the test AUROC by the number of fitting tasks


def estimator_table(result: Evaluation, fitting: Fitting) -> Section:
    less_stated = {each.name: each.windows for each in result.differences if each.reference == "stated"}
    [run] = result.runs.values()
    lines = {"a constant": run.baselines["constant"], "depth alone": run.baselines["depth"]}
    rows = {
        name: [
            "" if (brier := windows["all"]["brier"].value) is None else f"{brier:.3f}",
            windows["early"]["auroc"],
            less_stated[name]["early"]["auroc"] if less_stated.get(name) else "",
            f"{fitting.milliseconds[name]:.1f}" if name in fitting.milliseconds else "",
        ]
        for name, windows in {**result.estimators, **lines}.items()
    }
    chosen = (
        f"On the validation tasks. The probe reads layer {fitting.probe_layer}, whose log loss was lowest."
    )
    curves = [Curves("The probe's AUROC by layer", chosen, "layer", {"probe": fitting.probe_auroc_by_layer})]
    if fitting.learning_curves:
        curves.append(
            Curves("Learning curves", "On the test tasks.", "fitting tasks", fitting.learning_curves)
        )
    note = f"ms a step, on top of {fitting.play_milliseconds:.0f} to play it."
    return Section("Every estimator", ["Brier", "Early AUROC", "less stated", "ms"], rows, note, curves)
