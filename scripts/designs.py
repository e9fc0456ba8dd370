"""`foresay designs`"""

from typing import Annotated

import typer


def designs(
    names: Annotated[
        list[str] | None, typer.Argument(metavar="[NAME|MODULE:FUNCTION]...", help="By default, all of ours.")
    ] = None,
) -> None:
    """Check reward designs: which confidence pays best, and whether failing on purpose pays."""
    from ..rewards.check import design_table

    print(design_table(names or ()))
