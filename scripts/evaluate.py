"""`foresay evaluate`"""

import json
from pathlib import Path
from typing import Annotated

import typer

from ..episodes.errors import InputError

AsJson = Annotated[bool, typer.Option("--json", help="Print every figure as JSON.")]
Columns = Annotated[
    list[str] | None,
    typer.Option("--column", metavar="OURS=YOURS", help="Your name for a column, as in success=correct."),
]
Seed = Annotated[int, typer.Option(help="Seeds the resampling.")]


def evaluate(
    paths: Annotated[
        list[Path], typer.Argument(metavar="FILE|RUN...", help="Episode files, tables, chat logs or runs.")
    ],
    as_json: AsJson = False,
    report: Annotated[Path | None, typer.Option(metavar="FILE.html", help="Write a page with plots.")] = None,
    by: Annotated[str | None, typer.Option(metavar="COLUMN", help="Compare this column's values.")] = None,
    column: Columns = None,
    score: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="A table's column to judge as another score.")
    ] = None,
    resamples: Annotated[int, typer.Option(help="Resamples of the tasks behind each interval.")] = 1000,
    seed: Seed = 0,
) -> None:
    """Measure how far a confidence can be trusted, and what it knows."""
    from ..evaluation.evaluate import evaluate
    from ..evaluation.summary import print_summary

    result = evaluate(
        *paths,
        by=by,
        columns=renamed(column),
        scores=score or (),
        report=report,
        resamples=resamples,
        seed=seed,
    )
    if as_json:
        print_json(result.to_json())
    else:
        print_summary(result)
    if report:
        typer.echo(f"Wrote {report}", err=True)


def renamed(pairs: list[str] | None) -> dict[str, str]:
    columns = {}
    for pair in pairs or ():
        ours, _, yours = pair.partition("=")
        if not yours:
            raise InputError(f"--column takes OURS=YOURS, such as success=correct, and got {pair!r}.")
        columns[ours.strip()] = yours.strip()
    return columns


def print_json(content: object) -> None:
    print(json.dumps(content, indent=2, allow_nan=False))
