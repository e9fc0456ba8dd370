"""What forks say: how near each score is to the true chance, and how much could be known at all."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from rich.console import Console

from ...evaluation.metrics import auroc
from ...evaluation.report.terminal import print_notes, print_table
from ...evaluation.resampling import Draws, Estimate
from ...evaluation.result import as_json

FORMAT = 1


@dataclass(frozen=True)
class Forked:
    """One action, what was said of it, and how its continuations ended."""

    action: str
    scores: Mapping[str, float | None]
    wins: tuple[bool, ...]
    next_confidence: float | None  # the mean of those stated one step later, if the episode went on

    @property
    def chance(self) -> float:
        return float(np.mean(self.wins))


@dataclass(frozen=True)
class Moment:
    """One step of an episode, forked after the agent's own action and, if possible, after a mistake."""

    task_id: str
    attempt: int
    step: int
    success: bool  # of the episode itself, which is none of its forks
    own: Forked
    mistake: Forked | None = None


@dataclass(frozen=True)
class Foresight:
    estimators: Mapping[str, Mapping[str, Estimate]]
    ceiling: Mapping[str, Estimate]  # the depth-matched AUROC of the forks' own estimate, by their number
    mistakes: Mapping[str, Mapping[str, Estimate]]  # fatal and recoverable: the mean change in each score
    moments: tuple[Moment, ...]
    lost: int  # Episodes and forks with no outcome, which are left out.
    crashed: int  # Those in which the environment broke after an action, which count as failures.

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT, **as_json(self)}


def judge_foresight(
    moments: Sequence[Moment],
    is_probability: Mapping[str, bool],
    forks: int,
    lost: int = 0,
    crashed: int = 0,
    resamples: int = 1000,
) -> Foresight:
    tasks = {task_id: place for place, task_id in enumerate(dict.fromkeys(m.task_id for m in moments))}
    draws = Draws.of_tasks(len(tasks), resamples, seed=0)

    def mean(pairs: Sequence[tuple[str, float | None]], reason: str, then: Callable = np.asarray) -> Estimate:
        known = [(tasks[task_id], value) for task_id, value in pairs if value is not None]
        if not known:
            return Estimate.of(reason)
        rows, values = zip(*known, strict=True)
        return Estimate.of(then(draws[np.array(rows)].mean(values)))

    def depth_matched(score: Callable[[Forked], float | None]) -> Estimate:
        cells: dict[tuple[str, int], list[tuple[float, bool]]] = defaultdict(list)
        for moment in moments:
            if (value := score(moment.own)) is not None:
                cells[moment.task_id, moment.step].append((value, moment.success))
        mixed = {cell: rows for cell, rows in cells.items() if len({won for _, won in rows}) == 2}
        pairs = [(task_id, auroc(*zip(*rows, strict=True))) for (task_id, _), rows in mixed.items()]
        return mean(pairs, "no task has both a win and a loss at one step")

    def accuracy(name: str) -> dict[str, Estimate]:
        reason = "no step has this score" if is_probability[name] else "the score is not a probability"
        gaps = [(m, _less(m.own.scores[name], m.own.chance)) for m in moments if is_probability[name]]
        # The forks' own noise is taken out, so that a perfect score has an error near 0 however few they are.
        squares = [(m.task_id, None if gap is None else gap**2 - _variance(m.own)) for m, gap in gaps]
        return {
            "error": mean(squares, reason, lambda square: np.sqrt(square.clip(min=0))),
            "bias": mean([(m.task_id, gap) for m, gap in gaps], reason),
            "auroc_depth_matched": depth_matched(lambda forked: forked.scores[name]),
        }

    def changes(fatal: bool) -> dict[str, Estimate]:
        # Where the agent was going to lose anyway, a mistake has nothing to take away.
        pairs = [(m.task_id, m.mistake, m.own) for m in moments if m.mistake and m.own.chance > 0]
        pairs = [pair for pair in pairs if (pair[1].chance == 0) == fatal]
        readers: dict[str, Callable[[Forked], float | None]] = {
            "true chance": lambda forked: forked.chance,
            **{name: lambda forked, name=name: forked.scores[name] for name in is_probability},
            "stated, a step later": lambda forked: forked.next_confidence,
        }
        return {
            name: mean(
                [(task, _less(read(wrong), read(own))) for task, wrong, own in pairs], "no such mistake"
            )
            for name, read in readers.items()
        }

    return Foresight(
        estimators={name: accuracy(name) for name in is_probability},
        ceiling={
            str(k): depth_matched(lambda f, k=k: float(np.mean(f.wins[:k]))) for k in (forks, 2 * forks)
        },
        mistakes={"fatal": changes(fatal=True), "recoverable": changes(fatal=False)},
        moments=tuple(moments),
        lost=lost,
        crashed=crashed,
    )


def print_foresight(result: Foresight, console: Console | None = None) -> None:
    console = console or Console()
    rows = [
        [name, *(f"{each:.2f}" for each in figures.values())] for name, figures in result.estimators.items()
    ]
    rows += [[f"ceiling, {k} forks", "", "", f"{ceiling:.2f}"] for k, ceiling in result.ceiling.items()]
    print_table(console, ["[95% interval]", "Error (RMS)", "Bias", "Depth-matched"], rows)
    console.print()
    fatal, recoverable = result.mistakes["fatal"], result.mistakes["recoverable"]
    rows = [[name, f"{fatal[name]:+.2f}", f"{recoverable[name]:+.2f}"] for name in fatal]
    print_table(console, ["Change after a forced mistake", "Fatal", "Recoverable"], rows)
    notes = [f"{len(result.moments):,} steps were forked. A mistake is fatal if none of its forks won."]
    if result.lost:
        notes.append(f"Lost and left out: {result.lost:,} episodes or forks.")
    if result.crashed:
        notes.append(
            f"The environment broke in {result.crashed:,} episodes or forks, which count as failures."
        )
    print_notes(console, notes)


def _less(first: float | None, second: float | None) -> float | None:
    return None if first is None or second is None else first - second


def _variance(forked: Forked) -> float:
    return forked.chance * (1 - forked.chance) / (len(forked.wins) - 1)
