"""What an episode asks of a policy at each step, and what it gets back."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from ..common.errors import InputError
from ..episodes.records import Provenance, Step
from ..episodes.reply import TAGS, Frame, parse_reply
from ..episodes.signals import Signals
from ..episodes.turns import Turn
from .decoding.chat import Context
from .decoding.markers import match_admissible, unescape


@dataclass(frozen=True)
class Request:
    context: Context  # The conversation before this observation.
    observation: str
    admissible: Sequence[str] | None
    steps_left: int
    rng: np.random.Generator
    script: tuple[int, ...] = ()  # Tokens that the reply has to begin with.
    action: str | None = None  # An action to write for the model, which then only states its confidence.
    draw_number: bool = False  # Sample the number, as a sampled reward design does while it trains.
    greedy: bool = False  # Take the likeliest tokens. Their logprobs stay comparable with a sampled reply's.

    def __post_init__(self) -> None:
        if isinstance(self.admissible, str):
            raise InputError(f"The admissible actions are one string, {self.admissible!r:.60}. Give a list.")
        for action in self.admissible or ():
            if not isinstance(action, str):
                raise InputError(
                    f"The admissible action {action!r:.60} is of type {type(action).__name__}. Give strings."
                )

    def step(self, reply: str, tokens: tuple[int, ...] = (), frame: Frame = TAGS) -> Step:
        """The record of a reply to this request. Its action is in the environment's own spelling."""
        parsed = parse_reply(reply, frame)
        admissible = None if self.admissible is None else tuple(self.admissible)
        action = unescape(parsed.action)
        if admissible and parsed.action_span:
            listed = match_admissible(reply[slice(*parsed.action_span)], admissible)
            action = action if listed is None else listed
        return Step(self.observation, action, parsed.confidence, {}, reply, tokens, admissible)


@dataclass(frozen=True)
class Answer:
    step: Step
    turn: Turn
    context: Context  # The conversation with this reply in it.
    signals: Signals | None = None
    asked: Context | None = None  # The conversation that was replied to.


@dataclass(frozen=True)
class NoAnswer:
    """A server failed. That costs the episode, and is not the agent's failure."""

    error: str


class Answerer(Protocol):
    def answer(self, requests: Sequence[Request]) -> Iterator[tuple[int, Answer | NoAnswer]]: ...

    def provenance(self, env: str = "", split: str = "") -> Provenance: ...
