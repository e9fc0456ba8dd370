"""A trained agent's folder: a standard PEFT adapter, and a card with the prompt and decoding that go with it."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ..episodes.reply import Frame
from ..episodes.stored import read_versioned, write_json
from ..policy.prompt import Prompt
from ..policy.settings import SamplingSettings

if TYPE_CHECKING:
    from ..policy.policy import Policy

FORMAT = 1
CARD = "agent.json"


@dataclass(frozen=True)
class Card:
    model: str
    prompt: Prompt
    sampling: SamplingSettings
    dtype: str  # as the settings had it: `auto` is left to the hardware


def save_agent(folder: Path, policy: "Policy", dtype: str) -> None:
    policy.model.save_pretrained(str(folder), save_embedding_layers=False)
    (folder / "README.md").unlink(missing_ok=True)  # PEFT's blank model card
    card = Card(policy.base.name_or_path, policy.prompt, policy.sampling, dtype)
    write_json(folder / CARD, {"format": FORMAT, **asdict(card), "sampling": card.sampling.model_dump()})


def read_card(folder: Path) -> Card:
    card = read_versioned(folder / CARD, FORMAT)
    return Card(
        card["model"],
        Prompt(**card["prompt"] | {"frame": Frame(**card["prompt"].get("frame", {}))}),
        SamplingSettings(**card["sampling"]),
        card["dtype"],
    )
