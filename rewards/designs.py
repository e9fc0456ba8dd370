"""Reward designs: what a stated confidence earns, and how that reaches the weights.

An exact design trains the number on the reward itself, by default in the confidence adapter, and touches no
other token. A sampled one draws the number, and gives every token of the reply the advantage of its reward
plus the outcome.
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import exp
from typing import Any

from ..common.errors import InputError, did_you_mean
from ..common.imports import import_object, name_of
from .scoring import RULES, Rule, brier, log, spherical


@dataclass(frozen=True)
class Peers:
    """Statistics of the other episodes, which some published rewards depend on."""

    success: float = 0.5  # The share of this iteration's episodes that succeeded.
    confidence: float = 0.5  # The mean confidence of this iteration's steps.
    of_successes: float = 0.5  # A running mean of the confidence in successful episodes.
    of_failures: float = 0.5  # The same in failed episodes.


# A function of the confidence, the episode's outcome and the peers. Below, the first two are `c` and `y`.
Reward = Callable[[float, bool, Peers], float]


@dataclass(frozen=True)
class Design:
    reward: Reward
    exact: bool = False  # Train on the gradient of the reward itself, with no sampled number.
    shares_weights: bool = False  # An exact design whose number the policy's own weights write and learn.


def _sigmoid(x: float) -> float:
    return 1 / (1 + exp(-x))


def _spread(c: float) -> float:
    return 4 * c * (1 - c)


def _dispersion(c: float, peers: Peers) -> float:
    return min(1.0, 4 * (c - peers.confidence) ** 2)


def _decision(c: float, y: bool) -> float:
    acts = _sigmoid(10 * (c - 0.5))
    return acts * y + 0.5 * (1 - acts)


def _ranking(c: float, y: bool, peers: Peers) -> float:
    return _sigmoid((c - peers.of_failures if y else peers.of_successes - c) / 0.1)


def _balanced(c: float, y: bool, peers: Peers) -> float:
    return brier(c, y) * 0.5 / (peers.success if y else 1 - peers.success)


def _margin(c: float, y: bool) -> float:
    """With equal constants on both sides, which keeps it proper."""
    return 0.5 * (1 - (1 - c) ** 2 if y else -(c**2))


def _exact(rule: Callable[[float, bool], float]) -> Design:
    return Design(lambda c, y, _: rule(c, y), exact=True)


DESIGNS: dict[str, Design] = {
    **{name: _exact(rule) for name, rule in RULES.items()},
    # arXiv:2508.18847
    "conftuner": Design(lambda c, y, _: brier(c, y), exact=True, shares_weights=True),
    # arXiv:2610.18614
    "paper": Design(lambda c, y, _: brier(c, y) + 0.1 * _spread(c)),
    "paper-no-bonus": Design(lambda c, y, _: brier(c, y)),
    "paper-dispersion": Design(lambda c, y, peers: brier(c, y) + 0.1 * _dispersion(c, peers)),
    "paper-log": Design(lambda c, y, _: log(c, y) + 0.1 * _spread(c)),
    "paper-spherical": Design(lambda c, y, _: spherical(c, y) + 0.1 * _spread(c)),
    "paper-l1": Design(lambda c, y, _: 1 - abs(c - y) + 0.1 * _spread(c)),
    "paper-decision": Design(lambda c, y, _: _decision(c, y) + 0.1 * _spread(c)),
    "paper-ranking": Design(lambda c, y, peers: _ranking(c, y, peers) + 0.1 * _spread(c)),
    "paper-balanced": Design(lambda c, y, peers: _balanced(c, y, peers) + 0.1 * _spread(c)),
    # arXiv:2507.16806 and arXiv:2601.07264
    "rlcr": Design(lambda c, y, _: -((c - y) ** 2)),
    "rlcr-third": Design(lambda c, y, _: -((c - y) ** 2) / 3),
    "margin": Design(lambda c, y, _: _margin(c, y)),
}


def design_name(design: str | Rule | Design) -> str:
    """The name under which settings hold a design, which may have been given as a Python object."""
    return name_of(design) if callable(design) or isinstance(design, Design) else design


def find_design(name: str) -> Design:
    """One of ours, or `module:name`: a `Design`, or a function of confidence and success to train exactly."""
    if name in DESIGNS:
        return DESIGNS[name]
    if ":" not in name:
        raise InputError(f"There is no reward design {name!r}. {did_you_mean(name, DESIGNS)}")
    found: Any = import_object(name, "reward.design")
    design = found if isinstance(found, Design) else _exact(found)
    try:
        float(design.reward(0.5, True, Peers()))
    except (TypeError, ValueError) as error:
        raise InputError(
            f"Can't use {name!r} as a reward design: {error}. Name a function of (confidence, success) that "
            "returns a number, as module:function."
        ) from error
    return design
