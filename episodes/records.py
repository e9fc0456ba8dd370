"""The frozen records that pass between the other folders."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Event = Literal["episode", "call", "field"]


@dataclass(frozen=True)
class Provenance:
    """What produced an episode. A threshold holds only while `model`, `prompt` and `sampling` do."""

    model: str  # the base model's name, and a digest of the adapter's weights if there is one
    prompt: str  # a digest of the instructions and the reply format
    sampling: Mapping[str, Any] = field(default_factory=dict)
    env: str = ""  # name and version
    split: str = ""


@dataclass(frozen=True)
class Step:
    observation: str
    action: str
    confidence: float | None  # stated chance that the episode ends in success; None if unreadable
    scores: Mapping[str, float | None] = field(default_factory=dict)  # other estimators, by name
    reply: str = ""  # all that the model wrote, reasoning included
    tokens: tuple[int, ...] = ()  # the reply as it was sampled, so that it can be replayed exactly
    admissible: tuple[str, ...] | None = None
    # The scores of each field of a tool call.
    fields: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    reward: float | None = None  # What the environment paid for this step, if it grades its episodes.
    prompt_cut: bool = False  # Turns were dropped or shortened to fit the context.
    reply_cut: bool = False  # The reply was ended by its token limit.
    # The stronger agent whose `action` and `reply` these are, once an episode is escalated. `confidence` and
    # `scores` stay the first agent's: those that the gate refused at the handover, and none after it.
    played_by: str = ""
    refused_action: str | None = None  # At the handover: the first agent's action, which never ran.


@dataclass(frozen=True)
class ScoreKind:
    predicts: Event = "episode"
    probability: bool = True  # False for a score that only ranks, such as a logprob


@dataclass(frozen=True)
class Episode:
    task_id: str
    attempt: int
    success: bool
    steps: tuple[Step, ...]
    truncated: bool = False  # the step limit ended it
    withheld: bool = False  # a gate ended it, so `success` doesn't say how it would have gone
    provenance: Provenance | None = None
    score_kinds: Mapping[str, ScoreKind] = field(default_factory=dict)  # by name; "stated" is the confidence
    error: str = ""  # How the environment broke after the agent had acted, which fails the episode.


@dataclass(frozen=True)
class LostEpisode:
    """An attempt that the environment or a server broke off. It is counted, and never scored."""

    task_id: str
    attempt: int
    error: str
