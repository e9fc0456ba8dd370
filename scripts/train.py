"""`foresay train`, also as `accelerate launch -m foresay.scripts.train`."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from .errors import run_plainly
from .options import Assignments, Preset, set_up_libraries


def train(
    source: Preset,
    out: Annotated[Path, typer.Option(metavar="RUN", help="The folder for the run.")],
    assignments: Assignments = None,
    control: Annotated[
        str | None, typer.Option(metavar="format-only", help="Train the control: no loss on the confidence.")
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Continue the run in RUN, if there is one.")
    ] = False,
) -> None:
    """Train an agent, and test its confidence on unseen tasks before and after."""
    from ..config.loading import load_settings, parse_overrides

    settings = load_settings(source, parse_overrides(assignments) | ({"control": control} if control else {}))

    set_up_libraries()
    from ..evaluation.evaluate import evaluate
    from ..evaluation.report.before_after import print_before_and_after
    from ..rl.train import train

    try:
        run = train(settings, out, resume=resume)
    except KeyboardInterrupt as stop:
        print(f"\nStopped. To go on from what {out} holds, add --resume.", file=sys.stderr)
        raise typer.Exit(getattr(stop, "exit_code", 130)) from None
    if os.environ.get("RANK", "0") == "0":
        print_before_and_after(evaluate(*[run.before] * settings.test.before, run.after))
        print(f"\nFor plots and episodes to read: foresay evaluate {out} --report report.html")


if __name__ == "__main__":
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.command()(train)
    run_plainly(app)
