"""From an environment's name and options to the environment."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator

from ..common.errors import InputError, nearest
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
_DEFAULT_STEPS = 30


@dataclass(frozen=True)
class EnvRecipe:
    """Enough to make an environment, in this process or another."""

    spec: EnvSpec
    options: Mapping[str, Any]

    @classmethod
    def find(cls, name: str, options: Mapping[str, Any]) -> "EnvRecipe":
        """`name` is one of ours, `module:Class`, a Gymnasium id, or `module:id` if importing registers it."""
        module, _, member = BUILT_IN.get(name.lower(), name).rpartition(":")
        try:
            members = vars(import_module(module)) if module else {}
        except ImportError as error:
            raise InputError(
                f"env.name: can't import {module!r}: {error}. Install it, or run from its folder."
            ) from error
        if callable(members.get(member)):
            return cls(EnvSpec(member, entry_point=name), options)
        if member not in gymnasium.registry:
            meant = nearest(member, [*members, *BUILT_IN, *gymnasium.registry])
            raise InputError(f"env.name: there is no environment {member!r}. The nearest is {meant!r}.")
        return cls(gymnasium.registry[member], options)

    @property
    def module(self) -> str:
        entry = self.spec.entry_point
        return entry.partition(":")[0] if isinstance(entry, str) else entry.__module__

    def arguments(self, split: str) -> dict[str, Any]:
        """For the constructor, which gets `split` and `max_steps` only if it takes them."""
        entry: Any = self.spec.entry_point
        parameters = inspect.signature(
            load_env_creator(entry) if isinstance(entry, str) else entry
        ).parameters
        given = {**self.options, "split": split}
        arguments = {
            k: v for k, v in given.items() if k in parameters or k not in ("split", "max_steps", "system")
        }
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            for option in arguments.keys() - parameters.keys():
                meant = nearest(option, [*parameters, "name", "max_steps"])
                raise InputError(
                    f"env.{option}: {self.spec.id} has no such option. The nearest is {meant!r}."
                )
        return arguments

    def make(self, split: str) -> TaskEnv:
        arguments = self.arguments(split)
        bare = replace(self.spec, max_episode_steps=None, order_enforce=False, disable_env_checker=True)
        env = gymnasium.make(bare, **arguments)
        if not isinstance(env, TaskEnv):
            own_limit = self.spec.max_episode_steps or getattr(env.unwrapped, "max_steps", _DEFAULT_STEPS)
            env = CustomEnv(env, self.spec.id, split, "split" in arguments, own_limit)
        env.max_steps = self.options.get("max_steps", env.max_steps)
        env.system = self.options.get("system", env.system)
        return env
