"""`foresay ablate`"""

from pathlib import Path
from typing import Annotated

import typer

from .evaluate import AsJson, show
from .options import Assignments, Preset, comma_list, set_up_libraries


def ablate(
    source: Preset,
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="The folder for the runs. Run again, it continues.")
    ],
    designs: Annotated[
        str, typer.Option(metavar="A,B", help="The reward designs to compare. foresay designs lists them.")
    ],
    seeds: Annotated[int, typer.Option(metavar="N", help="Runs of each design, and of the control.")] = 3,
    jobs: Annotated[
        int | None, typer.Option(help="How many runs go at once. By default, one for each GPU.")
    ] = None,
    stop_below: Annotated[
        float, typer.Option(min=0, max=1, help="For the gain from retrying: give up below this confidence.")
    ] = 0.3,
    assignments: Assignments = None,
    as_json: AsJson = False,
) -> None:
    """Compare reward designs with the untrained model and the control, over several seeds."""
    set_up_libraries()
    from ..config.loading import parse_overrides
    from ..evaluation.report.section import print_sections
    from ..experiments.ablation.run import ablate

    result = ablate(
        source,
        out,
        comma_list(designs, str),
        seeds,
        parse_overrides(assignments),
        jobs=jobs,
        stop_below=stop_below,
    )
    show(result, lambda _: print_sections(result.sections()), as_json, wrote=out / "report.html")
