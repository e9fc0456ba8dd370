"""A trained agent's folder: PEFT adapters, and `agent.json` with the prompt and decoding that go with them."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ..common.stored import read_versioned, write_json
from ..episodes.reply import Frame
from ..policy.decoding.prompt import Prompt
from ..policy.settings import SamplingSettings

if TYPE_CHECKING:
    from ..policy.policy import Policy

FORMAT = 2
AGENT_CONFIG = "agent.json"
# With a confidence adapter, the weights lie in these sub-folders. A program that took the folder itself for
# the whole agent would otherwise get a model whose number is untrained, and not notice.
POLICY, CONFIDENCE = "policy", "confidence"


@dataclass(frozen=True)
class AgentConfig:
    model: str
    prompt: Prompt
    sampling: SamplingSettings
    dtype: str  # As the settings had it, so `auto` is left to the hardware.
    writes_number: bool = True  # Whether the policy's weights write a number, which later turns then read.
    quantize: str | None = None  # How the base model was quantized under the adapter.


def policy_folder(folder: Path) -> Path:
    """Where an agent's folder has the policy's weights."""
    return folder / POLICY if (folder / POLICY).is_dir() else folder


def save_agent(folder: Path, policy: "Policy", dtype: str) -> None:
    from ..policy.loading import quantized_as, save_weights  # Reading a config must not import torch.

    confidence, weights = getattr(policy, "confidence", None), folder
    if confidence is not None and confidence.is_trained:
        confidence.save(folder / CONFIDENCE)
        weights = folder / POLICY
    save_weights(policy.model, weights)
    (weights / "README.md").unlink(missing_ok=True)  # PEFT's blank model card
    if (weights / "config.json").exists():  # Any server can load a whole model that has its tokenizer.
        policy.chat.tokenizer.save_pretrained(weights)
    agent_config = AgentConfig(
        policy.base.name_or_path,
        policy.prompt,
        policy.sampling,
        dtype,
        policy.writes_number,
        quantized_as(policy.model),
    )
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
        agent_config.get("writes_number", True),  # In format 1, every policy did.
        agent_config.get("quantize"),
    )
