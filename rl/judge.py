"""What credit depends on beyond one group: the iteration's other episodes, and PPO's value head."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import layer_norm, pad

from ..common.ranks import Ranks
from ..config.settings import Settings
from ..episodes.records import Episode
from ..episodes.turns import Group
from ..policy.engine.network import Network
from ..rewards.designs import Peers
from .advantages import Sample, credit

_RUNNING = 0.99  # of a running mean stays at each step
_VALUE_INERTIA = 3.0  # how strongly the value head keeps to what earlier iterations taught it


class AdvantageEstimator:
    """Every process holds the same `state`, which a checkpoint keeps."""

    def __init__(self, network: Network, settings: Settings, ranks: Ranks) -> None:
        self._network, self._settings, self._ranks = network, settings, ranks
        self.state = {"running_confidence": torch.full((2,), 0.5, dtype=torch.float64)}  # failures, successes
        if settings.train.advantage == "ppo":
            network.tap([len(network.layers) - 1])
            self.state["value_head"] = torch.zeros(network.base.config.get_text_config().hidden_size + 1)

    def rows(self, groups: Sequence[Group]) -> list[Sample]:
        peers = self.peers([[attempt.episode for attempt in group.attempts] for group in groups])
        values = iter(self._values(groups)) if "value_head" in self.state else None
        return [row for group in groups for row in credit(group, self._settings, peers, values)]

    def peers(self, groups: Sequence[Sequence[Episode]]) -> Peers:
        """Of every process's groups. The running means are those from before them, and are then moved on."""
        mine = [[(e.success, [step.confidence for step in e.steps]) for e in group] for group in groups]
        episodes = [episode for group in self._ranks.gather(mine) for episode in group]
        stated = [(won, c) for won, confidences in episodes for c in confidences if c is not None]
        running = self.state["running_confidence"].tolist()
        peers = Peers(
            fmean(won for won, _ in episodes), fmean([c for _, c in stated] or [0.5]), *running[::-1]
        )
        for won, confidence in stated:
            running[won] = _RUNNING * running[won] + (1 - _RUNNING) * confidence
        self.state["running_confidence"] = torch.tensor(running, dtype=torch.float64)
        return peers

    def _values(self, groups: Sequence[Group]) -> list[float]:
        """Each step's value as the head had it before these outcomes, which it then learns from."""
        head = self.state["value_head"]
        mine = [
            [
                (self._features(turn.prompt, turn.kv), a.episode.success)
                for a in group.attempts
                for turn in a.turns
            ]
            for group in groups
        ]
        features, outcomes = zip(*(step for group in self._ranks.gather(mine) for step in group), strict=True)
        # One ridge step on the residuals. The head is linear on states that it does not train.
        seen = torch.from_numpy(np.stack(features))
        residuals = torch.tensor(outcomes).float() - 0.5 - seen @ head
        inertia = _VALUE_INERTIA * torch.eye(len(head))
        self.state["value_head"] = head + torch.linalg.solve(seen.T @ seen + inertia, seen.T @ residuals)
        return [float(np.clip(0.5 + step @ head.numpy(), 0, 1)) for group in mine for step, _ in group]

    @torch.inference_mode()
    def _features(self, prompt: tuple[int, ...], kv: object) -> np.ndarray:
        """The last layer's output before the reply begins, scaled to length 1, and a 1 for the bias."""
        state: Tensor = self._network.tapped_outputs(np.array(prompt), np.array([len(prompt) - 1]), kv)  # type: ignore
        state = state[0, 0].float().cpu()
        return pad(layer_norm(state, state.shape) / len(state) ** 0.5, (0, 1), value=1.0).numpy()
