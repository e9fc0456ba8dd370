"""The settings that choose an environment."""

from pydantic import ConfigDict, Field

from ..envs.recipe import EnvRecipe
from ..policy.settings import SettingsSection


class EnvSettings(SettingsSection):
    """Any further setting in this section is passed to the environment's constructor."""

    model_config = ConfigDict(extra="allow")

    name: str = "textworld"
    """`textworld`, `alfworld`, `webshop`, `search`, `maths`, `tools`, `module:Class` or a Gymnasium id."""
    data: str | None = None
    """The environment's file or folder."""
    max_steps: int | None = Field(default=None, ge=1)
    """An episode that is still going after this many steps has failed. Unset: the environment's own limit."""
    system: str | None = None
    """A system prompt. Unset: the environment's own, if it has one."""

    def recipe(self) -> EnvRecipe:
        return EnvRecipe.find(self.name, self.model_dump(exclude={"name"}, exclude_none=True))
