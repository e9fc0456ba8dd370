"""What an episode asks of a policy at each step, and what it gets back."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from ..episodes.records import Provenance, Step
from ..episodes.reply import TAGS, Frame, parse_reply
from ..episodes.signals import Signals
from ..episodes.turns import Turn
from .decoding.chat import Context


@dataclass(frozen=True)
class Request:
    context: Context  # the conversation before this observation
    observation: str
    admissible: Sequence[str] | None
    steps_left: int
    rng: np.random.Generator
    script: tuple[int, ...] = ()  # tokens that the reply has to begin with
    action: str | None = None  # written for the model, which then only states its confidence
    draw_number: bool = False  # as a sampled reward design does while it trains
    greedy: bool = False  # take the likeliest tokens. Their logprobs stay comparable with a sampled reply's

    def step(self, reply: str, tokens: tuple[int, ...] = (), frame: Frame = TAGS) -> Step:
        parsed = parse_reply(reply, frame)
        admissible = None if self.admissible is None else tuple(self.admissible)
        return Step(self.observation, parsed.action, parsed.confidence, {}, reply, tokens, admissible)


@dataclass(frozen=True)
class Answer:
    step: Step
    turn: Turn
    context: Context  # the conversation with this reply in it
    signals: Signals | None = None
    asked: Context | None = None  # The conversation that was replied to.


@dataclass(frozen=True)
class NoAnswer:
    """A server failed. That costs the episode, and is not the agent's failure."""

    error: str


class Answerer(Protocol):
    def answer(self, requests: Sequence[Request]) -> Iterator[tuple[int, Answer | NoAnswer]]: ...

    def provenance(self, env: str = "", split: str = "") -> Provenance: ...
