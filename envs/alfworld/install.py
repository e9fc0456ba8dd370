"""Putting ALFWorld's games where `data=None` looks for them."""

import lzma
import shutil
import tarfile
import zipfile
import zlib
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

from ...common.errors import InputError
from ..download import OfficialFile, download
from .files import GAME_FILE, RELEASE, game_paths, read_game

# The text games alone. The release's other archives serve the visual tasks.
GAMES = OfficialFile(
    "json_2.1.3_tw-pddl.zip",
    "https://github.com/alfworld/alfworld/releases/download/0.4.2/json_2.1.3_tw-pddl.zip",
    "5df77ea759f2211a4106082839ddbbb790f1ba4e7d097ed732cf453f72aa36cf",
)


def install(home: Path, source: Path | None, mirror: str | None) -> list[str]:
    """Returns the lines of a report. The games already in `home` stay until the new ones have been read."""
    if source is None and mirror is None and (home / RELEASE).is_dir():
        return _count_games(home / RELEASE)
    origin = _games_in(source) if source else download(GAMES, home, mirror)
    with TemporaryDirectory(dir=home, prefix=".") as scratch:
        draft = Path(scratch) / "new" / RELEASE
        if origin.is_dir():
            for game in origin.glob(f"*/*/*/{GAME_FILE}"):
                copy = draft / game.relative_to(origin)
                copy.parent.mkdir(parents=True)
                shutil.copyfile(game, copy)
        else:
            _unpack(origin, draft.parent)
        try:
            report = _count_games(draft)
        except InputError as error:
            raise InputError(str(error).replace(str(draft), str(origin))) from error
        if (home / RELEASE).exists():
            (home / RELEASE).rename(Path(scratch) / "old")
        draft.rename(home / RELEASE)
    official = origin.is_file() and GAMES.matches(origin)
    if source is None:
        origin.unlink()
    return [
        f"{origin.name}: {'the official archive' if official else 'read, but not the official archive'}",
        *report,
    ]


def _games_in(source: Path) -> Path:
    """The release's folder or an archive of it, given either of those or the folder that holds one."""
    if source.is_file() or source.name == RELEASE:
        return source
    for name in (RELEASE, GAMES.name):
        if (source / name).exists():
            return source / name
    archives = [*source.glob("*.zip"), *source.glob("*.tar*")]
    if len(archives) != 1:
        raise InputError(
            f"{source} holds neither {RELEASE} nor {GAMES.name}. Name the archive itself with --from."
        )
    return archives[0]


def _unpack(archive: Path, folder: Path) -> None:
    """Unpack an archive. Neither zipfile nor tarfile lets a member land outside `folder`."""
    try:
        if zipfile.is_zipfile(archive):
            with zipfile.ZipFile(archive) as members:
                members.extractall(folder)
        else:
            with tarfile.open(archive) as members:
                members.extractall(folder, filter="data")
    except (zipfile.BadZipFile, tarfile.TarError, EOFError, zlib.error, lzma.LZMAError) as error:
        cause = str(error).splitlines()[0].rstrip(":")
        raise InputError(
            f"{archive} can't be unpacked as a zip or tar archive ({cause}). Fetch it again."
        ) from error


def _count_games(release: Path) -> list[str]:
    splits = sorted({game.parents[2] for game in release.glob(f"*/*/*/{GAME_FILE}")})
    if not splits:
        raise InputError(
            f"{release} holds no {RELEASE}/<split>/<task>/<trial>/{GAME_FILE}. Use {GAMES.name}."
        )
    solvable = Counter(
        split.name for split in splits for path in game_paths(split).values() if read_game(path).solvable
    )
    return [f"{split.name}: {solvable[split.name]:,} solvable games" for split in splits]
