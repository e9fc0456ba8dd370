"""A scoring rule as a reward function for TRL's own `GRPOTrainer`, on single turns."""

from collections.abc import Callable
from typing import Any

from ..common.errors import InputError, did_you_mean
from ..episodes.reply import parse_reply
from .scoring import RULES


def calibration_reward(is_right: Callable[..., bool], rule: str = "brier") -> Callable[..., list[float]]:
    """A function for `reward_funcs`. An unreadable confidence scores 0, the worst that a readable one can.

    Args:
        is_right: Called as `is_right(action, **row)`, with a completion's action and its row of the data set.
        rule: The scoring rule: `brier`, `log` or `spherical`.
    """
    if rule not in RULES:
        raise InputError(f"There is no scoring rule {rule!r}. {did_you_mean(rule, RULES)}")

    def reward(completions: list[Any], **columns: Any) -> list[float]:
        rewards = []
        for index, completion in enumerate(completions):
            reply = parse_reply(completion if isinstance(completion, str) else completion[-1]["content"])
            row = {name: values[index] for name, values in columns.items() if isinstance(values, list)}
            readable = reply.confidence is not None
            rewards.append(
                RULES[rule](reply.confidence or 0.0, bool(is_right(reply.action, **row))) * readable
            )
        return rewards

    reward.__name__ = rule  # TRL logs each reward under its function's name.
    return reward
