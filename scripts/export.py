"""`foresay export`"""

from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from ..common.errors import InputError
from ..common.outputs import check_output
from .options import set_up_libraries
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
    plain: Annotated[
        bool, typer.Option("--plain", help="Distil it into one ordinary model, and measure what that costs.")
    ] = False,
) -> None:
    """Write a trained agent as a folder that stands alone, with a model card and its measured calibration."""
    set_up_libraries()
    from ..serving.export import export

    if plain and (episodes or gate):
        raise InputError(
            "--plain makes a new model, which earlier episodes and gates don't fit. Leave them out."
        )
    with ExitStack() as held:
        if plain:
            from ..experiments.distillation import distil

            check_output(out, "export")
            out.parent.mkdir(parents=True, exist_ok=True)
            scratch = held.enter_context(TemporaryDirectory(prefix=".plain-", dir=out.parent))
            distilled = distil(source, Path(scratch, "plain"), {"model.name": model} if model else {})
            _print_cost(source, distilled.path)
            source = distilled.path
        exported = export(source, out, episodes=episodes, gate=gate, push=push, model=model)
    print(f"Wrote {exported.path}")
    if exported.url:
        print(f"Pushed it to {exported.url}")


def _print_cost(run: Path, plain: Path) -> None:
    from ..evaluation.report.section import print_sections
    from ..experiments.ablation.analysis import compare_arms

    print_sections(compare_arms({"agent": [run], "plain": [plain]}, against="agent").sections())
