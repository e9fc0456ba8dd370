"""From groups of episodes to the samples of an update: what each sampled token earns.

The task's advantage goes to reasoning and actions, and the format's to freely written tags. Only a sampled
reward design lets the confidence's score reach an action.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np
import torch
from torch.nn.functional import layer_norm, pad

from ..common.ranks import Ranks
from ..config.settings import Settings
from ..episodes.records import Episode, Step
from ..episodes.turns import Choice, Group, Turn
from ..policy.engine.network import Network
from ..rewards.designs import Peers

_EMA_DECAY = 0.99  # Of the running mean confidences, at each step.
_VALUE_RIDGE = 3.0  # How strongly the value head keeps to what earlier iterations taught it.


@dataclass(frozen=True)
class Sample:
    """A turn, less the choices that have nothing to learn. Each tuple has one entry for each choice."""

    turn: Turn
    advantages: tuple[float, ...]
    option_rewards: tuple[tuple[float, ...], ...]  # Empty, except in a number that is trained by expectation.
    weight: float = 1.0  # Of the loss on such a number.


def centred(rewards: Sequence[float], leave_one_out: bool = False) -> list[float]:
    """Each reward less the mean, or with `leave_one_out` less the others' mean (RLOO).

    Dividing by the standard deviation, as GRPO does, would make the policy overconfident.
    """
    if len(set(rewards)) < 2:
        return [0.0] * len(rewards)
    mean, scale = fmean(rewards), len(rewards) / (len(rewards) - leave_one_out)
    return [scale * (reward - mean) for reward in rewards]


def returns(episodes: Sequence[Episode]) -> list[float]:
    """What the actions of a group's episodes are trained on: the sum of graded rewards, or else success."""
    if all(step.reward is None for episode in episodes for step in episode.steps):
        return [float(episode.success) for episode in episodes]
    totals = [
        sum(step.reward or 0.0 for step in e.steps) if _is_graded(e) else float(e.success) for e in episodes
    ]
    # Where steps cost something, crashing the environment must not be a cheap way out.
    return [min(totals) if episode.error else total for episode, total in zip(episodes, totals, strict=True)]


def _is_graded(episode: Episode) -> bool:
    return any(step.reward is not None for step in episode.steps)


def group_samples(
    group: Group, settings: Settings, peers: Peers | None = None, values: Iterator[float] | None = None
) -> list[Sample]:
    """A sample for each of the group's turns that has something to learn.

    Args:
        group: The attempts at one task.
        settings: They choose the baseline and the reward design.
        peers: The iteration's statistics, which some designs' rewards use.
        values: A critic's estimate before each step, to be the baseline in place of the group's mean.
    """
    peers, rloo = peers or Peers(), settings.train.advantage == "rloo"
    episodes = [attempt.episode for attempt in group.attempts]
    totals = returns(episodes)
    step_rewards = [step_reward(step, e.success, peers, settings) for e in episodes for step in e.steps]
    step_advantages = iter(centred(step_rewards, rloo))

    samples = []
    for attempt, total, group_advantage in zip(group.attempts, totals, centred(totals, rloo), strict=True):
        for turn in attempt.turns:
            task_advantage = total - next(values) if values else group_advantage
            step_advantage = next(step_advantages)
            by_role: dict[str, float]
            if settings.draws_numbers:
                by_role = dict.fromkeys(
                    ("reasoning", "action", "tag", "number"), task_advantage + step_advantage
                )
            else:
                by_role = {"reasoning": task_advantage, "action": task_advantage, "tag": step_advantage}
            samples.append(make_sample(turn, by_role, attempt.episode.success, peers, settings))
    return [sample for sample in samples if sample.turn.choices]


def step_reward(step: Step, success: bool, peers: Peers, settings: Settings) -> float:
    """What a reply earns besides the outcome: for its format and, under a sampled design, for its number."""
    # The confidence adapter always writes a number, so there only the action can be malformed.
    well_formed = bool(step.action) if settings.uses_confidence_adapter else step.confidence is not None
    reward = settings.reward.format * well_formed
    if settings.draws_numbers:
        confidence = 0.5 if step.confidence is None else step.confidence
        reward += settings.reward.weight * settings.design.reward(confidence, success, peers)
    return reward


def make_sample(
    turn: Turn, by_role: Mapping[str, float], success: bool, peers: Peers, settings: Settings
) -> Sample:
    """Give each choice the advantage that `by_role` has for its role, and drop those with no gradient.

    If "number" is not in `by_role`, the number is trained on its expected reward. Its choices then get the
    reward of every option in place of an advantage.
    """

    def is_trained(choice: Choice) -> bool:
        if choice.role in by_role:
            return bool(by_role[choice.role] or settings.train.kl)
        return not settings.control

    def option_rewards(choice: Choice) -> tuple[float, ...]:
        if choice.role in by_role:
            return ()
        reward = settings.design.reward
        return tuple(reward(confidence, success, peers) for confidence in choice.values)

    choices = tuple(filter(is_trained, turn.choices))
    advantages = tuple(by_role.get(choice.role, 0.0) for choice in choices)
    return Sample(replace(turn, choices=choices), advantages, tuple(map(option_rewards, choices)))


class AdvantageEstimator:
    """Holds what advantages depend on beyond one group. Every rank has the same `state`, and checkpoints keep it."""

    def __init__(self, network: Network, settings: Settings, ranks: Ranks) -> None:
        self._network, self._settings, self._ranks = network, settings, ranks
        # The mean confidence of failures, and that of successes.
        self.state = {"running_confidence": torch.full((2,), 0.5, dtype=torch.float64)}
        if settings.train.advantage == "ppo":
            network.tap([len(network.layers) - 1])
            self.state["value_head"] = torch.zeros(network.base.config.get_text_config().hidden_size + 1)

    def compute_advantages(self, groups: Sequence[Group]) -> list[Sample]:
        """The samples of this rank's groups."""
        peers = self.peers(groups)
        values = iter(self._values(groups)) if "value_head" in self.state else None
        return [sample for group in groups for sample in group_samples(group, self._settings, peers, values)]

    def peers(self, groups: Sequence[Group]) -> Peers:
        """The iteration's statistics, over all ranks. It returns the running means so far, then updates them."""
        mine = [
            [(a.episode.success, [step.confidence for step in a.episode.steps]) for a in group.attempts]
            for group in groups
        ]
        episodes = [episode for group in self._ranks.unshard(mine) for episode in group]
        stated = [(won, c) for won, confidences in episodes for c in confidences if c is not None]
        running = self.state["running_confidence"].tolist()
        peers = Peers(
            success=fmean(won for won, _ in episodes),
            confidence=fmean([confidence for _, confidence in stated] or [0.5]),
            of_successes=running[True],
            of_failures=running[False],
        )
        for won, confidence in stated:
            running[won] = _EMA_DECAY * running[won] + (1 - _EMA_DECAY) * confidence
        self.state["running_confidence"] = torch.tensor(running, dtype=torch.float64)
        return peers

    def _values(self, groups: Sequence[Group]) -> list[float]:
        """PPO's value at each step. The head gives it before it learns from these episodes."""
        head, mine = self.state["value_head"], []
        for group in groups:
            pairs = zip(group.attempts, returns([a.episode for a in group.attempts]), strict=True)
            mine.append([(self._features(turn), total) for attempt, total in pairs for turn in attempt.turns])
        features, totals = zip(*(step for group in self._ranks.unshard(mine) for step in group), strict=True)
        # One ridge step on the residuals. The head predicts the return less 0.5, and the model gets no gradient.
        seen = torch.from_numpy(np.stack(features))
        residuals = torch.tensor(totals).float() - 0.5 - seen @ head
        ridge = _VALUE_RIDGE * torch.eye(len(head))
        self.state["value_head"] = head + torch.linalg.solve(seen.T @ seen + ridge, seen.T @ residuals)
        low, high = min(0, *totals), max(1, *totals)
        return [float(np.clip(0.5 + step @ head.numpy(), low, high)) for group in mine for step, _ in group]

    @torch.inference_mode()
    def _features(self, turn: Turn) -> np.ndarray:
        """The last layer's output before the reply begins, scaled to length 1, and a 1 for the bias."""
        last = np.array([len(turn.prompt) - 1])
        state = self._network.tapped_outputs(np.array(turn.prompt), last, turn.kv)[0, 0].float().cpu()
        return pad(layer_norm(state, state.shape) / len(state) ** 0.5, (0, 1), value=1.0).numpy()
