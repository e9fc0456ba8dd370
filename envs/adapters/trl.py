"""An environment class written for TRL's `environment_factory`: `reset`, a method for each tool, and a reward."""

import inspect
import re
from pathlib import Path
from typing import Any

import gymnasium
from pydantic import PydanticUserError, TypeAdapter

from ...calls.parsing import parse_call
from ...calls.schemas import transformed
from ...common.errors import InputError
from ..awaiting import awaited
from ..toolbox import finishing_tool
from .base import Adapter, Transition, require_success_at
from .prompts import PromptTable
from .reward_function import KeywordCall, RewardFunction

TRL_OPTIONS = ("data", "reward", "prompt_column", "subset")  # These are for the adapter, not for the class.
_SECTION = re.compile(r"^(Args|Returns|Raises):\s*$", re.MULTILINE)
_ARGUMENT = re.compile(r"^ {1,4}(\w+)(?: *\(.*?\))?:(.*(?:\n {5,}.*)*)", re.MULTILINE)


def is_trl_style(env: Any) -> bool:
    """Whether an environment, or its class, has TRL's interface and not Gymnasium's."""
    kind: Any = env if inspect.isclass(env) else type(env)
    if issubclass(kind, gymnasium.Env) or not hasattr(kind, "reset"):
        return False
    if not hasattr(kind, "step"):
        return True
    # A tool may be called `step`. Gymnasium's `reset` takes a seed, and says nothing of returning a string.
    reset = inspect.signature(kind.reset)
    returns_text = re.match(r"(<class ')?(str|None)\b", str(reset.return_annotation))
    return "seed" not in reset.parameters and bool(returns_text or hasattr(kind, "get_reward"))


class TrlEnv(Adapter):
    """Runs the agent's calls as TRL does. The episode ends with a reply that is no call, or with `finish`.

    Args:
        env: An instance of the user's class.
        split: The split to play.
        success_at: The reward that counts as success.
        data: Rows whose columns `reset` gets. Without them, each seed is a task.
        reward: A reward function, which is added to `get_reward()` if the class has both.
        prompt_column: The column that holds each task's text or chat messages.
        subset: A Hub data set's configuration.
    """

    def __init__(
        self,
        env: Any,
        split: str,
        success_at: float | None,
        data: str | Path | None = None,
        reward: Any = None,
        prompt_column: str = "prompt",
        subset: str | None = None,
    ) -> None:
        name = type(env).__name__
        if reward is None and not hasattr(env, "get_reward"):
            raise InputError(f"{name} has neither step() nor get_reward(). Add one, or set env.reward.")
        require_success_at(success_at, name)
        self._env, self._prompt_column = env, prompt_column
        self._table = (
            None if data is None else PromptTable(data, split, subset, prompt_column, prompt_is_task=False)
        )
        columns = self._table.columns if self._table else []
        if self._table:
            self.task_ids, self.notes = self._table.task_ids, self._table.notes
            self.version = f"data {self._table.digest}"
        self._reset = KeywordCall(env.reset, f"{name}.reset", columns)
        self._reward = None if reward is None else RewardFunction(reward, columns)
        functions = inspect.getmembers(type(env), inspect.isfunction)
        self._methods = {
            tool: getattr(env, tool)
            for tool, _ in functions
            if tool not in ("reset", "get_reward") and tool[0] != "_"
        }
        self._finish = finishing_tool(self._methods)
        if self._methods:
            self.tools = [*(_schema_of(tool, method) for tool, method in self._methods.items()), self._finish]
        else:
            self.max_steps = 1

    def reset(self, *, seed: int, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self.reseed(seed)
        self._row = self._table.row(options["task_id"]) if self._table and options else {}
        with self.own_randomness():
            opening = self._reset(keywords=self._row)
        if not isinstance(opening, str | None):
            raise InputError(
                f"{type(self._env).__name__}.reset returned {opening!r:.60}. Return a string or None."
            )
        prompt = self._row.get(self._prompt_column) or ""
        *earlier, last = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        addition: Any = (
            (opening or "") if isinstance(last["content"], str) else [{"type": "text", "text": opening or ""}]
        )
        self._prompt = [*earlier, {**last, "content": last["content"] + addition}]
        self._completion: list[dict[str, Any]] = []
        self._answer = ""
        return self._prompt[0]["content"] if isinstance(prompt, str) else self._prompt, {}

    def step(self, action: str) -> Transition:
        call = parse_call(action) if self._methods else None
        if call is None and self._methods and action.lstrip().startswith("{"):
            return "That call is not valid JSON with a name and arguments.", 0.0, False, False, {}
        if call is None or call.name == self._finish["name"]:
            self._answer = action if call is None else str(call.arguments.get("answer", ""))
            self._completion.append({"role": "assistant", "content": self._answer})
            return "", 0.0, True, False, {}
        try:
            if call.name not in self._methods:
                raise ValueError(f"Tool {call.name} not found.")
            with self.own_randomness():
                result = awaited(self._methods[call.name](**call.arguments))
        except Exception as error:  # In TRL, raising is how a tool tells the model what it did wrong.
            result = {"error": str(error)}
        function = {"name": call.name, "arguments": call.arguments}
        self._completion += [
            {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": function}]},
            {"role": "tool", "name": call.name, "content": str(result)},
        ]
        return str(result), 0.0, False, False, {}

    def final_reward(self) -> Any:
        rewards = []
        with self.own_randomness():
            if hasattr(self._env, "get_reward"):
                rewards.append(awaited(self._env.get_reward()))
            if self._reward:
                rewards.append(
                    self._reward(self._answer, self._row, self._prompt, self._completion, self._env)
                )
        # In TRL, None says that one source of reward doesn't apply.
        first, *others = [each for each in rewards if each is not None] or [None]
        return sum(others, first) if others else first

    def close(self) -> None:
        if self._table:
            self._table.close()


def _schema_of(name: str, method: Any) -> dict[str, Any]:
    """From its type hints and Google-style docstring. transformers' own function would load torch in every worker."""
    try:
        parameters = TypeAdapter(method).json_schema()
    except (PydanticUserError, NameError) as error:
        raise InputError(
            f"The tool {name} has a type hint with no JSON form ({str(error).partition('.')[0]}). Change it, or "
            "begin the method's name with an underscore if it is no tool."
        ) from error
    parameters = transformed(
        parameters, lambda schema: {key: schema[key] for key in schema if key != "title"}
    )
    parameters.pop("additionalProperties", None)
    description, *sections = _SECTION.split(inspect.getdoc(method) or "")
    for argument, text in _ARGUMENT.findall(
        dict(zip(sections[::2], sections[1::2], strict=True)).get("Args", "")
    ):
        if argument in parameters["properties"]:
            parameters["properties"][argument]["description"] = " ".join(text.split())
    return {"name": name, "description": description.strip(), "parameters": parameters}
