"""ALFWorld as a Gymnasium environment."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from zlib import crc32

from ...common.errors import InputError
from ..base import StepResult, TaskEnv
from ..options import check_choice, check_counts
from .files import FOLDER_OF_SPLIT, TASK_TYPES, read_game, release_folder
from .oracle import plan
from .selection import select_games

if not all(map(find_spec, ("alfworld", "fast_downward"))):
    raise InputError(
        "ALFWorld's engine is not installed. Run `pip install '.[alfworld]'` under Python 3.11 or "
        "3.12. Building it takes cmake and a C++ compiler."
    )

from .engine import Playthrough
from .grounding import ENGINE, ground


class ALFWorldEnv(TaskEnv):
    """The solvable games of one split. `task_types` and the two caps choose easier ones among them."""

    can_stall = False

    def __init__(
        self,
        *,
        data: str | Path | None = None,
        split: str = "train",
        max_steps: int = 50,
        task_types: Sequence[str] = TASK_TYPES,
        max_walkthrough: int | None = None,
        max_receptacles: int | None = None,
        hint: bool = False,
    ) -> None:
        super().__init__(max_steps)
        check_choice("split", split, FOLDER_OF_SPLIT)
        check_choice("hint", hint, (False, True))
        caps = {"max_walkthrough": max_walkthrough, "max_receptacles": max_receptacles}
        check_counts(max_steps=max_steps, **{name: cap for name, cap in caps.items() if cap is not None})
        types = tuple(task_types) if isinstance(task_types, list | tuple) else (str(task_types),)
        for task_type in types:
            check_choice("task_types", task_type, TASK_TYPES)
        folder = release_folder(data) / FOLDER_OF_SPLIT[split]
        games = select_games(folder, types, max_walkthrough, max_receptacles)
        self._paths, self._hint = games.paths, hint
        # Not in order of name, or the first few would all be of one type.
        self.task_ids = tuple(sorted(games.paths, key=lambda task_id: crc32(task_id.encode())))
        self.version = f"{ENGINE}, `{games.put_command}`, data {games.digest}"
        self.instructions = (
            "You are doing a household task. Find what it needs, with commands such as `go to desk 1`, "
            f"`open drawer 1`, `take mug 1 from desk 1`, `{games.put_command}`, `use desklamp 1`, "
            "`clean mug 1 with sinkbasin 1`, `heat mug 1 with microwave 1` and `cool mug 1 with fridge 1`. "
            "You can carry one thing at a time."
        )

    def prepare(self, task_id: str) -> None:
        ground(read_game(self._paths[task_id]))

    def begin(self, task_id: str) -> StepResult:
        self._play = Playthrough(self._paths[task_id])
        return self._result(self._whereabouts() if self._hint else "")

    def act(self, action: str) -> StepResult:
        self._play.play(action.strip())
        return self._result()

    def oracle(self) -> str | None:
        moves = plan(self._play.facts, self._play.game.goal)
        return self._play.command_for(moves[0]) if moves else None

    def _whereabouts(self) -> str:
        names = self._play.game.names
        moves = plan(self._play.facts, self._play.game.goal) or []
        needed = (move.things for move in moves if move.action in ("pickupobject", "toggleobject"))
        return "".join(f"\nHint: {names[thing]} is at {names[place]}." for thing, place in needed)

    def _result(self, addition: str = "") -> StepResult:
        play = self._play
        return StepResult(play.text + addition, tuple(play.commands), done=play.won, success=play.won)
