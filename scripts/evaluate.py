"""`foresay evaluate`"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from ..common.errors import InputError

AsJson = Annotated[bool, typer.Option("--json", help="Print every figure as JSON.")]
Columns = Annotated[
    list[str] | None,
    typer.Option(
        "--column",
        metavar="OURS=YOURS",
        help="Your name for a column, as in success=won. Write none if there is no such column.",
    ),
]
BootstrapSeed = Annotated[int, typer.Option(help="Seeds the bootstrap.")]


def evaluate(
    paths: Annotated[
        list[Path], typer.Argument(metavar="FILE|RUN...", help="Episode files, tables, chat logs or runs.")
    ],
    as_json: AsJson = False,
    report: Annotated[Path | None, typer.Option(metavar="FILE.html", help="Write a page with plots.")] = None,
    by: Annotated[str | None, typer.Option(metavar="COLUMN", help="Compare this column's values.")] = None,
    column: Columns = None,
    outcomes: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE", help="Join the outcomes on from this file, by id. Give one for each input."
        ),
    ] = None,
    score: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="A table's column to judge as another score.")
    ] = None,
    resamples: Annotated[
        int, typer.Option(help="Bootstrap resamples of the tasks behind each interval.")
    ] = 1000,
    seed: BootstrapSeed = 0,
) -> None:
    """Measure how far a confidence can be trusted, and what it knows."""
    from ..evaluation.evaluate import evaluate
    from ..evaluation.report.summary import print_summary

    result = evaluate(
        *paths,
        by=by,
        columns=renamed(column),
        outcomes=outcomes,
        scores=score or (),
        report=report,
        resamples=resamples,
        seed=seed,
    )
    show(result, print_summary, as_json, wrote=report)


def renamed(pairs: list[str] | None) -> dict[str, str]:
    columns = {}
    for pair in pairs or ():
        ours, _, yours = pair.partition("=")
        if not yours:
            raise InputError(f"--column takes OURS=YOURS, such as success=correct, and got {pair!r}.")
        columns[ours.strip()] = yours.strip()
    return columns


def show(result: Any, summarise: Callable[[Any], None], as_json: bool, wrote: Path | None = None) -> None:
    if as_json:
        print(json.dumps(result.to_json(), indent=2, allow_nan=False))
    else:
        summarise(result)
    if wrote:
        typer.echo(f"Wrote {wrote}", err=True)
