"""A trained agent, for the user's own loop."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ..common.errors import InputError
from ..config.agent_config import AGENT_CONFIG
from ..episodes.records import Provenance, Step
from ..policy.decoding.chat import Context
from ..policy.exchange import Answer, Answerer, Request
from .loading import load_agent
from .scorer import Scorer


class Agent:
    """Plays one episode at a time: `reset()`, then `act(observation)` at each step."""

    def __init__(self, policy: Answerer, max_steps: int, seed: int | None = None) -> None:
        self._policy, self.max_steps = policy, max_steps
        self._rng = np.random.default_rng(seed)
        self.reset()

    @classmethod
    def load(
        cls,
        path: str | Path,
        *,
        estimators: Sequence[str | Path] = (),
        device: str | None = None,
        model: str | None = None,
        seed: int | None = None,
    ) -> "Agent":
        """`path` is a run, its adapter or a checkpoint. `model` says where the base model is, if it has moved.

        Each saved estimator adds its score to the steps' `scores`.
        """
        folder = next((f for f in (Path(path), Path(path) / "adapter") if (f / AGENT_CONFIG).is_file()), None)
        if folder is None:
            raise InputError(
                f"{path} holds no trained agent. If training stopped early, finish it with --resume, "
                "or load a folder from its checkpoints/."
            )
        policy = load_agent(folder, device, model)
        return cls(Scorer.over(policy, estimators), policy.prompt.max_steps, seed)

    @property
    def provenance(self) -> Provenance:
        return self._policy.provenance()

    def reset(self) -> None:
        self._context, self._steps_left = Context(), self.max_steps

    def act(self, observation: str, admissible: Sequence[str] | None = None) -> Step:
        """The step has the `action`, and the `confidence` that the episode will succeed (None if unreadable)."""
        if self._steps_left < 1:
            raise InputError(
                f"This episode has used its {self.max_steps} steps, which the confidence counts on. "
                "Call reset() to begin another."
            )
        [(_, answer)] = self._policy.answer(
            [Request(self._context, observation, admissible, self._steps_left, self._rng)]
        )
        assert isinstance(answer, Answer)  # only a server gives none
        self._context, self._steps_left = answer.context, self._steps_left - 1
        return answer.step
