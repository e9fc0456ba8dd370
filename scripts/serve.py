"""`foresay serve`"""

from pathlib import Path
from typing import Annotated

import typer

from .options import Estimators, set_up_libraries
from .rollout import Candidates, Choose, Escalate, EscalateModel

TrainedAgent = Annotated[
    str, typer.Argument(metavar="RUN", help="A run, a checkpoint, an export, or an export's name on the Hub.")
]
BaseModelFolder = Annotated[
    str | None, typer.Option("--model", metavar="FOLDER", help="Where the base model is, if it has moved.")
]


def serve(
    source: TrainedAgent,
    port: Annotated[int, typer.Option(metavar="N", min=0, max=65535, help="0 takes any free port.")] = 8000,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Any but loopback needs a key in FORESAY_API_KEY.")
    ] = "127.0.0.1",
    gate: Annotated[
        Path | None, typer.Option(metavar="GATE.json", help="Say with each reply whether to hand off.")
    ] = None,
    escalate: Escalate = None,
    escalate_model: EscalateModel = None,
    best_of: Candidates = 1,
    choose: Choose = "stated",
    estimators: Estimators = None,
    temperature: Annotated[
        float | None, typer.Option(metavar="T", help="Unset: the gate's, or else training's. 0 is greedy.")
    ] = None,
    batch_requests: Annotated[int, typer.Option(metavar="N", help="The most to answer in one batch.")] = 64,
    cache_tokens: Annotated[
        int, typer.Option(metavar="N", help="Keep conversations cached up to this many tokens in all.")
    ] = 2**17,
    device: Annotated[
        str | None, typer.Option(help="Such as cuda:1. Unset: the GPU if there is one.")
    ] = None,
    model: BaseModelFolder = None,
) -> None:
    """Serve a trained agent as an OpenAI-style chat endpoint, with training's prompt and decoding."""
    set_up_libraries()
    from ..serving.server import serve

    serve(
        source,
        host=host,
        port=port,
        gate=gate,
        escalate=escalate,
        escalate_model=escalate_model,
        best_of=best_of,
        choose=choose,
        estimators=estimators or (),
        temperature=temperature,
        batch_requests=batch_requests,
        cache_tokens=cache_tokens,
        device=device,
        model=model,
    )
