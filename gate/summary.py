"""A gate's fitting, replay and audit in the terminal."""

from rich.console import Console

from ..evaluation.report.labels import WINDOW_LABELS
from ..evaluation.report.terminal import plain, print_notes, print_table
from .apply import Applied
from .audit import Audit
from .gate import Gate
from .risk import fewest_tasks

LABELS = {
    "coverage": "Coverage",
    "risk": "Risk",
    "risk_if_lost_failed": "  if the lost ones failed",
    "first_score": "Mean score at step 0",
    "first_unreadable": "Unreadable at step 0",
}
COST_LABELS = {
    "gate": "Cost of an episode",
    "always_act": "  always acting",
    "never_act": "  never acting",
    "saved_on_always": "  saved on always acting",
    "saved_on_never": "  saved on never acting",
}
MAX_STEPS_SHOWN = 8


def print_fitted(gate: Gate, console: Console | None = None) -> None:
    console = console or Console()
    notes = list(gate.notes)
    if gate.threshold is None:
        console.print(plain("Nothing can pass. ", "bold") + plain(_why_nothing_passes(gate)))
    else:
        rule = f" on {gate.score!r}, checked at {WINDOW_LABELS[gate.window]}."
        console.print(plain(f"Threshold {gate.threshold:g}", "bold") + plain(rule))
        console.print(plain(gate.promise()))
        shown = [name for name in ("coverage", "risk", "risk_if_lost_failed") if name in gate.validation]
        rows = [[LABELS[name], f"{gate.validation[name]}"] for name in shown]
        print_table(console, [f"On the {len(gate.tasks):,} fitting tasks", "[95% interval]"], rows)
        notes.append("These figures flatter. Judge the gate on other tasks, with `foresay gate apply`.")
        if gate.provenance is None:
            notes.append("The file records no model or prompt, so the gate can't refuse another.")
    if gate.lost:
        effect = (
            "The guarantee counts them as passed and failed" if gate.guarantee else "The costs leave them out"
        )
        console.print(
            plain(f"{gate.lost:,} of the episodes were lost. {effect}. Play them again if you can.")
        )
    print_notes(console, notes)


def print_applied(applied: Applied, console: Console | None = None) -> None:
    console = console or Console()
    at_steps = [f"{count:,} at step {step}" for step, count in applied.handoffs_by_step.items()]
    if later := sum(list(applied.handoffs_by_step.values())[MAX_STEPS_SHOWN:]):
        at_steps[MAX_STEPS_SHOWN:] = [f"{later:,} later"]
    rows = [
        ["Coverage", f"{applied.coverage}", f"{applied.passed:,} of {applied.episodes:,} episodes"],
        ["Risk", f"{applied.risk}", f"{applied.failures_let_through:,} let through and failed"],
        ["  with no gate", f"{applied.risk_with_no_gate}", ""],
        ["Handoffs", f"{applied.handoffs:,}", ", ".join(at_steps)],
        ["Steps saved", f"{applied.steps_saved:,}", f"of {applied.steps:,}"],
    ]
    if applied.lost:
        rows.insert(
            2, [LABELS["risk_if_lost_failed"], f"{applied.risk_if_lost_failed}", f"{applied.lost:,} lost"]
        )
    notes = applied.notes
    if applied.cost["gate"].value is None:
        notes = (*notes, "Give --error-cost and --handoff-cost to compare with always and never acting.")
    else:
        rows += [[label, f"{applied.cost[name]}", ""] for name, label in COST_LABELS.items()]
    title = "Nothing can pass" if applied.threshold is None else f"Threshold {applied.threshold:g}"
    print_table(console, [title, "[95% interval]", ""], rows)
    print_notes(console, notes)


def print_audit(audit: Audit, console: Console | None = None) -> None:
    console = console or Console()
    drift = [
        [LABELS[name], f"{each.fitted}", f"{each.now}", plain("moved" if each.moved else "", "bold")]
        for name, each in audit.drift.items()
    ]
    print_table(console, ["Drift", "when fitted", "now", ""], drift)
    if audit.promise_broken:
        console.print(plain("The risk is above the gate's maximum. Fit it again on recent tasks.", "bold"))
    console.print()
    separation = audit.separation
    gaps = [
        ["Success, passed less withheld", f"{separation.overall}"],
        ["  within a task", f"{separation.within_task}"],
        ["The score's depth-matched AUROC", f"{separation.auroc_depth_matched}"],
    ]
    print_table(console, ["Separation", "[95% interval]"], gaps)
    console.print(plain(separation.text))
    if audit.sample:
        console.print()
        outcomes = {True: "success", False: "failure", None: "unknown"}
        rows = [
            [
                *(each.side, each.task_id[:40], each.attempt[:10], str(each.line), str(each.step)),
                *("none" if each.score is None else f"{each.score:.3g}", outcomes[each.success]),
            ]
            for each in audit.sample
        ]
        print_table(console, ["To review", "task", "attempt", "line", "step", "score", "outcome"], rows)
    print_notes(console, audit.notes)


def _why_nothing_passes(gate: Gate) -> str:
    if gate.guarantee is None:
        return "At these costs, no threshold is cheaper than handing off every episode."
    cheaper = " and is cheaper than handing off" if gate.costs else ""
    return (
        f"On these {len(gate.tasks):,} tasks, no threshold is shown to keep the risk within "
        f"{gate.guarantee.max_risk:g}{cheaper}. That takes at least {fewest_tasks(gate.guarantee):,} tasks "
        "passing with no failure, and more with some. Collect more tasks, or allow more risk."
    )
