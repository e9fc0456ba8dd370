"""Calling the user's reward function, or a TRL environment's `reset`, with a row's columns."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

from ...common.errors import InputError
from ...common.imports import find_callable
from ..awaiting import awaited

_TRL_ARGUMENTS = ("prompts", "completions", "environments")


class KeywordCall:
    """Calls a function with those keywords that it takes.

    Args:
        function: The user's.
        what: What an error message calls it.
        offered: Every keyword that a call may have. A function that needs another is refused here, since it
            would otherwise raise in every episode.
        positional: How many arguments come before the keywords.
    """

    def __init__(
        self, function: Callable[..., Any], what: str, offered: Collection[str], positional: int = 0
    ) -> None:
        self._function = function
        signature = inspect.signature(function)
        try:
            self._bound = set(signature.bind_partial(*[None] * positional).arguments)
        except TypeError:
            raise InputError(f"{what} takes no action. It is called as function(action, **row).") from None
        parameters = signature.parameters.values()
        self._takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
        named = [each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
        self._named = {each.name for each in named}
        self._required = [
            each.name for each in named if each.default is each.empty and each.name not in self._bound
        ]
        if missing := [name for name in self._required if name not in offered]:
            raise InputError(
                f"{what} needs `{missing[0]}`, and it can be given only: {', '.join(offered) or 'nothing'}. "
                "Add that column to env.data, or rename the argument."
            )

    def __call__(self, *arguments: Any, keywords: Mapping[str, Any]) -> Any:
        given = dict.fromkeys(self._required) | dict(keywords)  # A row may lack a column that others have.
        taken = {
            key: value
            for key, value in given.items()
            if key not in self._bound and (self._takes_any or key in self._named)
        }
        return awaited(self._function(*arguments, **taken))


class RewardFunction:
    """`env.reward`: `function(action, **row)`, or a reward function of TRL's, which gets a batch of one."""

    def __init__(self, target: Any, columns: Collection[str]) -> None:
        function, self._name = find_callable(target, "env.reward"), f"env.reward ({target})"
        self._batched = next(iter(inspect.signature(function).parameters), None) in _TRL_ARGUMENTS
        if self._batched:
            self._call = KeywordCall(function, self._name, [*_TRL_ARGUMENTS, *columns])
        else:
            self._call = KeywordCall(function, self._name, columns, positional=1)

    def __call__(
        self, action: str, row: Mapping[str, Any], prompt: Any, completion: Any, environment: Any = None
    ) -> Any:
        """The reward. `prompt`, `completion` and `environment` are in TRL's form, for a function of that kind."""
        if not self._batched:
            return self._call(action, keywords=row)
        one = {**row, **dict(zip(_TRL_ARGUMENTS, (prompt, completion, environment), strict=True))}
        rewards = self._call(keywords={key: [value] for key, value in one.items()})
        if not hasattr(rewards, "__len__") or len(rewards) != 1:
            raise InputError(
                f"{self._name} returned {rewards!r:.60} for one completion. Return a list of one reward."
            )
        return rewards[0]
