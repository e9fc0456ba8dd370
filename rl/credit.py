"""Who earns what: a pure function from a group to the rows of an update.

The task's advantage goes to reasoning and actions, and the format's to freely written tags. The number
is scored apart, so no action can gain by making the outcome easier to predict.
"""

from dataclasses import dataclass, replace
from statistics import fmean

from ..episodes.turns import Group, Turn
from ..rewards.scoring import RULES
from .settings import Settings


@dataclass(frozen=True)
class Row:
    """A turn, less the choices that have nothing to learn, with one entry a choice in each tuple."""

    turn: Turn
    advantages: tuple[float, ...]
    payoffs: tuple[tuple[float, ...], ...]  # in a number: the score that each option would have got


def centred(rewards: list[float]) -> list[float]:
    """Not divided by a deviation, which would breed overconfidence and blow up rounding residue."""
    mean = fmean(rewards) if len(set(rewards)) > 1 else next(iter(rewards), 0.0)
    return [reward - mean for reward in rewards]


def credit(group: Group, settings: Settings) -> list[Row]:
    rule = RULES[settings.reward.design]
    episodes = [attempt.episode for attempt in group.attempts]
    for_task = centred([float(episode.success) for episode in episodes])
    readable = [step.confidence is not None for episode in episodes for step in episode.steps]
    for_format = iter(centred([settings.reward.format * flag for flag in readable]))

    rows = []
    for attempt, task_advantage in zip(group.attempts, for_task, strict=True):
        for turn in attempt.turns:
            earned = {
                "reasoning": task_advantage,
                "action": task_advantage,
                "tag": next(for_format),
                "number": 0.0,
            }
            choices = tuple(
                choice
                for choice in turn.choices
                if (
                    not settings.control
                    if choice.role == "number"
                    else earned[choice.role] or settings.train.kl
                )
            )
            if choices:
                payoffs = tuple(
                    tuple(rule(value, attempt.episode.success) for value in c.values) for c in choices
                )
                rows.append(
                    Row(replace(turn, choices=choices), tuple(earned[c.role] for c in choices), payoffs)
                )
    return rows
