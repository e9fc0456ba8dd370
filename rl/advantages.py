"""Who earns what: pure functions from a group to the rows of an update.

By default the task's advantage goes to reasoning and actions, and the format's to freely written tags.
The number is scored apart, so no action can gain by making the outcome easier to predict.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from ..config.settings import Settings
from ..episodes.records import Step
from ..episodes.turns import Choice, Group, Turn
from ..rewards.designs import Design, Peers, find_design


@dataclass(frozen=True)
class Sample:
    """A turn, less the choices that have nothing to learn, with one entry a choice in each tuple."""

    turn: Turn
    advantages: tuple[float, ...]
    payoffs: tuple[tuple[float, ...], ...]  # in a number that is trained exactly: each option's reward
    weight: float = 1.0  # of that exact loss


def centred(rewards: Sequence[float], leave_one_out: bool = False) -> list[float]:
    """Not divided by a deviation, which would breed overconfidence and blow up rounding residue."""
    if len(set(rewards)) < 2:
        return [0.0] * len(rewards)
    mean, scale = fmean(rewards), len(rewards) / (len(rewards) - leave_one_out)
    return [scale * (reward - mean) for reward in rewards]


def credit(
    group: Group, settings: Settings, peers: Peers | None = None, values: Iterator[float] | None = None
) -> list[Sample]:
    """`values` gives a critic's chance of success before each step, in place of the group's mean outcome."""
    design, peers = find_design(settings.reward.design), peers or Peers()
    rloo = settings.train.advantage == "rloo"
    episodes = [attempt.episode for attempt in group.attempts]
    for_task = centred([float(episode.success) for episode in episodes], rloo)
    rewards = [step_reward(step, e.success, design, peers, settings) for e in episodes for step in e.steps]
    for_step = iter(centred(rewards, rloo))

    rows = []
    for attempt, against_group in zip(group.attempts, for_task, strict=True):
        success = attempt.episode.success
        for turn in attempt.turns:
            task, step = success - next(values) if values else against_group, next(for_step)
            earned = {"reasoning": task, "action": task, "tag": step}
            if settings.draws_numbers:
                earned = dict.fromkeys([*earned, "number"], task + step)
            rows.append(make_row(turn, earned, success, design, peers, settings))
    return [row for row in rows if row.turn.choices]


def step_reward(step: Step, success: bool, design: Design, peers: Peers, settings: Settings) -> float:
    """What a reply earns by being sampled, besides the outcome. A sampled design reads no number as 0.5."""
    readable = settings.reward.format * (step.confidence is not None)
    if not settings.draws_numbers:
        return readable
    confidence = 0.5 if step.confidence is None else step.confidence
    return readable + settings.reward.weight * design.reward(confidence, success, peers)


def make_row(
    turn: Turn, earned: Mapping[str, float], success: bool, design: Design, peers: Peers, settings: Settings
) -> Sample:
    """A role in `earned` is trained through its sampled token. A number that is not there is trained exactly."""

    def is_trained(choice: Choice) -> bool:
        return (
            bool(earned[choice.role] or settings.train.kl) if choice.role in earned else not settings.control
        )

    choices = tuple(filter(is_trained, turn.choices))
    payoffs = [
        () if c.role in earned else tuple(design.reward(v, success, peers) for v in c.values) for c in choices
    ]
    return Sample(
        replace(turn, choices=choices), tuple(earned.get(c.role, 0.0) for c in choices), tuple(payoffs)
    )
