"""The reply format: optional reasoning, an action, and the chance that the episode succeeds."""

import re
from dataclasses import dataclass

THINK, END_THINK = "<think>", "</think>"
ACTION, END_ACTION = "<action>", "</action>"
CONF, END_CONF = "<conf>", "</conf>"

_PERCENT = re.compile(rf"{CONF}\s*([0-9]{{1,3}}(?:\.[0-9]{{1,6}})?)(?:\s*%)?\s*{END_CONF}")


@dataclass(frozen=True)
class Frame:
    """What stands around an action: our own tags, or whatever a chat template puts around a tool call."""

    opening: str = ACTION
    closing: str = END_ACTION
    arguments: str = "arguments"  # the key that a call's arguments go under

    @property
    def end(self) -> str:
        """The tag at which the action is over."""
        return self.closing.strip() if self.closing.strip().startswith("<") else CONF


TAGS = Frame()


@dataclass(frozen=True)
class Reply:
    action: str  # empty if there is none
    confidence: float | None
    action_span: tuple[int, int] | None = None  # of the text between the action's tags


def format_instructions(reasoning: bool, frame: Frame = TAGS) -> str:
    opening = f"Think inside {THINK}{END_THINK}, then reply" if reasoning else "Reply"
    return (
        f"{opening} with {frame.opening}your next action{frame.closing}{CONF}NN{END_CONF}. NN, from 00 to 99, "
        "is the chance in percent that the whole episode ends in success, not that this one action works."
    )


def parse_reply(text: str, frame: Frame = TAGS) -> Reply:
    """The first action after the reasoning, and the first confidence after that action."""
    answer = text.find(END_THINK)
    if answer < 0 and text.lstrip().startswith(THINK):
        return Reply("", None)  # cut off while reasoning: any tags so far are only musings
    tag = frame.opening.strip()
    opening = text.find(tag, answer + len(END_THINK) if answer >= 0 else 0)
    closing = text.find(frame.end, opening) if opening >= 0 else -1
    if closing < 0:
        return Reply("", _confidence(text, max(answer, 0)))
    start = opening + len(tag)
    return Reply(text[start:closing].strip(), _confidence(text, closing), (start, closing))


def _confidence(text: str, start: int) -> float | None:
    opening = text.find(CONF, start)
    match = _PERCENT.match(text, opening) if opening >= 0 else None
    if match is None:
        return None
    percent = float(match[1])
    # 0.8 may mean 80% or 0.8%, and a guess would be scored as if it had been said.
    ambiguous = "." in match[1] and 0 < percent <= 1 and "%" not in match[0]
    return None if ambiguous or percent > 100 else percent / 100
