"""Choosing which of a split's games to play."""

from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from ...common.errors import InputError
from ..content import Stamp, content_digest, stamp
from .files import GameFile, game_paths, read_game
from .oracle import plan, read_problem


class Selection(NamedTuple):
    paths: dict[str, Path]  # by task id
    put_command: str
    digest: str  # Of the chosen games' content.


def select_games(
    split_folder: Path, task_types: tuple[str, ...], max_walkthrough: int | None, max_receptacles: int | None
) -> Selection:
    """Selecting reads every game, so a process does it again only if one of them has changed."""
    stamps = tuple(map(stamp, game_paths(split_folder).values()))
    return _select(split_folder, stamps, task_types, max_walkthrough, max_receptacles)


@lru_cache(maxsize=16)
def _select(
    split_folder: Path,
    _stamps: tuple[Stamp, ...],
    task_types: tuple[str, ...],
    max_walkthrough: int | None,
    max_receptacles: int | None,
) -> Selection:
    paths: dict[str, Path] = {}
    wordings: dict[str, Path] = {}
    for task_id, path in game_paths(split_folder).items():
        if task_id.partition("-")[0] in task_types:
            game = read_game(path)
            if game.solvable and _small_enough(game, max_walkthrough, max_receptacles):
                paths[task_id] = path
                wordings.setdefault(game.put_command, path)
    if not paths:
        raise InputError(
            f"{split_folder} has no solvable game within `task_types`, `max_walkthrough` and "
            "`max_receptacles`. Widen them, or choose another split."
        )
    if len(wordings) > 1:
        examples = " and ".join(f"{path} says `{wording}`" for wording, path in wordings.items())
        raise InputError(f"Two releases are mixed: {examples}. Keep each in a folder of its own.")
    return Selection(paths, next(iter(wordings)), content_digest(paths.values(), split_folder))


def _small_enough(game: GameFile, max_walkthrough: int | None, max_receptacles: int | None) -> bool:
    if max_walkthrough is None and max_receptacles is None:
        return True
    facts, goal = read_problem(game.problem)
    receptacles = {fact[1] for fact in facts if fact[0] == "receptacleatlocation"}
    if max_receptacles is not None and len(receptacles) > max_receptacles:
        return False
    return max_walkthrough is None or 0 < len(plan(facts, goal) or ()) <= max_walkthrough
