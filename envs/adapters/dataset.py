"""Single turns: a data set of prompts, and a function that rewards each answer."""

from pathlib import Path
from typing import Any

from ...common.errors import InputError
from .base import Adapter, Transition
from .prompts import PromptTable
from .reward_function import RewardFunction

_ORACLE_COLUMNS = ("completion", "answer")


class DatasetEnv(Adapter):
    """Each row of `data` is a task, and `reward(action, **row)` grades the one answer to it.

    Args:
        data: A file, a folder or a Hub data set.
        reward: The function, or its `module:name`.
        split: The split to play.
        prompt_column: The column that holds each task's text or chat messages.
        subset: A Hub data set's configuration.
    """

    max_steps, single_turn, success_at = 1, True, 1.0

    def __init__(
        self,
        data: str | Path | None = None,
        reward: Any = None,
        split: str = "train",
        prompt_column: str = "prompt",
        subset: str | None = None,
    ) -> None:
        if data is None:
            raise InputError(
                "The dataset environment needs prompts. Set env.data to a file or a Hub data set."
            )
        if reward is None:
            raise InputError(
                "The dataset environment needs env.reward: module:name of a function(action, **row)."
            )
        self._table, self._prompt_column = PromptTable(data, split, subset, prompt_column), prompt_column
        self._reward = RewardFunction(reward, self._table.columns)
        self.task_ids, self.notes = self._table.task_ids, self._table.notes
        self.version = f"1, data {self._table.digest}"

    def reset(self, *, seed: int, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        self._row = self._table.row(options["task_id"])
        return self._row[self._prompt_column], {}

    def step(self, action: str) -> Transition:
        prompt = self._row[self._prompt_column]
        completion = action if isinstance(prompt, str) else [{"role": "assistant", "content": action}]
        return "", self._reward(action, self._row, prompt, completion), True, False, {}

    def oracle(self) -> str | None:
        """The row's `completion`, as text or as TRL's list of messages, or else its `answer`."""
        row = {name.lower(): value for name, value in self._row.items()}
        for column in _ORACLE_COLUMNS:
            match row.get(column):
                case str(answer) | int(answer) | float(answer) | [*_, {"content": str(answer)}] if (
                    answer != ""
                ):
                    return str(answer)
        return None

    def close(self) -> None:
        self._table.close()
