"""The `foresay` command. Each command imports its heavy parts only when it runs."""

import typer

from .ablate import ablate
from .baselines import baselines
from .calls import calls
from .check_gpu import check_gpu
from .data import data
from .designs import designs
from .errors import run_plainly
from .evaluate import evaluate
from .export import export
from .foresight import foresight
from .gate import gate
from .overconfidence import overconfidence
from .rollout import rollout
from .serve import serve
from .train import train

app = typer.Typer(
    help="Train an agent to state its chance of success, and measure how far that number can be trusted.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(train)
app.command()(rollout)
app.command()(evaluate)
app.add_typer(gate, name="gate")
app.command()(serve)
app.command()(export)
app.command()(baselines)
app.command()(foresight)
app.command()(designs)
app.command()(ablate)
app.command()(overconfidence)
app.add_typer(calls, name="calls")
app.command()(data)
app.command()(check_gpu)


def main() -> None:
    run_plainly(app)
