"""An evaluation on one screen."""

from collections.abc import Iterator, Mapping

from rich.console import Console
from rich.text import Text

from ..benefit import BASELINE_NAMES, OURS
from ..protocol import AUROCS, Estimates
from ..result import Evaluation, RunResult
from ..runs import FEW_TASKS
from .labels import BASELINE_LABELS, LOOKS_AHEAD, METRIC_LABELS, WINDOW_LABELS
from .terminal import plain, print_notes, print_table

MAX_DIFFERENCE_NOTES = 5
IN_DEPTH = (*AUROCS, "brier", "ece", "ece_if_calibrated", "aurc", "top10_success")


def print_summary(result: Evaluation, console: Console | None = None) -> None:
    console = console or Console()
    for label, run in result.runs.items():
        console.print(plain(label, "bold") + plain(f": {describe_run(run)}"))
    console.print()
    if len(result.estimators) == 1 and len(result.runs) == 1:
        [windows], [run] = result.estimators.values(), result.runs.values()
        _print_in_depth(console, windows, run)
    else:
        _print_side_by_side(console, result)
    _print_differences(console, result)
    _print_choosing(console, result)
    alike: dict[str, list[str]] = {}
    for name, verdict in result.verdicts.items():
        alike.setdefault(verdict.text, []).append(name)
    for text, names in alike.items():
        console.print(plain(", ".join(names), "bold") + plain(f": {text}"))
    print_notes(console, all_notes(result))


def describe_run(run: RunResult) -> str:
    counts = {"task": run.tasks, "episode": run.episodes, "step": run.steps}
    if run.steps == run.episodes:
        del counts["step"]
    sizes = ", ".join(f"{count:,} {noun}{'s' * (count != 1)}" for noun, count in counts.items())
    parts = [sizes, f"success {run.success_rate:.2f}"]
    if run.lost:
        parts.append(f"{run.lost:,} more lost (success {run.success_if_lost_failed:.2f} if they failed)")
    if run.crashed:
        parts.append(f"{run.crashed:,} crashed, counted as failures")
    if run.prompts_cut:
        parts.append(f"prompt cut at {run.prompts_cut:,} of the steps")
    if run.replies_cut:
        parts.append(f"reply cut at {run.replies_cut:,} of the steps")
    return "; ".join(parts)


def all_notes(result: Evaluation) -> Iterator[str]:
    yield from dict.fromkeys(verdict.advice for verdict in result.verdicts.values() if verdict.advice)
    for name, windows in result.estimators.items():
        if share := windows["all"]["unreadable"].value:
            yield f"{name}: {100 * share:.3g}% of steps have no readable score, and are left out."
    if any(run.tasks < FEW_TASKS for run in result.runs.values()):
        yield f"With fewer than {FEW_TASKS} tasks, bootstrap intervals are too narrow."
    partial = [each.note for each in result.differences if each.note]
    yield from partial[:MAX_DIFFERENCE_NOTES]
    if more := len(partial[MAX_DIFFERENCE_NOTES:]):
        yield f"{more:,} more differences cover only part of the data. The JSON and the report say which part."
    yield from result.notes


def _print_in_depth(console: Console, windows: Estimates, run: RunResult) -> None:
    one_step = run.steps == run.episodes
    shown = {"all": WINDOW_LABELS["all"]} if one_step else WINDOW_LABELS
    beside = {"brier": ["constant"]}
    if not one_step:
        beside = {"auroc": ["depth", "depth_with_length"], "brier": ["constant", "depth"]}
    rows: list[list[str | Text]] = []
    for metric in IN_DEPTH:
        rows.append([METRIC_LABELS[metric], *(windows[window][metric].short for window in shown)])
        for baseline in beside.get(metric, []):
            cells = [run.baselines[baseline][window][metric].short for window in shown]
            rows.append([plain(cell, "dim") for cell in (f"  {BASELINE_LABELS[baseline]}", *cells)])
    print_table(console, ["[95% interval]", *shown.values()], rows)
    if not one_step:
        console.print(plain(LOOKS_AHEAD, "dim"))


def _print_side_by_side(console: Console, result: Evaluation) -> None:
    """The baselines are the first run's; the report and the JSON have every run's."""
    label, run = next(iter(result.runs.items()))
    one_step = run.steps == run.episodes
    columns = _columns(result)
    own_baselines = {name: own for each in result.runs.values() for name, own in each.own_baselines.items()}

    def baseline_rows(baselines: Mapping[str, Estimates], indent: str = "") -> list[list[str | Text]]:
        return [
            [
                plain(cell, "dim")
                for cell in (indent + BASELINE_LABELS[name], *_cells(baselines[name], columns))
            ]
            for name in (["constant"] if one_step else BASELINE_LABELS)
        ]

    rows: list[list[str | Text]] = []
    for name, windows in result.estimators.items():
        rows.append([name, *_cells(windows, columns)])
        if name in own_baselines:
            rows += baseline_rows(own_baselines[name], indent="  ")
    rows += baseline_rows(run.baselines)
    print_table(console, ["[95% interval]", *columns], rows)
    if own_baselines:
        console.print(plain("A score that has other steps has its own baselines, indented under it.", "dim"))
    if len(result.runs) > 1:
        console.print(plain(f"The baselines are on the episodes of {label}.", "dim"))
    if not one_step:
        console.print(plain(LOOKS_AHEAD, "dim"))


def _print_differences(console: Console, result: Evaluation) -> None:
    paired = [each for each in result.differences if each.is_given]
    if not paired:
        return
    reference = paired[0].reference
    paired = [each for each in paired if each.reference == reference]
    columns = _columns(result)
    header = [f"less {reference}", *columns]
    rows = [[each.name, *_cells(each.windows, columns)] for each in paired]
    if any(each.success_rate.value or each.success_rate.low or each.success_rate.high for each in paired):
        # The third figure gives way, so that the table still fits.
        header[-1] = "Success"
        for row, each in zip(rows, paired, strict=True):
            row[-1] = each.success_rate.short
    console.print()
    print_table(console, header, rows)


def _print_choosing(console: Console, result: Evaluation) -> None:
    chosen = {label: run.choosing for label, run in result.runs.items() if run.choosing}
    for label, benefit in chosen.items():
        whose = f"{label}, best" if len(result.runs) > 1 else "Best"
        leads = (f"{lead[-1]:+.2f} on {BASELINE_NAMES[name]}" for name, lead in benefit.leads.items())
        where = f", on {benefit.tasks:,} of the tasks" if benefit.tasks < result.runs[label].tasks else ""
        text = f"{where}: success {benefit.lines[OURS][-1].value:.2f}, which is {', '.join(leads)}."
        console.print(plain(f"{whose} of {benefit.x[-1]} attempts by {benefit.score}", "bold") + plain(text))
    if not chosen:
        console.print()


def _columns(result: Evaluation) -> dict[str, tuple[str, str]]:
    foresight = any(run.steps > run.episodes > run.tasks for run in result.runs.values())
    columns = {"Brier score": ("all", "brier"), "AUROC": ("all", "auroc")}
    if foresight:
        return columns | {"Early, depth-matched": ("early", "auroc_depth_matched")}
    return columns | {"ECE": ("all", "ece")}


def _cells(windows: Estimates, columns: Mapping[str, tuple[str, str]]) -> list[str]:
    found = (windows.get(window, {}).get(metric) for window, metric in columns.values())
    return [estimate.short if estimate else "" for estimate in found]
