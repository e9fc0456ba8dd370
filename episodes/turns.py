"""An episode as tokens: what the model saw, and each choice that it made."""

from dataclasses import dataclass, field
from typing import Any, Literal

from .records import Episode, LostEpisode
from .signals import Signals

Role = Literal["reasoning", "action", "tag", "number"]


@dataclass(frozen=True)
class Choice:
    """A token that the model chose. Forced tokens have no such record, and so earn no credit."""

    index: int  # Its place in the reply.
    role: Role
    logprob: float  # In the distribution that it was drawn from.
    entropy: float  # Of that distribution.
    options: tuple[int, ...] | None = None  # The tokens allowed here, or None for the whole vocabulary.
    values: tuple[float, ...] = ()  # In a number: the confidence that each option stands for.
    logprobs: tuple[float, ...] = ()  # In a number: the logprob of each option.
    # The token drawn, if it ended free text and the reply has the closing tag in its place.
    replaced: int | None = None


@dataclass(frozen=True)
class Turn:
    prompt: tuple[int, ...]
    reply: tuple[int, ...]
    choices: tuple[Choice, ...]
    kv: Any = field(default=None, compare=False)  # A handle on cached states that an update can reuse.

    def token_of(self, choice: Choice) -> int:
        """The token that the model drew at this choice."""
        return self.reply[choice.index] if choice.replaced is None else choice.replaced


@dataclass(frozen=True)
class Attempt:
    episode: Episode
    turns: tuple[Turn, ...]  # One for each of the episode's steps.
    signals: tuple[Signals | None, ...] = ()  # One for each step too, or None where a step has none.


@dataclass(frozen=True)
class Group:
    """Attempts at one task."""

    attempts: tuple[Attempt, ...]
    lost: tuple[LostEpisode, ...] = ()

    @property
    def episodes(self) -> list[Episode | LostEpisode]:
        played = [attempt.episode for attempt in self.attempts]
        return sorted([*played, *self.lost], key=lambda episode: episode.attempt)
