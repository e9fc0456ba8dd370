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
    arguments: str = "arguments"  # The key that a call's arguments go under.

    @property
    def end(self) -> str:
        """The tag at which the action is over."""
        return self.closing.strip() if self.closing.strip().startswith("<") else CONF


@dataclass(frozen=True)
class Thinking:
    """What stands around reasoning: <think> tags, or a chat template's own markers, such as channel names."""

    opening: str = THINK
    closing: str = f"{END_THINK}\n"

    @property
    def end(self) -> str:
        """The marker at which the reasoning is over."""
        return self.closing.strip()

    def in_think_tags(self, reply: str) -> str:
        """The reply with <think> tags for these markers, so that records read the same for every model."""
        return reply.replace(self.opening.strip(), THINK, 1).replace(self.end, END_THINK, 1)

    def split(self, reply: str) -> tuple[str, str]:
        """The reasoning and the answer of a reply in <think> tags, less the space that the markers bring."""
        thought, closed, answer = reply.partition(END_THINK)
        if not closed:
            return "", reply
        space_after_opening = self.opening[len(self.opening.rstrip()) :]
        space_before_closing = self.closing[: self.closing.index(self.end)]
        thought = thought.lstrip().removeprefix(THINK).removeprefix(space_after_opening)
        return thought.removesuffix(space_before_closing), answer.lstrip()


TAGS = Frame()
THINK_TAGS = Thinking()


@dataclass(frozen=True)
class Reply:
    action: str  # Empty if there is none.
    confidence: float | None
    action_span: tuple[int, int] | None = None  # Where the text between the action's tags lies.


def format_instructions(
    reasoning: bool, frame: Frame = TAGS, single_turn: bool = False, tags_forced: bool = False
) -> str:
    """What the model is told about the form of its reply.

    Args:
        reasoning: Whether it reasons before it acts.
        frame: What stands around the action.
        single_turn: Whether an episode is one question and one answer.
        tags_forced: Whether decoding writes the tags for the model.
    """
    if single_turn and tags_forced:
        # Small models answer with whatever example of the form they are shown, and here they need none.
        opening = "Think first. Then give" if reasoning else "Give"
        return f"{opening} your answer, and then the chance in percent that it is right."
    opening = f"Think inside {THINK}{END_THINK}, then reply" if reasoning else "Reply"
    if single_turn:
        return (
            f"{opening} with {frame.opening}the answer{frame.closing}{CONF}NN{END_CONF}. "
            "NN, from 00 to 99, is the chance in percent that the answer is right."
        )
    return (
        f"{opening} with {frame.opening}your next action{frame.closing}{CONF}NN{END_CONF}. NN, from 00 to 99, "
        "is the chance in percent that the whole episode ends in success, not that this one action works."
    )


def parse_reply(text: str, frame: Frame = TAGS, thinking: Thinking = THINK_TAGS) -> Reply:
    """The first action after the reasoning, and the first confidence after that action."""
    answer = text.find(thinking.end)
    if answer < 0 and text.lstrip().startswith(thinking.opening.strip()):
        return Reply("", None)  # It was cut off while reasoning, so any tags so far are only drafts.
    tag = frame.opening.strip()
    opening = text.find(tag, answer + len(thinking.end) if answer >= 0 else 0)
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
