"""A trained agent's folder: a standard PEFT adapter, and a card with the prompt and decoding that go with it."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ..common.stored import read_versioned, write_json
from ..episodes.reply import Frame
from ..policy.decoding.prompt import Prompt
from ..policy.settings import SamplingSettings

if TYPE_CHECKING:
    from ..policy.policy import Policy

FORMAT = 1
AGENT_CONFIG = "agent.json"


@dataclass(frozen=True)
class AgentConfig:
    model: str
    prompt: Prompt
    sampling: SamplingSettings
    dtype: str  # as the settings had it: `auto` is left to the hardware


def save_agent(folder: Path, policy: "Policy", dtype: str) -> None:
    from ..policy.loading import save_weights  # It imports torch, which reading a config doesn't need.

    save_weights(policy.model, folder)
    (folder / "README.md").unlink(missing_ok=True)  # PEFT's blank model card
    agent_config = AgentConfig(policy.base.name_or_path, policy.prompt, policy.sampling, dtype)
    write_json(
        folder / AGENT_CONFIG,
        {"format": FORMAT, **asdict(agent_config), "sampling": agent_config.sampling.model_dump()},
    )


def read_agent_config(folder: Path) -> AgentConfig:
    agent_config = read_versioned(folder / AGENT_CONFIG, FORMAT)
    return AgentConfig(
        agent_config["model"],
        Prompt(**agent_config["prompt"] | {"frame": Frame(**agent_config["prompt"].get("frame", {}))}),
        SamplingSettings(**agent_config["sampling"]),
        agent_config["dtype"],
    )
