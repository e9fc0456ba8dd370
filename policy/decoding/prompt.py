"""What the agent is told at each step."""

from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import sha256

from ...episodes.reply import TAGS, Frame, format_instructions
from ..settings import SamplingSettings
from .tools import with_tools_listed


@dataclass(frozen=True)
class Prompt:
    instructions: str
    show_admissible: bool
    max_steps: int  # a part of the prompt, since each message counts down from it
    frame: Frame = (
        TAGS  # any other is the chat template's own for tool calls, and it then shows the tools too
    )

    @classmethod
    def for_game(
        cls, how_to_play: str, max_steps: int, sampling: SamplingSettings, frame: Frame = TAGS
    ) -> "Prompt":
        how_to_reply = format_instructions(sampling.reasoning_tokens > 0, frame)
        return cls(f"{how_to_play}\n{how_to_reply}".strip(), sampling.show_admissible, max_steps, frame)

    def message(
        self, observation: str, admissible: Sequence[str] | None, steps_left: int, first: bool
    ) -> str:
        # The instructions open the first message, since some chat templates have no system role.
        lines = [self.instructions, "", with_tools_listed(observation)] if first else [observation]
        if admissible and self.show_admissible:
            lines.append(f"Admissible actions: {'; '.join(admissible)}")
        return "\n".join([*lines, f"Steps left: {steps_left}"])

    @property
    def digest(self) -> str:
        return sha256(self.message("", ["?"], self.max_steps, first=True).encode()).hexdigest()[:12]
