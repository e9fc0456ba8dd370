"""The table that ends a training run."""

from rich.console import Console

from ..result import Evaluation
from .terminal import print_notes, print_table


def print_before_and_after(result: Evaluation, console: Console | None = None) -> None:
    """Print an evaluation of the test episodes from before training, if any were played, and from after it."""
    console = console or Console()
    runs = list(result.runs.values())
    stated = [result.estimators[run.estimators[0]] if run.estimators else None for run in runs]
    less_depth = [run.less_depth[run.estimators[0]] if run.estimators else None for run in runs]
    depth = [run.baselines["depth"] for run in runs]
    figures = (
        ("Brier score", stated, "all", "brier"),
        ("  from depth alone", depth, "all", "brier"),
        ("  less depth alone", less_depth, "all", "brier"),
        ("Brier skill", stated, "all", "brier_skill"),
        ("ECE", stated, "all", "ece"),
        ("AUROC", stated, "all", "auroc"),
        ("  less depth alone", less_depth, "all", "auroc"),
        ("AUROC, first 3 steps", stated, "early", "auroc"),
        ("Unreadable confidences", stated, "all", "unreadable"),
    )
    rows = [["Success", *(f"{run.success_rate}" for run in runs)]]
    for label, by_run, window, metric in figures:
        rows.append([label, *(f"{windows[window][metric]}" if windows else "n/a" for windows in by_run)])
    mishaps = {
        "Crashed episodes (failures)": [(run.crashed, run.episodes) for run in runs],
        "Lost episodes (left out)": [(run.lost, run.episodes + run.lost) for run in runs],
        "Prompts cut": [(run.prompts_cut, run.steps) for run in runs],
        "Replies cut": [(run.replies_cut, run.steps) for run in runs],
    }
    for label, counts in mishaps.items():
        if any(count for count, _ in counts):
            rows.append([label, *(f"{count:,} of {total:,}" for count, total in counts)])
    console.print(f"\n{runs[-1].tasks:,} unseen tasks, {runs[-1].episodes:,} episodes", highlight=False)
    print_table(console, ["[95% interval]", *["before", "after"][-len(runs) :]], rows)
    verdicts = [result.verdicts[name] for name in runs[-1].estimators]
    print_notes(console, [*(f"{each.text} {each.advice}".strip() for each in verdicts), *result.notes])
