"""`foresay calls`"""

import json
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from .evaluate import AsJson, show
from .options import Assignments, Source, comma_list, set_up_libraries

calls = typer.Typer(help="Grade, rerank and self-train tool calls.", no_args_is_help=True)

Folder = Annotated[Path, typer.Option(metavar="FOLDER", help="The folder for all that it writes.")]


@calls.command()
def grade(
    path: Annotated[Path, typer.Argument(metavar="FILE", help="Requests or tool schemas, or their folder.")],
    tools: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The schemas for requests that list none.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Measure how hard each request's calls are, with no model."""
    from ..calls.grading import CUT_OFFS, LEVELS, grade_calls

    grades = grade_calls(path, tools)
    if as_json:
        print(json.dumps([asdict(each) for each in grades], indent=2))
    else:
        from rich.console import Console

        from ..evaluation.report.terminal import print_table

        rows = ([each.id, *(str(getattr(each, name)) for name in CUT_OFFS), each.level] for each in grades)
        print_table(Console(), ["", *(name.replace("_", " ") for name in CUT_OFFS), "level"], rows)
        counts = Counter(each.level for each in grades)
        print(", ".join(f"{counts[level]:,} {level}" for level in LEVELS))
    if lacking := sum(bool(each.missing_schemas) for each in grades):
        typer.echo(
            f"{lacking:,} requests call a tool with no schema, and are measured by their calls alone. "
            "Name a file of schemas with --tools.",
            err=True,
        )


@calls.command()
def rerank(
    source: Source,
    out: Folder,
    assignments: Assignments = None,
    samples: Annotated[int, typer.Option(help="How many calls to sample beside the greedy one.")] = 8,
    scores: Annotated[
        str, typer.Option(metavar="NAME,...", help="The scores to try, such as logprob,probe. Unset: all.")
    ] = "",
    layers: Annotated[
        str, typer.Option(metavar="N,...", help="The layers that probes choose from. Unset: two thirds up.")
    ] = "",
    split: Annotated[str, typer.Option(help="The requests to answer: test or unlabelled.")] = "test",
    server: Annotated[
        str | None, typer.Option(metavar="URL", help="An OpenAI-compatible endpoint that gives logprobs.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Pick or rebuild the best call out of a greedy one and several samples."""
    set_up_libraries()
    from ..config.loading import parse_overrides
    from ..evaluation.report.section import print_sections
    from ..experiments.tool_calls.rerank import rerank_calls

    result = rerank_calls(
        source,
        out,
        parse_overrides(assignments),
        samples=samples,
        scores=comma_list(scores, str),
        layers=comma_list(layers, int),
        split=split,
        server=server,
    )
    show(result, lambda _: print_sections(result.sections()), as_json, wrote=Path(result.calls))


@calls.command()
def self_train(
    source: Annotated[
        str, typer.Argument(metavar="RUN|PRESET", help="A run stands for the first fine-tuning.")
    ],
    out: Folder,
    assignments: Assignments = None,
    rounds: Annotated[int, typer.Option(help="Rounds of generating, filtering and fine-tuning.")] = 2,
    threshold: Annotated[float, typer.Option(help="The chance that the probe must give every field.")] = 0.8,
    score: Annotated[str, typer.Option(help="probe, probe-after or stack.")] = "probe",
    as_json: AsJson = False,
) -> None:
    """Fine-tune on the model's own calls: all of them, the likeliest, and those that a probe passes."""
    set_up_libraries()
    from ..config.loading import parse_overrides
    from ..evaluation.report.section import print_sections
    from ..experiments.tool_calls.self_train import self_train

    result = self_train(
        source, out, parse_overrides(assignments), rounds=rounds, threshold=threshold, score=score
    )
    show(result, lambda _: print_sections(result.sections()), as_json, wrote=out)
