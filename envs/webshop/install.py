"""Putting WebShop's files where `catalogue=...` looks for them, and indexing them."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from ...common.errors import InputError
from ..base import SPLITS
from ..download import OfficialFile, download
from ..options import check_choice
from .catalogue import TaskIds
from .files import COLOURS_URL, ShopFiles, catalogue_in, find_files
from .goals import KINDS
from .indexing import open_catalogue

# The authors' Google Drive files are gone. This is a third party's copy, so the checksums decide what is kept.
_HUB_COPY = (
    "https://huggingface.co/datasets/YWZBrandon/webshop-data/resolve/ce990fff5aee388db2706f07820c578ab68e0453"
)


def _on_the_hub(name: str, sha256: str) -> OfficialFile:
    return OfficialFile(name, f"{_HUB_COPY}/{name}", sha256)


_HUMAN_REQUESTS = _on_the_hub(
    "items_human_ins.json",
    "cf78667548a71786e1d9049c24b802e48e1084ad4bb021cae56ce1f6d96954a3",
)
_COLOUR_WORDS = OfficialFile("normalize.py", COLOURS_URL, sha256=None)  # the commit in its address pins it
OFFICIAL_FILES = {  # in the order of ShopFiles
    "small": (
        _on_the_hub(
            "items_shuffle_1000.json",
            "30a4765c3a327af72d9a9a95a6b2486d516f0fa1d3ecd83681901ce82a21b269",
        ),
        _on_the_hub(
            "items_ins_v2_1000.json",
            "f88a36314a397b53b3d9c3fa5878e5f7b26d35019a51ec83fbedeca61a948f6f",
        ),
        _HUMAN_REQUESTS,
        _COLOUR_WORDS,
    ),
    "full": (
        _on_the_hub(
            "items_shuffle.json",
            "2ef591d65df3af89e972ab72468eb82cbf124d876552d9f3678667edd620a6c8",
        ),
        _on_the_hub(
            "items_ins_v2.json",
            "1d36af476bdb8f82a5da62bd8acdabe54cd8de2fa84010d37da5c4890feb447e",
        ),
        _HUMAN_REQUESTS,
        _COLOUR_WORDS,
    ),
}


def install(home: Path, source: Path | None, mirror: str | None, catalogue: str | None) -> list[str]:
    """Returns the lines of a report. Files already in `home` stay until the new ones are indexed."""
    catalogue = catalogue or (catalogue_in(source) if source else "small")
    check_choice("catalogue", catalogue, OFFICIAL_FILES)
    installed = home / catalogue
    if source:
        with TemporaryDirectory(dir=home, prefix=".") as scratch:
            draft = Path(scratch) / catalogue
            draft.mkdir()
            for path in filter(None, find_files(source, catalogue)):
                shutil.copyfile(path, draft / path.name)
            try:
                return _adopt(draft, installed, catalogue)
            except InputError as error:
                raise InputError(str(error).replace(str(draft), str(source))) from error
    if mirror is None and installed.is_dir():
        return _report(find_files(installed, catalogue), catalogue)
    draft = home / f".{catalogue}.partial"  # outlives a failure, so that the next attempt goes on from there
    draft.mkdir(exist_ok=True)
    for file in OFFICIAL_FILES[catalogue]:
        download(file, draft, mirror)
    return _adopt(draft, installed, catalogue)


def _adopt(draft: Path, installed: Path, catalogue: str) -> list[str]:
    report = _report(find_files(draft, catalogue), catalogue)
    shutil.rmtree(installed, ignore_errors=True)
    draft.rename(installed)
    return report


def _report(files: ShopFiles, catalogue: str) -> list[str]:
    shop = open_catalogue(files)
    lines = [
        f"{path.name}: {'the official file' if file.matches(path) else 'read, but not the official file'}"
        for file, path in zip(OFFICIAL_FILES[catalogue], files, strict=True)
        if path and file.sha256
    ]
    for kind in KINDS:
        sizes = (f"{len(TaskIds(shop, kind, 'product', split)):,} {split}" for split in SPLITS)
        lines.append(f"{kind} goals: {', '.join(sizes)}")
    return [*lines, f'To use it, set `catalogue` to "{catalogue}".']
