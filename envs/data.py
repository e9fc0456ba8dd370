"""Fetching an environment's official files."""

from pathlib import Path

from filelock import FileLock

from ..common.errors import InputError
from .alfworld.install import install as install_alfworld
from .cache import cache_folder
from .options import check_choice
from .webshop.install import install as install_webshop


def fetch_data(name: str, source: str | Path | None = None, catalogue: str | None = None) -> str:
    """Fetch, verify and index the files of "alfworld" or "webshop", and say what they hold.

    `source` is a folder or archive to take them from, or the address of a mirror that serves them under their
    official names. `catalogue` is WebShop's: "small" (the default) or "full".
    """
    check_choice("name", name, ("alfworld", "webshop"))
    mirror = source if isinstance(source, str) and source.startswith(("http://", "https://")) else None
    local = None if mirror or source is None else Path(source).expanduser().resolve()
    if local and not local.exists():
        raise InputError(
            f"{local}: no such file or folder. --from takes a folder, an archive or a web address."
        )
    home = cache_folder(name)
    with FileLock(home / ".lock"):
        if name == "webshop":
            report = install_webshop(home, local, mirror, catalogue)
        elif catalogue is None:
            report = install_alfworld(home, local, mirror)
        else:
            raise InputError("Only WebShop has catalogues. Leave --catalogue out.")
    return "\n".join([*report, f"The files are in {home}."])
