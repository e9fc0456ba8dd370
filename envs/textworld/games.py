"""Where games come from: made to order and cached, or found in the user's folder."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import textworld
from textworld.generator import QuestGenerationError, compile_game, make_game
from textworld.generator.data import KnowledgeBase

from ...common.atomic import made_once
from ...common.errors import InputError
from ..base import SPLITS
from ..cache import cache_folder
from ..splits import split_of

_TRIES = 50  # a small world sometimes holds no quest of the length asked for


@dataclass(frozen=True)
class GameRecipe:
    """All that decides a generated game."""

    rooms: int
    objects: int
    quest_length: int
    seed: int

    @property
    def name(self) -> str:
        return f"r{self.rooms}-o{self.objects}-q{self.quest_length}-{self.seed}"

    def story_file(self) -> Path:
        """The compiled game, made on first use."""
        folder = cache_folder(f"textworld-{textworld.__version__}")
        story = folder / f"{self.name}.z8"

        def compile_at(draft: Path) -> None:
            game, options = self._design()
            options.path = str(draft)
            compile_game(game, options)
            # Ahead of the story, whose arrival marks the game as whole.
            draft.with_suffix(".json").replace(story.with_suffix(".json"))

        return made_once(story, compile_at)

    def _design(self) -> tuple[textworld.Game, textworld.GameOptions]:
        for seed in np.random.SeedSequence(self.seed).generate_state(_TRIES):
            options = textworld.GameOptions()
            options.nb_rooms, options.nb_objects = self.rooms, self.objects
            options.quest_length = self.quest_length
            options.seeds = int(seed)
            options.kb = KnowledgeBase.default()  # left unset, the rules are parsed again for each game
            try:
                return make_game(options), options
            except QuestGenerationError:
                continue
        raise InputError(
            f"TextWorld found no quest of {self.quest_length} steps in {self.rooms} rooms with "
            f"{self.objects} objects. Raise `rooms` or `objects`, or shorten `quest_lengths`."
        )


def find_games(folder: Path, split: str) -> dict[str, Path]:
    """A split's story files by task id: those in the sub-folder of its name, if the games are so sorted."""
    if not folder.is_dir():
        raise InputError(f"{folder}: no such folder. `data` names a folder of TextWorld games.")
    stories = {
        path.relative_to(folder).with_suffix("").as_posix(): path for path in sorted(folder.rglob("*.z8"))
    }
    if any((folder / name).is_dir() for name in SPLITS):
        chosen = {task: path for task, path in stories.items() if task.startswith(f"{split}/")}
    else:
        chosen = {task: path for task, path in stories.items() if split_of(task) == split}
    if not chosen:
        raise InputError(
            f"{folder}: none of its {len(stories)} .z8 games is in the {split} split. "
            f"Add games, or sort them into sub-folders named {', '.join(SPLITS)}."
        )
    for story in chosen.values():
        _check_story(story)
    return chosen


def _check_story(story: Path) -> None:
    if not story.with_suffix(".json").is_file():
        raise InputError(
            f"{story}: the .json file that tw-make wrote with it is missing. Put it beside the game."
        )
    # The interpreter ends the process on a bad story. Its header gives the version, and the length in eights.
    with story.open("rb") as file:
        header = file.read(64)
    if header[:1] != b"\x08" or story.stat().st_size < max(64, 8 * int.from_bytes(header[26:28])):
        raise InputError(f"{story}: not a whole .z8 game. Copy it again, or remake it with tw-make.")
