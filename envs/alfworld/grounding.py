"""A game as Fast Downward's translator grounds it. That is slow, so the result is kept on disk."""

import gzip
import json
import sys
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, cast

import fast_downward
from alfworld.agents.utils.misc import Demangler
from textworld.generator.game import EntityInfo

from ...common.atomic import made_once
from ...common.digests import short_digest
from ...common.errors import InputError
from ..cache import cache_folder
from .files import GameFile

ENGINE = ", ".join(f"{name} {version(name)}" for name in ("alfworld", "textworld", "fast-downward-textworld"))
_FORMAT = "1"


@dataclass(frozen=True)
class Grounding:
    sas: str  # the task in the form that the engine loads
    facts: list[list[str]]  # true at the start: a predicate, then its arguments
    supertypes: dict[str, list[str]]
    types: dict[str, str]  # of each thing
    names: dict[str, str]  # of each thing, as the player reads it: "mug 1"
    parameters: dict[str, list[list[str]]]  # of each action: a name and a type


def ground(game: GameFile) -> Grounding:
    def write(draft: Path) -> None:
        draft.write_bytes(gzip.compress(json.dumps(asdict(_translate(game))).encode(), compresslevel=3))

    digest = short_digest(json.dumps([_FORMAT, ENGINE, game.domain, game.problem]))
    path = made_once(cache_folder("alfworld-grounded") / f"{digest}.json.gz", write)
    return Grounding(**json.loads(gzip.decompress(path.read_bytes())))


def _translate(game: GameFile) -> Grounding:
    arguments = sys.argv  # the translator overwrites them
    try:
        task, sas = cast(tuple[Any, str], fast_downward.pddl2sas(game.domain, game.problem))
    except (Exception, SystemExit) as error:  # it reports bad PDDL in many ways
        raise InputError(f"{game.path}: its PDDL can't be read ({error!r}). Delete this game.") from error
    finally:
        sys.argv = arguments
    facts = [[atom.predicate, *atom.args] for atom in task.init if getattr(atom, "predicate", "=") != "="]
    types = {thing.name: thing.type_name for thing in task.objects}
    things = {name: EntityInfo(name, types[name]) for _, *names in facts for name in names}
    demangler = Demangler(game_infos=things)
    return Grounding(
        sas=sas,
        facts=facts,
        # ALFWorld declares the built-in `object` again, as a kind of itself. The first declaration counts.
        supertypes={kind.name: list(kind.supertype_names) for kind in reversed(task.types)},
        types=types,
        names={name: demangler.demangle_alfred_name(name) for name in things},
        parameters={
            action.name: [[each.name.removeprefix("?"), each.type_name] for each in action.parameters]
            for action in task.actions
        },
    )
