"""`foresay rollout`"""

from pathlib import Path
from typing import Annotated

import typer

from .options import Assignments, Estimators, Source, comma_list, set_up_libraries

Escalate = Annotated[
    str | None,
    typer.Option(
        metavar="RUN|URL|MODULE:FUNCTION", help="Hand an episode that the gate refuses to this agent."
    ),
]
EscalateModel = Annotated[
    str | None, typer.Option(metavar="NAME", help="The model to ask for at that URL, if it has several.")
]
Candidates = Annotated[
    int, typer.Option("--best-of", metavar="N", help="Write N candidates at each step, and take the best.")
]
Choose = Annotated[
    str, typer.Option(metavar="SCORE|vote", help="The score that picks the candidate, or a majority vote.")
]


def rollout(
    source: Source,
    out: Annotated[Path, typer.Option(metavar="FILE.jsonl", help="Where the episodes go.")],
    split: Annotated[str, typer.Option(help="train, validation or test.")] = "test",
    tasks: Annotated[int | None, typer.Option(metavar="N", help="Play the split's first N tasks.")] = None,
    attempts: Annotated[int | None, typer.Option(metavar="G", help="Episodes for each task.")] = None,
    assignments: Assignments = None,
    gate: Annotated[
        Path | None, typer.Option(metavar="GATE.json", help="Stop before an action that it refuses.")
    ] = None,
    retries: Annotated[int, typer.Option(help="Play a stopped episode anew, up to this many times.")] = 0,
    handoff: Annotated[
        str | None, typer.Option(metavar="MODULE:FUNCTION", help="Call this with each refused step.")
    ] = None,
    escalate: Escalate = None,
    escalate_model: EscalateModel = None,
    best_of: Candidates = 1,
    choose: Choose = "stated",
    estimators: Estimators = None,
    signals: Annotated[
        str, typer.Option(metavar="A,B", help="Record logprobs, hidden, lens, agreement or fields.")
    ] = "",
    layers: Annotated[str, typer.Option(metavar="I,J", help="Whose hidden states to record, from 0.")] = "",
    replay: Annotated[
        Path | None, typer.Option(metavar="FILE.jsonl", help="Read these episodes again.")
    ] = None,
    server: Annotated[
        str | None, typer.Option(metavar="URL", help="An OpenAI-compatible endpoint to play.")
    ] = None,
) -> None:
    """Play tasks and record the episodes."""
    set_up_libraries()
    from ..common.imports import import_object
    from ..config.loading import parse_overrides
    from ..rollouts.rollout import rollout

    result = rollout(
        source,
        out,
        parse_overrides(assignments),
        split=split,
        tasks=tasks,
        attempts=attempts,
        gate=gate,
        retries=retries,
        handoff=import_object(handoff, "--handoff") if handoff else None,
        escalate=escalate,
        escalate_model=escalate_model,
        best_of=best_of,
        choose=choose,
        estimators=estimators or (),
        signals=comma_list(signals, str),
        layers=comma_list(layers, int),
        replay=replay,
        server=server,
    )
    endings = {"won": result.won, "failed": result.failed, "withheld": result.withheld, "lost": result.lost}
    print(f"Wrote {out}: {', '.join(f'{count:,} {ending}' for ending, count in endings.items() if count)}")
    if result.escalated:
        print(
            f"The stronger agent took over {result.escalated:,} withheld episodes and won "
            f"{result.won_after_escalating:,}, with {result.escalated_steps:,} of all {result.steps:,} steps."
        )
    if result.crashed:
        print(
            f"In {result.crashed:,} episodes the environment broke after the agent had acted, which fails it."
        )
    if result.first_error:
        print(f"The first error: {result.first_error.strip().splitlines()[-1]!r:.300}")
    if result.promise:
        print(result.promise)
