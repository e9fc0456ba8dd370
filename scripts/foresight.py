"""`foresay foresight`"""

from typing import Annotated

import typer

from .evaluate import AsJson, show
from .options import Assignments, Estimators, Source, comma_list, set_up_libraries


def foresight(
    source: Source,
    split: Annotated[str, typer.Option(help="train, validation or test.")] = "test",
    tasks: Annotated[int, typer.Option(help="Play the split's first so many tasks.")] = 20,
    attempts: Annotated[int, typer.Option(help="Episodes for each task.")] = 4,
    steps: Annotated[
        str, typer.Option(metavar="I,J", help="The steps to fork at, counted from 0.")
    ] = "0,1,2",
    forks: Annotated[
        int, typer.Option(metavar="K", help="The ceiling is given at K and 2K forks a step.")
    ] = 32,
    estimators: Estimators = None,
    assignments: Assignments = None,
    as_json: AsJson = False,
) -> None:
    """Fork episodes to find the true chance of success, and judge each score against it."""
    set_up_libraries()
    from ..config.loading import parse_overrides
    from ..experiments.foresight.analysis import print_foresight
    from ..experiments.foresight.run import foresight

    result = foresight(
        source,
        parse_overrides(assignments),
        split=split,
        tasks=tasks,
        attempts=attempts,
        steps=comma_list(steps, int),
        forks=forks,
        estimators=estimators or (),
    )
    show(result, print_foresight, as_json)
