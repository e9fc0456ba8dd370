"""Episodes played under a gate, which sees each action before it runs."""

from collections.abc import Callable
from dataclasses import replace

from ..envs.base import StepResult
from ..episodes.records import Episode, Provenance, Step
from ..gate.gate import Gate
from .env_pool import Split
from .play import EpisodeRunner
from .seeds import Seed

Handoff = Callable[[str, tuple[Step, ...]], str | None]
"""Gets the task's id and the steps so far, the last not yet run. Gives an action to run, or None to stop."""


class GatedRunner(EpisodeRunner):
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
            return StepResult("", over=True)
        scene = super().look()
        return replace(scene, text=self._notice + scene.text)

    def episode(self, scene: StepResult, provenance: Provenance) -> Episode:
        return replace(super().episode(scene, provenance), withheld=self._withheld)
