"""What the agent is told at each step."""

from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import sha256

from ..episodes.reply import format_instructions
from .settings import SamplingSettings


@dataclass(frozen=True)
class Prompt:
    instructions: str
    show_admissible: bool
    max_steps: int  # a part of the prompt, since each message counts down from it

    @classmethod
    def for_game(cls, how_to_play: str, max_steps: int, sampling: SamplingSettings) -> "Prompt":
        how_to_reply = format_instructions(reasoning=sampling.reasoning_tokens > 0)
        return cls(f"{how_to_play}\n{how_to_reply}".strip(), sampling.show_admissible, max_steps)

    def message(
        self, observation: str, admissible: Sequence[str] | None, steps_left: int, first: bool
    ) -> str:
        # The instructions open the first message, since some chat templates have no system role.
        lines = [self.instructions, "", observation] if first else [observation]
        if admissible and self.show_admissible:
            lines.append(f"Admissible actions: {'; '.join(admissible)}")
        return "\n".join([*lines, f"Steps left: {steps_left}"])

    @property
    def digest(self) -> str:
        return sha256(self.message("", ["?"], self.max_steps, first=True).encode()).hexdigest()[:12]
