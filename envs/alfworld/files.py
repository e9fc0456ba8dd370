"""Finding and reading the games of an ALFWorld download."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from ...common.errors import InputError
from ..cache import cache_folder

RELEASE = "json_2.1.1"  # later releases keep this name for their folder
GAME_FILE = "game.tw-pddl"
FOLDER_OF_SPLIT = {
    "train": "train",
    "validation": "valid_seen",
    "test": "valid_unseen",
    "valid_seen": "valid_seen",
    "valid_unseen": "valid_unseen",
    "valid_train": "valid_train",
}
TASK_TYPES = (
    "pick_and_place_simple",
    "look_at_obj_in_light",
    "pick_clean_then_place_in_recep",
    "pick_heat_then_place_in_recep",
    "pick_cool_then_place_in_recep",
    "pick_two_obj_and_place",
)

_PARTS = ("pddl_domain", "pddl_problem", "grammar")
_FIX = "Run `foresay data alfworld` to fetch the official games"


@dataclass(frozen=True)
class GameFile:
    path: Path
    domain: str
    problem: str
    grammar: str
    solvable: bool

    @property
    def put_command(self) -> str:
        """How this game's release words putting a thing down."""
        template = re.search(r'action PutObject\s*{\s*template :: "(.*?)"', self.grammar)
        if template is None:
            raise InputError(f"{self.path}: its grammar has no PutObject action, as ALFWorld's do. {_FIX}.")
        return template[1].format(o="mug 1", r="shelf 2")


def read_game(path: Path) -> GameFile:
    try:
        fields = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not JSON ({error}). Delete it. {_FIX}.") from error
    if not isinstance(fields, dict) or not all(isinstance(fields.get(part), str) for part in _PARTS):
        raise InputError(f"{path} is not a game: it needs the texts {', '.join(_PARTS)}. Delete it. {_FIX}.")
    domain, problem, grammar = (fields[part] for part in _PARTS)
    return GameFile(path, domain, problem, grammar, solvable=fields.get("solvable") is True)


def release_folder(data: str | Path | None) -> Path:
    folder = cache_folder("alfworld") if data is None else Path(data).expanduser().resolve()
    release = folder if folder.name == RELEASE else folder / RELEASE
    if not release.is_dir():
        raise InputError(f"{folder} has no {RELEASE} folder. {_FIX}, or set `data` to a folder that has one.")
    return release


def game_paths(split_folder: Path) -> dict[str, Path]:
    """Each game's file, by task id. As in the original, tasks that slice or move a receptacle are left out."""
    paths = {
        f"{path.parent.parent.name}/{path.parent.name}": path
        for path in sorted(split_folder.glob(f"*/*/{GAME_FILE}"))
    }
    if not paths:
        raise InputError(
            f"{split_folder} has no <task>/<trial>/{GAME_FILE}. {_FIX}, or choose another split."
        )
    return {task: path for task, path in paths.items() if "movable" not in task and "Sliced" not in task}
