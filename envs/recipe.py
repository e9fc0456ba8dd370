"""From an environment's name and options to the environment."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from ..common.errors import InputError, nearest
from ..common.imports import find_callable, is_importable, name_of
from .adapters.hub import local_copy
from .adapters.trl import TRL_OPTIONS, TrlEnv, is_trl_style
from .awaiting import awaited, is_async
from .base import TaskEnv
from .custom import CustomEnv

BUILT_IN = {
    "textworld": "foresay/TextWorld-v0",
    "alfworld": "foresay/ALFWorld-v0",
    "webshop": "foresay/WebShop-v0",
    "search": "foresay/Search-v0",
    "maths": "foresay/Maths-v0",
    "tools": "foresay/Tools-v0",
}
ADAPTERS = {
    "dataset": f"{__package__}.adapters.dataset:DatasetEnv",
    "openenv": f"{__package__}.adapters.openenv:OpenEnvClient",
    "gem": f"{__package__}.adapters.gem:GemEnv",
    "textarena": f"{__package__}.adapters.textarena:TextArenaEnv",
}
CODE_OPTIONS = ("reward", "service")  # Options of our environments that name the user's own function.
_COMMON_OPTIONS = ("split", "max_steps", "system", "success_at")  # A constructor gets those that it names.


@dataclass(frozen=True)
class EnvRecipe:
    """Enough to make an environment, in this process or another."""

    name: str  # What messages call it.
    entry_point: str  # The `module:name` of its class or factory.
    options: Mapping[str, Any]
    spec: EnvSpec | None = None  # If it is registered with Gymnasium.

    @classmethod
    def find(cls, name: str, options: Mapping[str, Any]) -> "EnvRecipe":
        """`name` is one of ours, `module:Class`, a Gymnasium id, or `module:id` if importing registers it."""
        if name.lower() in ADAPTERS:
            return cls(name.lower(), ADAPTERS[name.lower()], options)
        name = BUILT_IN.get(name.lower(), name)
        module, _, member = name.rpartition(":")
        if "#" in member:
            return cls(member.partition("#")[0], name, options)
        try:
            members = vars(import_module(module)) if module else {}
        except ImportError as error:
            raise InputError(
                f"env.name: can't import {module!r}: {error}. Install it, or run from its folder."
            ) from error
        if callable(members.get(member.partition(".")[0])):
            return cls(member, name, options)
        if member not in gymnasium.registry:
            meant = nearest(member, [*members, *BUILT_IN, *ADAPTERS, *gymnasium.registry])
            raise InputError(f"env.name: there is no environment {member!r}. The nearest is {meant!r}.")
        spec = gymnasium.registry[member]
        entry_point = spec.entry_point if isinstance(spec.entry_point, str) else name_of(spec.entry_point)
        return cls(spec.id, entry_point, options, spec)

    @property
    def modules(self) -> list[str]:
        """Those that a worker has to import."""
        libraries = [self.name] if self.name in ("gem", "textarena") else []
        return [*(path.partition(":")[0] for path in self._code), *libraries]

    @property
    def importable(self) -> bool:
        """Whether a worker can make the environment, which it can't from code in the user's own script."""
        return all(map(is_importable, self._code))

    @property
    def is_async(self) -> bool:
        """Whether all the code that no worker can import is `async`."""
        local = [path for path in self._code if not is_importable(path)]
        return all(is_async(find_callable(path, "env")) for path in local)

    def with_local_data(self) -> "EnvRecipe":
        """The recipe with its Hub data set fetched, so that the workers need not each ask the Hub."""
        takes_prompts = self.entry_point == ADAPTERS["dataset"] or "data" in self._adapter_options
        if not takes_prompts or "data" not in self.options:
            return self
        options = dict(self.options)
        options["data"] = str(local_copy(options["data"], options.pop("subset", None)))
        return replace(self, options=options)

    def arguments(self, split: str) -> dict[str, Any]:
        """The constructor's arguments. An option that it doesn't take, or one that it lacks, is refused."""
        parameters = inspect.signature(self._factory).parameters
        given = {key: value for key, value in self.options.items() if key not in self._adapter_options}
        given["split"] = split
        arguments = {
            key: value for key, value in given.items() if key in parameters or key not in _COMMON_OPTIONS
        }
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            for option in arguments.keys() - parameters.keys():
                meant = nearest(option, [*parameters, "name", "max_steps", "system", "success_at"])
                raise InputError(f"env.{option}: {self.name} has no such option. The nearest is {meant!r}.")
        supplied = arguments.keys() | (self.spec.kwargs if self.spec else {}).keys()
        for option, parameter in parameters.items():
            variadic = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
            if parameter.default is parameter.empty and not variadic and option not in supplied:
                raise InputError(
                    f"env.{option} is missing, and {self.name} needs it. Add it to the settings."
                )
        return arguments

    def make(self, split: str) -> TaskEnv:
        arguments = self.arguments(split)
        max_steps, success_at = self.options.get("max_steps"), self.options.get("success_at")
        if self.spec:
            bare = replace(self.spec, max_episode_steps=None, order_enforce=False, disable_env_checker=True)
            env: Any = gymnasium.make(bare, **arguments)
        else:
            env = awaited(self._factory(**arguments))
        is_split = "split" in arguments
        if is_trl_style(env):
            env, is_split = TrlEnv(env, split, success_at, **self._adapter_options), True
        elif self._adapter_options:
            raise InputError(f"env.{next(iter(self._adapter_options))}: {self.name} has no such option.")
        if not isinstance(env, TaskEnv):
            limit = max_steps or (self.spec and self.spec.max_episode_steps)
            env = CustomEnv(env, self.name, split, is_split, limit, success_at)
        elif success_at is not None and "success_at" not in arguments:
            raise InputError(f"env.success_at: {self.name} judges success itself. Leave the setting out.")
        env.max_steps = max_steps or env.max_steps
        env.system = self.options.get("system", env.system)
        return env

    @property
    def _factory(self) -> Any:
        return find_callable(self.entry_point, "env.name")

    @property
    def _adapter_options(self) -> dict[str, Any]:
        """The options for the adapter of a TRL environment, if the factory may give one and doesn't take them."""
        factory = self._factory
        parameters = inspect.signature(factory).parameters
        if inspect.isclass(factory):
            may_be_trl = is_trl_style(factory)
        else:
            may_be_trl = not self.spec and all(
                each.kind is not each.VAR_KEYWORD for each in parameters.values()
            )
        return {
            key: self.options[key]
            for key in TRL_OPTIONS
            if may_be_trl and key in self.options and key not in parameters
        }

    @property
    def _code(self) -> list[str]:
        """The name of each class and function that the environment runs."""
        named = (self.options.get(option) for option in CODE_OPTIONS)
        return [self.entry_point, *(path for path in named if isinstance(path, str) and ":" in path)]
