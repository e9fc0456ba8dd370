"""One use of a score, as a curve beside the curves of its simple baselines."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from .resampling import Estimate, Floats
from .verdict import Finding, against_baselines

OURS = "score"  # The key of the score's own line.
BASELINE_NAMES = {
    "random": "a random choice",
    "vote": "a majority vote",
    "shortest": "the shortest attempt",
    "step_limit": "a step limit",
    "logprob": "a logprob",
}


@dataclass(frozen=True)
class Benefit:
    score: str
    tasks: int
    x: tuple[float, ...]
    lines: Mapping[str, tuple[Estimate, ...]]  # A value at each x, for the score and for each baseline.
    leads: Mapping[str, tuple[Estimate, ...]]  # The score's line less each baseline's, as paired differences.
    judged_at: float  # The x that `pays` and `text` speak of.
    pays: Finding
    text: str
    note: str  # What was counted.

    @classmethod
    def of(
        cls,
        score: str,
        tasks: int,
        x: Sequence[float],
        lines: Mapping[str, Floats],
        judged_at: float,
        claim: str,
        note: str,
    ) -> Self:
        """Judge curves that were measured on the same draws.

        Args:
            score: The score's name.
            tasks: How many tasks the curves were measured on.
            x: Where the curves were measured.
            lines: Each curve as [draws, points]. The score's own is under `OURS`.
            judged_at: The x at which it has to beat every line that is in `BASELINE_NAMES`.
            claim: A sentence about the score there, with `{}` for its value.
            note: What was counted.
        """

        def estimates(line: Floats) -> tuple[Estimate, ...]:
            return tuple(map(Estimate.of, line.T))

        place = list(x).index(judged_at)
        shown = {name: estimates(line) for name, line in lines.items()}
        leads = {
            name: estimates(lines[OURS] - line) for name, line in lines.items() if name in BASELINE_NAMES
        }
        pays, comparison = against_baselines({BASELINE_NAMES[name]: leads[name][place] for name in leads})
        text = f"{claim.format(format(shown[OURS][place], '.0%'))} {comparison}"
        return cls(score, tasks, tuple(x), shown, leads, judged_at, pays, text, note)
