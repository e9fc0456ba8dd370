"""A gate's fitting, replay and audit in the terminal."""

from rich.console import Console

from ..evaluation.report.labels import WINDOW_LABELS
from ..evaluation.report.terminal import plain, print_notes, print_table
from ..evaluation.resampling import Estimate
from ..evaluation.stopping import COUNTED, Schedule
from .apply import Applied
from .audit import Audit
from .gate import EarlyStop, Gate, Shortfall
from .savings import RULES, Savings, rule_labels

LABELS = {
    "coverage": "Coverage",
    "risk": "Risk",
    "risk_if_lost_failed": "  if the lost ones failed",
    "first_score": "Mean score at step 0",
    "first_unreadable": "Unreadable at step 0",
    "successes_kept": "Successes kept",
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
    elif gate.stops_nothing:
        console.print(plain("Nothing can be stopped. ", "bold") + plain(_why_nothing_stops(gate)))
    elif gate.early_stop and isinstance(gate.threshold, tuple):
        _print_early_stop(console, gate, gate.threshold, gate.early_stop)
        notes += [COUNTED[gate.early_stop.unit], *_cautions(gate)]
    else:
        rule = f" on {gate.score!r}, checked at {WINDOW_LABELS[gate.window]}."
        console.print(plain(f"Threshold {gate.threshold:g}", "bold") + plain(rule))
        console.print(plain(gate.promise()))
        shown = [name for name in ("coverage", "risk", "risk_if_lost_failed") if name in gate.validation]
        rows = [[LABELS[name], f"{gate.validation[name]}"] for name in shown]
        print_table(console, [f"On the {len(gate.tasks):,} fitting tasks", "[95% interval]"], rows)
        notes += _cautions(gate)
    if gate.lost:
        console.print(
            plain(
                f"{gate.lost:,} of the episodes were lost. {gate.counts_lost_as}. Play them again if you can."
            )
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
    if applied.cost["gate"].value is not None:
        rows += [[label, f"{applied.cost[name]}", ""] for name, label in COST_LABELS.items()]
    elif not applied.savings:
        notes = (*notes, "Give --error-cost and --handoff-cost to compare with always and never acting.")
    if applied.savings:
        _print_savings(console, applied.savings)
        rows = [row for row in rows if row[0] != "Steps saved"]  # It would count the step that was stopped.
    title = "Nothing can pass" if applied.threshold is None else "A threshold for each step"
    if isinstance(applied.threshold, int | float):
        title = f"Threshold {applied.threshold:g}"
    print_table(console, [title, "[95% interval]", ""], rows)
    print_notes(console, notes)


def print_audit(audit: Audit, console: Console | None = None) -> None:
    console = console or Console()
    if audit.savings:
        _print_savings(console, audit.savings)
    drift = [
        [LABELS[name], f"{each.fitted}", f"{each.now}", plain("moved" if each.moved else "", "bold")]
        for name, each in audit.drift.items()
    ]
    print_table(console, ["Drift", "when fitted", "now", ""], drift)
    if audit.promise_broken:
        fault = "Too few successes are kept" if audit.savings else "The risk is above the gate's maximum"
        console.print(plain(f"{fault}. Fit the gate again on recent tasks.", "bold"))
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


def _cautions(gate: Gate) -> list[str]:
    cautions = ["These figures flatter. Judge the gate on other tasks, with `foresay gate apply`."]
    if gate.provenance is None:
        cautions.append("The file records no model or prompt, so the gate can't refuse another.")
    return cautions


def _print_early_stop(console: Console, gate: Gate, schedule: Schedule, early_stop: EarlyStop) -> None:
    checked = [(step, threshold) for step, threshold in enumerate(schedule) if threshold is not None]
    spaced = checked[: -1 : len(checked) // MAX_STEPS_SHOWN + 1] + checked[-1:]
    listed = ", ".join(f"{threshold:.3g} at step {step}" for step, threshold in spaced)
    onwards = "" if schedule[-1] is None else " and after"
    console.print(plain("Stop early", "bold") + plain(f" when {gate.score!r} is below {listed}{onwards}."))
    console.print(plain(gate.promise()))
    rows = [
        [label, *(f"{gate.validation[RULES[rule] + figure]}" for figure in ("saved", "successes_kept"))]
        for rule, label in rule_labels(early_stop).items()
    ]
    header = [f"On the {len(gate.tasks):,} fitting tasks", f"{early_stop.unit} saved", "successes kept"]
    print_table(console, header, rows)


def _print_savings(console: Console, savings: Savings) -> None:
    def shown(estimate: Estimate | None) -> str:
        return estimate.short if estimate else ""

    rows = [
        [rule.label, *map(shown, (rule.saved, rule.successes_kept, rule.gate_saves_more_by))]
        for rule in savings.rules.values()
    ]
    print_table(
        console, ["[95% interval]", f"{savings.unit} saved", "successes kept", "the gate's lead"], rows
    )
    console.print(plain(savings.text))
    print_notes(console, [savings.counted])
    console.print()


def _why_nothing_passes(gate: Gate) -> str:
    if gate.guarantee is None:
        return "At these costs, no threshold is cheaper than handing off every episode."
    risk = f"keep the risk within {gate.guarantee.max_risk:g}"
    if gate.shortfall is None:
        return f"No threshold that is shown to {risk} is cheaper than handing off every episode."
    hopeless = "the episodes that score highest fail, or are lost, too often"
    return f"On these {len(gate.tasks):,} tasks, no threshold is shown to {risk}. " + _what_it_takes(
        gate.shortfall, "--max-risk", hopeless
    )


def _why_nothing_stops(gate: Gate) -> str:
    if gate.shortfall is None or gate.early_stop is None:
        return "No threshold that keeps the promise would save anything on these tasks."
    kept = f"keep {100 * gate.early_stop.keep_successes:g}% of the successes"
    hopeless = "too few episodes are known to succeed, beside those that are lost or lack a step"
    return f"On these {len(gate.tasks):,} tasks, no threshold is shown to {kept}. " + _what_it_takes(
        gate.shortfall, "--keep-successes", hopeless
    )


def _what_it_takes(shortfall: Shortfall, option: str, why_hopeless: str) -> str:
    now = f"They certify no other {option} either."
    if shortfall.certifiable is not None:
        now = f"They do certify {option} {shortfall.certifiable:g}."
    if shortfall.tasks_needed is None:
        return f"{now} More tasks like them are unlikely to help, since {why_hopeless}."
    return f"{now} What you asked for would take about {shortfall.tasks_needed:,} tasks like them."
