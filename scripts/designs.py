"""`foresay designs`"""

from typing import Annotated

import typer


def designs(
    names: Annotated[
        list[str] | None, typer.Argument(metavar="[NAME|MODULE:FUNCTION]...", help="By default, all of ours.")
    ] = None,
) -> None:
    """Check reward designs: what report pays best, and whether failing on purpose does."""
    from ..rewards.check import design_table

    print(design_table(names or ()))
