"""TextWorld as a Gymnasium environment."""

import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import textworld
from textworld.generator.data import KnowledgeBase
from textworld.logic import GameLogic

from ..base import StepResult, TaskEnv
from ..content import content_digest
from ..options import check_counts
from ..splits import check_split, seed_for
from .games import GameRecipe, find_games

_REQUESTED = textworld.EnvInfos(admissible_commands=True, policy_commands=True, won=True, lost=True)
_BANNER = re.compile(r"\A[\s_|\\/$>]*\$")
_STATUS_LINE = re.compile(r"\n>[^\n]*\Z")
_CLOSING_MENU = re.compile(r"Would you like to RESTART.*", re.DOTALL)

# Each game holds the rules as text, which takes half a second to parse. Workers are forked with this cached.
GameLogic.parse(KnowledgeBase.default().logic.serialize())


class TextWorldEnv(TaskEnv):
    """Generated games whose quests take each of `quest_lengths` in turn, or the games in the folder `data`."""

    instructions = "Play this text adventure with commands like: go north, open box, take key from box."
    version = f"textworld {textworld.__version__}"
    can_stall = False

    def __init__(
        self,
        *,
        data: str | Path | None = None,
        split: str = "train",
        max_steps: int = 15,
        quest_lengths: Sequence[int] = (2, 3, 4, 5),
        rooms: int = 4,
        objects: int = 8,
        games: int = 1000,
    ) -> None:
        super().__init__(max_steps)
        check_split(split)
        self._games: dict[str, Path] | dict[str, GameRecipe]
        if data is None:
            lengths: Any = (
                quest_lengths
                if isinstance(quest_lengths, list | tuple) and quest_lengths
                else [quest_lengths]
            )
            check_counts(rooms=rooms, objects=objects, games=games)
            for length in lengths:
                check_counts(quest_lengths=length)
            recipes = (
                GameRecipe(rooms, objects, lengths[index % len(lengths)], seed_for(split, index))
                for index in range(games)
            )
            self._games = {recipe.name: recipe for recipe in recipes}
        else:
            folder = Path(data).expanduser()
            self._games = find_games(folder, split)
            files = [path for story in self._games.values() for path in (story, story.with_suffix(".json"))]
            self.version += f", data {content_digest(files, folder)}"
        self.task_ids = tuple(self._games)
        self._engine: Any = None
        self._state: Any = None

    def prepare(self, task_id: str) -> None:
        self._story_file(task_id)

    def begin(self, task_id: str) -> StepResult:
        self.close()
        # Jericho would warn that it doesn't know the game.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            self._engine = textworld.start(str(self._story_file(task_id)), _REQUESTED)
        self._engine.seed(1)  # the interpreter otherwise seeds itself from the clock
        self._state = self._engine.reset()
        return self._result(_BANNER.sub("", self._state.feedback))

    def act(self, action: str) -> StepResult:
        # The interpreter only ever sees the game's own commands: raw text can hang it or write files.
        commands = {_gist(command): command for command in self._state.admissible_commands}
        command = commands.get(_gist(action))
        if command is None:
            return self._result("You can't do that.")
        self._state, _, _ = self._engine.step(command)
        return self._result(self._state.feedback)

    def oracle(self) -> str | None:
        return next(iter(self._state.policy_commands), None)

    def close(self) -> None:
        if self._engine is not None:
            self._engine.close()
            self._engine = None

    def _story_file(self, task_id: str) -> Path:
        game = self._games[task_id]
        return game.story_file() if isinstance(game, GameRecipe) else game

    def _result(self, feedback: str) -> StepResult:
        text = _CLOSING_MENU.sub("", _STATUS_LINE.sub("", feedback))
        lines = (line.strip() for line in text.splitlines())
        return StepResult(
            text="\n".join(filter(None, lines)),
            admissible=self._state.admissible_commands,
            done=self._state.won or self._state.lost,
            success=self._state.won,
        )


def _gist(command: str) -> tuple[str, ...]:
    """A command's words, without letter case, a closing full stop or `the`."""
    return tuple(word for word in command.strip().removesuffix(".").lower().split() if word != "the")
