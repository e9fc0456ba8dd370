"""`foresay data`"""

from typing import Annotated

import typer


def data(
    name: Annotated[str, typer.Argument(metavar="alfworld|webshop", show_default=False)],
    source: Annotated[
        str | None,
        typer.Option(
            "--from", metavar="PATH|URL", help="Take the files from a folder, an archive or a mirror."
        ),
    ] = None,
    catalogue: Annotated[
        str | None,
        typer.Option(
            metavar="small|full", help="WebShop's 1,000 products (the default), or all 1.18 million."
        ),
    ] = None,
) -> None:
    """Fetch, verify and index an environment's official files."""
    from ..envs.data import fetch_data

    print(fetch_data(name, source, catalogue))
