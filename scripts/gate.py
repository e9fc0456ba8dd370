"""`foresay gate fit`, `apply` and `audit`"""

from pathlib import Path
from typing import Annotated

import typer

from ..evaluation.windows import Window
from .evaluate import AsJson, BootstrapSeed, Columns, renamed, show

gate = typer.Typer(
    help="Choose a threshold below which the agent doesn't act, and check it.",
    no_args_is_help=True,
    rich_markup_mode=None,
)

GateFile = Annotated[Path, typer.Argument(metavar="GATE.json", help="From `foresay gate fit`.")]
EpisodesArgument = Annotated[
    Path, typer.Argument(metavar="FILE", help="Anything that `foresay evaluate` reads.")
]
Outcomes = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Join the outcomes on from this file, by id.")
]
ErrorCost = Annotated[
    float | None, typer.Option(help="The cost of an episode that is let through and fails.")
]
HandoffCost = Annotated[float | None, typer.Option(help="The cost of an episode that is withheld.")]
StepCost = Annotated[
    float | None, typer.Option(help="The cost of each action run in a failed or withheld episode.")
]


@gate.command()
def fit(
    path: EpisodesArgument,
    out: Annotated[Path, typer.Option(metavar="GATE.json", help="Where to write the gate.")],
    max_risk: Annotated[
        float | None, typer.Option(help="The share of passed episodes that may fail.")
    ] = None,
    keep_successes: Annotated[
        float | None, typer.Option(help="Stop episodes early, and keep at least this share of the successes.")
    ] = None,
    delta: Annotated[float, typer.Option(help="The chance that the promise is broken.")] = 0.1,
    error_cost: ErrorCost = None,
    handoff_cost: HandoffCost = None,
    step_cost: StepCost = None,
    score: Annotated[str, typer.Option(help="The estimator, or a table's column, to gate on.")] = "stated",
    window: Annotated[Window, typer.Option(help="Check all steps, the first three, or the first.")] = "all",
    column: Columns = None,
    outcomes: Outcomes = None,
    as_json: AsJson = False,
) -> None:
    """Choose a threshold on validation episodes: to stop early, under a maximum risk, or from costs."""
    from ..gate.fit import fit_gate
    from ..gate.summary import print_fitted

    fitted = fit_gate(
        path,
        out,
        max_risk=max_risk,
        keep_successes=keep_successes,
        delta=delta,
        error_cost=error_cost,
        handoff_cost=handoff_cost,
        step_cost=step_cost,
        score=score,
        window=window,
        columns=renamed(column),
        outcomes=outcomes,
    )
    show(fitted, print_fitted, as_json, wrote=out)


@gate.command()
def apply(
    gate_file: GateFile,
    path: EpisodesArgument,
    error_cost: ErrorCost = None,
    handoff_cost: HandoffCost = None,
    step_cost: StepCost = None,
    column: Columns = None,
    outcomes: Outcomes = None,
    seed: BootstrapSeed = 0,
    as_json: AsJson = False,
) -> None:
    """Replay episodes through a gate: coverage, risk, handoffs, cost and tokens saved."""
    from ..gate.apply import apply_gate
    from ..gate.summary import print_applied

    costs = {"error_cost": error_cost, "handoff_cost": handoff_cost, "step_cost": step_cost}
    show(
        apply_gate(gate_file, path, **costs, columns=renamed(column), outcomes=outcomes, seed=seed),
        print_applied,
        as_json,
    )


@gate.command()
def audit(
    gate_file: GateFile,
    path: EpisodesArgument,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE.csv", help="Write the sample, with its text.")
    ] = None,
    sample: Annotated[int, typer.Option(help="Episodes to draw from each side.")] = 10,
    column: Columns = None,
    outcomes: Outcomes = None,
    seed: BootstrapSeed = 0,
    as_json: AsJson = False,
) -> None:
    """Show drift and what the gate separates, and sample both sides for review."""
    from ..gate.audit import audit_gate
    from ..gate.summary import print_audit

    audited = audit_gate(
        gate_file, path, out, sample=sample, columns=renamed(column), outcomes=outcomes, seed=seed
    )
    show(audited, print_audit, as_json, wrote=out)
