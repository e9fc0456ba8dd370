"""`foresay export`"""

from pathlib import Path
from typing import Annotated

import typer

from .options import quieten_libraries
from .serve import BaseModelFolder


def export(
    source: Annotated[Path, typer.Argument(metavar="RUN", help="A finished run, or a checkpoint.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to write.")],
    episodes: Annotated[
        Path | None,
        typer.Option(metavar="FILE.jsonl", help="Measure it on these episodes. Unset: the run's test."),
    ] = None,
    gate: Annotated[Path | None, typer.Option(metavar="GATE.json", help="Include this gate.")] = None,
    push: Annotated[
        str | None,
        typer.Option(metavar="OWNER/NAME", help="Upload it to the Hub. A new repository is private."),
    ] = None,
    model: BaseModelFolder = None,
) -> None:
    """Write a trained agent as a folder that stands alone, with a model card and its measured calibration."""
    from ..serving.export import export

    quieten_libraries()
    exported = export(source, out, episodes=episodes, gate=gate, push=push, model=model)
    print(f"Wrote {exported.path}")
    if exported.url:
        print(f"Pushed it to {exported.url}")
