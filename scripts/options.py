"""What the commands that run a model have in common."""

import gc
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, TypeVar

import typer

from ..common.errors import InputError

Item = TypeVar("Item")

Preset = Annotated[
    str, typer.Argument(metavar="PRESET|FILE.toml", help="A preset, such as quickstart, or a settings file.")
]
Source = Annotated[
    str, typer.Argument(metavar="RUN|PRESET", help="A run, a checkpoint, or a preset's untrained model.")
]
Assignments = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="KEY=VALUE", help="Change a setting, such as train.iterations=20. Repeatable."
    ),
]
Estimators = Annotated[
    list[Path] | None,
    typer.Option("--estimator", metavar="FILE|FOLDER", help="Also score with what foresay baselines saved."),
]


def comma_list(text: str, kind: Callable[[str], Item]) -> list[Item]:
    try:
        return [kind(part) for part in text.replace(",", " ").split()]
    except ValueError as error:
        raise InputError(f"{text!r} is not a list of whole numbers, such as 0,1,2.") from error


def set_up_libraries() -> None:
    """Import torch and transformers, and quieten them. A command calls it before its own imports."""
    # The imports make half a million objects that never die. Each full garbage collection would walk them all.
    gc.disable()
    from transformers.utils import logging

    from ..policy import policy  # noqa: F401

    gc.freeze()
    gc.enable()
    logging.set_verbosity_error()
    # Only transformers' own bars: `disable_progress_bar` would hide those of downloads too.
    logging.set_tqdm_hook(lambda bar, arguments, options: bar(*arguments, **options | {"disable": True}))
