"""A trained agent: its folder, and the object that puts it to work in the user's own loop."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch

from ..episodes.errors import InputError
from ..episodes.records import Provenance, Step
from ..policy.chat import Context
from ..policy.loading import load_model, load_tokenizer
from ..policy.policy import Policy, Request
from ..policy.prompt import Prompt
from ..policy.settings import ModelSettings, SamplingSettings
from .stored import read_versioned

FORMAT = 1
CARD = "agent.json"


def save_agent(folder: Path, policy: Policy, max_steps: int) -> None:
    """A standard PEFT adapter, and beside it the prompt and decoding that it was trained with."""
    policy.model.save_pretrained(str(folder), save_embedding_layers=False)
    (folder / "README.md").unlink(missing_ok=True)  # PEFT's blank model card
    card = {
        "format": FORMAT,
        "model": policy.base.name_or_path,
        "prompt": asdict(policy.prompt),
        "sampling": policy.sampling.model_dump(),
        "max_steps": max_steps,
    }
    (folder / CARD).write_text(json.dumps(card, indent=2), encoding="utf-8")


class Agent:
    """Plays one episode at a time: `reset()`, then `act(observation)` at each step."""

    def __init__(self, policy: Policy, max_steps: int, seed: int | None = None) -> None:
        self.policy, self.max_steps = policy, max_steps
        self._rng = np.random.default_rng(seed)
        self.reset()

    @classmethod
    def load(
        cls, path: str | Path, *, device: str | None = None, model: str | None = None, seed: int | None = None
    ) -> "Agent":
        """`path` is a run, its adapter or a checkpoint. `model` says where the base model is, if it has moved."""
        folder = next((f for f in (Path(path), Path(path) / "adapter") if (f / CARD).is_file()), None)
        if folder is None:
            raise InputError(
                f"{path} holds no trained agent. If training stopped early, finish it with --resume, "
                "or load a folder from its checkpoints/."
            )
        card = read_versioned(folder / CARD, FORMAT)
        settings = ModelSettings(name=model or card["model"], adapter=str(folder))
        tokenizer = load_tokenizer(settings)
        weights = load_model(
            settings, torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        )
        weights.get_base_model().name_or_path = card["model"]  # type: ignore  # gates know it by this name
        policy = Policy(weights, tokenizer, Prompt(**card["prompt"]), SamplingSettings(**card["sampling"]))
        return cls(policy, card["max_steps"], seed)

    @property
    def provenance(self) -> Provenance:
        return self.policy.provenance()

    def reset(self) -> None:
        self._context, self._steps_left = Context(), self.max_steps

    def act(self, observation: str, admissible: Sequence[str] | None = None) -> Step:
        """The step has the `action`, and the `confidence` that the episode will succeed (None if unreadable)."""
        if self._steps_left < 1:
            raise InputError(
                f"This episode has used its {self.max_steps} steps, which the confidence counts on. "
                "Call reset() to begin another."
            )
        request = Request(self._context, observation, admissible, self._steps_left, self._rng)
        [(_, answer)] = self.policy.answer([request])
        self._context, self._steps_left = answer.context, self._steps_left - 1
        return answer.step
