"""`foresay overconfidence`"""

from pathlib import Path
from typing import Annotated

import typer

from .evaluate import AsJson, show
from .options import Assignments, set_up_libraries


def overconfidence(
    sources: Annotated[
        list[str], typer.Argument(metavar="RUN|PRESET...", help="Runs, checkpoints or untrained presets.")
    ],
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="The folder for the episodes. Run again, it continues.")
    ],
    search: Annotated[Path | None, typer.Option(metavar="QUESTIONS", help="Questions for search.")] = None,
    maths: Annotated[Path | None, typer.Option(metavar="QUESTIONS", help="Questions for code.")] = None,
    noise: Annotated[float, typer.Option(help="The chance that noisy search replaces a result.")] = 0.5,
    split: Annotated[str, typer.Option(help="train, validation or test.")] = "test",
    tasks: Annotated[int, typer.Option(metavar="N", help="At most so many questions of each kind.")] = 500,
    attempts: Annotated[int, typer.Option(metavar="G", help="Episodes for each question and set-up.")] = 1,
    assignments: Assignments = None,
    as_json: AsJson = False,
) -> None:
    """Compare overconfidence with no tool, with search, with noisy search and with code."""
    set_up_libraries()
    from ..config.loading import parse_overrides
    from ..evaluation.report.section import print_sections
    from ..experiments.overconfidence.run import overconfidence

    result = overconfidence(
        sources,
        out,
        parse_overrides(assignments),
        search=search,
        maths=maths,
        noise=noise,
        split=split,
        tasks=tasks,
        attempts=attempts,
    )
    show(result, lambda _: print_sections(result.sections()), as_json, wrote=out / "results.json")
