"""`foresay baselines`"""

from pathlib import Path
from typing import Annotated

import typer

from .evaluate import AsJson, show
from .options import Assignments, Source, set_up_libraries


def baselines(
    source: Source,
    out: Annotated[
        Path, typer.Option(metavar="FILE.jsonl", help="The scored episodes. The report goes beside it.")
    ],
    assignments: Assignments = None,
    learning_curves: Annotated[
        bool, typer.Option("--learning-curves", help="Also fit on fewer tasks.")
    ] = False,
    on_checkpoint: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Judge on this run's or checkpoint's policy.")
    ] = None,
    on_env: Annotated[
        str | None, typer.Option(metavar="PRESET|FILE.toml", help="Judge in this preset's environment.")
    ] = None,
    leave_one_api_out: Annotated[
        bool, typer.Option("--leave-one-api-out", help="On tool calls: also judge MICE on APIs new to it.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Compare the stated confidence with logprobs, a probe and MICE, on the same episodes."""
    set_up_libraries()
    from ..config.loading import parse_overrides
    from ..evaluation.report.section import print_sections
    from ..experiments.baselines.run import baselines

    result = baselines(
        source,
        out,
        parse_overrides(assignments),
        learning_curves=learning_curves,
        on_checkpoint=on_checkpoint,
        on_env=on_env,
        leave_one_api_out=leave_one_api_out,
    )
    show(
        result,
        lambda _: print_sections(result.sections(), result.evaluation.notes),
        as_json,
        wrote=result.report,
    )
