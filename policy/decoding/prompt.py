"""What the agent is told at each step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ...common.digests import short_digest
from ...episodes.messages import Message, decode_messages, join_messages, map_text
from ...episodes.reply import TAGS, Frame, format_instructions
from ..settings import SamplingSettings
from .markers import escape_tags
from .tools import with_tools_listed


@dataclass(frozen=True)
class Prompt:
    instructions: str
    show_admissible: bool
    max_steps: int  # It is a part of the prompt, since each message counts down from it.
    # Any other is the chat template's own for tool calls, which then shows the tools too.
    frame: Frame = TAGS
    system: str = ""  # The user's own system prompt.
    single_turn: bool = False  # An episode is one question and one answer, so nothing is counted down.

    @classmethod
    def for_task(
        cls,
        how_to_play: str,
        max_steps: int,
        sampling: SamplingSettings,
        frame: Frame = TAGS,
        system: str = "",
        single_turn: bool = False,
    ) -> "Prompt":
        """The prompt that gives an environment's instructions, and then the format of a reply."""
        how_to_reply = format_instructions(
            sampling.reasoning_tokens > 0, frame, single_turn, sampling.constrained
        )
        instructions = f"{how_to_play}\n{how_to_reply}".strip()
        return cls(instructions, sampling.show_admissible, max_steps, frame, system, single_turn)

    def message(
        self,
        observation: str,
        admissible: Sequence[str] | None,
        steps_left: int,
        first: bool,
        escape: Callable[[str], str] = escape_tags,
    ) -> str:
        """What the model is told at a step. Like an observation, it may carry several chat messages.

        Args:
            observation: Plain text or encoded messages.
            admissible: The actions that the environment takes, if it lists them.
            steps_left: How many steps remain, this one included.
            first: Whether the episode begins here, and so needs the instructions.
            escape: Makes outside text harmless to the model's tokenizer and template.
        """
        observation = with_tools_listed(observation) if first else observation
        messages = list(decode_messages(map_text(observation, escape)))
        if messages[-1].role == "system" or (first and all(each.role != "user" for each in messages)):
            messages.append(Message("user", ""))
        if first:
            # The instructions go to the user's role, which every chat template has.
            task = [message.role for message in messages].index("user")
            messages[task] = Message("user", f"{self.instructions}\n\n{messages[task].content}")
            if self.system:
                messages.insert(0, Message("system", self.system))
        lines = [messages[-1].content]
        if admissible and self.show_admissible:
            lines.append(f"Admissible actions: {escape('; '.join(admissible))}")
        if not self.single_turn:
            lines.append(f"Steps left: {steps_left}")
        return join_messages([*messages[:-1], replace(messages[-1], content="\n".join(lines))])

    @property
    def digest(self) -> str:
        return short_digest(self.message("", ["?"], self.max_steps, first=True))
