"""The settings that choose an environment."""

from typing import Any

from pydantic import ConfigDict, Field, model_validator

from ..common.imports import name_of
from ..envs.recipe import CODE_OPTIONS, EnvRecipe
from ..policy.settings import SettingsSection


class EnvSettings(SettingsSection):
    """Any further setting in this section is passed to the environment's constructor."""

    model_config = ConfigDict(extra="allow")

    name: str = "textworld"
    """One of [ours](environments.md), `module:Class` or a Gymnasium id. From Python, also a class or factory."""
    data: str | None = None
    """The environment's file or folder."""
    max_steps: int | None = Field(default=None, ge=1)
    """The step limit, at which an episode is truncated. Unset: the environment's own limit."""
    system: str | None = None
    """A system prompt. Unset: the environment's own, if it has one."""
    success_at: float | None = Field(default=None, allow_inf_nan=False)
    """The total reward that counts as success. Unset: the environment's own verdict, or 1 for `dataset`."""

    @model_validator(mode="before")
    @classmethod
    def _name_python_objects(cls, given: Any) -> Any:
        """Settings are stored as JSON, so a class or function is kept as its `module:name`."""
        if not isinstance(given, dict):
            return given
        objects = [key for key in ("name", *CODE_OPTIONS) if callable(given.get(key))]
        return given | {key: name_of(given[key]) for key in objects}

    def recipe(self) -> EnvRecipe:
        return EnvRecipe.find(self.name, self.model_dump(exclude={"name"}, exclude_none=True))
