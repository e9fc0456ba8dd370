"""Episodes played under a gate, which sees each action before it runs."""

from collections.abc import Callable
from dataclasses import asdict, replace

from ..envs.base import StepResult
from ..episodes.messages import Message, decode_messages, encode_messages
from ..episodes.records import Episode, Provenance, Step
from ..gate.gate import Gate
from .env_pool import Split
from .play import EpisodeRunner
from .seeds import Seed

Handoff = Callable[[str, tuple[Step, ...]], str | None]
"""Gets the task's id and the steps so far, the last not yet run. Gives an action to run, or None to stop."""


class GatedRunner(EpisodeRunner):
    """An action that the gate doesn't pass goes to `handoff`. With none, the episode is stopped and withheld."""

    def __init__(
        self, split: Split, task_id: str, attempt: int, seed: Seed, gate: Gate, handoff: Handoff | None
    ) -> None:
        super().__init__(split, task_id, attempt, seed)
        self._gate, self._handoff = gate, handoff
        self._withheld = self._stopped = False
        self._notice = ""

    def act(self, action: str) -> None:
        steps = tuple(answer.step for answer in self.answers)
        score = steps[-1].confidence if self._gate.score == "stated" else steps[-1].scores[self._gate.score]
        self._notice = ""
        if not self._gate.passes(score, len(steps) - 1):
            self._withheld = True
            chosen = self._handoff(self.task_id, steps) if self._handoff else None
            if chosen is None:
                self._stopped = True
                return
            self._notice = "" if chosen == action else f"(A person chose this action instead: {chosen})\n"
            action = chosen
        super().act(action)

    def look(self) -> StepResult:
        if self._stopped:
            return StepResult("", done=True)
        result = super().look()
        return replace(result, text=_with_notice(result.text, self._notice)) if self._notice else result

    def episode(self, last: StepResult, provenance: Provenance) -> Episode:
        return replace(super().episode(last, provenance), withheld=self._withheld)


def _with_notice(observation: str, notice: str) -> str:
    messages = decode_messages(observation)
    if messages == (Message("user", observation),):
        return notice + observation
    # It comes last, since a tool's result has to follow the call directly.
    return encode_messages([*map(asdict, messages), {"role": "user", "content": notice.strip()}])
