"""What a gate would have done to recorded episodes."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..episodes.logs.log import Log
from ..evaluation.resampling import Bools, Draws, Estimate, Floats, totals
from ..evaluation.stopping import last_rows, running_minimum, schedule_margins
from ..evaluation.windows import WINDOWS, Window
from .gate import Costs, Threshold

UNKNOWN = "a live gate stopped some episodes, so how they would have gone is unknown"


@dataclass(frozen=True)
class GateReplay:
    """Each array has an entry for each episode with steps, unless it says otherwise."""

    log: Log
    score: str
    window: Window
    resamples: int = 1000
    seed: int = 0

    @cached_property
    def task(self) -> np.ndarray:
        return self.log.task[self.log.starts]

    @cached_property
    def success(self) -> Bools:
        return self.log.success[self.log.starts]

    @cached_property
    def stopped_live(self) -> Bools:
        return self.log.withheld[self.log.starts]

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.diff(self.log.starts, append=len(self.log.rows))

    @cached_property
    def ends(self) -> np.ndarray:
        """The row of each episode's last step."""
        return last_rows(self.log)

    @cached_property
    def tasks(self) -> Draws:
        return Draws.of_tasks(len(self.log.task_ids), self.resamples, self.seed)

    @cached_property
    def draws(self) -> Draws:
        return self.tasks[self.task]

    @cached_property
    def lowest_so_far(self) -> Floats:
        """For each step, the lowest score checked so far. Its action runs if that reaches the threshold.

        A missing score is -inf, which no threshold lets through. So is that of a step which the file lacks.
        """
        scores = np.nan_to_num(self.log.score(self.score), nan=-np.inf)
        scores[self.log.step >= WINDOWS[self.window]] = np.inf
        scores[self.follows_a_gap] = -np.inf
        scores[self.ends[self.stopped_live]] = -np.inf
        return running_minimum(scores, self.log)

    @cached_property
    def follows_a_gap(self) -> Bools:
        """For each step, whether the file lacks one just before it that the gate would have checked."""
        return (self.log.step != self.log.expected_step) & (self.log.expected_step < WINDOWS[self.window])

    @property
    def lowest(self) -> Floats:
        return self.lowest_so_far[self.ends]

    def ran(self, threshold: Threshold) -> Bools:
        """For each step, whether its action would have run."""
        if isinstance(threshold, tuple):
            margins = schedule_margins(threshold, self.score, self.log)
            margins[self.ends[self.stopped_live]] = -np.inf
            return running_minimum(margins, self.log) >= 0
        return np.zeros(len(self.log.rows), bool) if threshold is None else self.lowest_so_far >= threshold

    def passed(self, threshold: Threshold) -> Bools:
        return self.ran(threshold)[self.ends]

    def total(self, values: Floats | Bools) -> Floats:
        """Sum a value of each step over each episode."""
        return totals(self.log.episode, values)

    def charges(self, costs: Costs) -> Floats:
        """A charge for each step. An episode costs a handoff, plus the charge for each of its actions that runs."""
        charges = np.full(len(self.log.rows), float(costs.step))
        # Running the last action spares the handoff. A success wasted no step, and a failure is an error.
        charges[self.ends] += np.where(self.success, -costs.step * self.lengths, costs.error) - costs.handoff
        return charges

    @cached_property
    def task_with_lost(self) -> np.ndarray:
        """The task of each episode with steps, and then of each lost one. A lost one with no id is its own task."""
        numbers = (
            {task_id: number for number, task_id in enumerate(self.log.task_ids)}
            if len(self.log.lost)
            else {}
        )
        lost = [
            numbers.setdefault(index if task_id is None else task_id, len(numbers))
            for index, task_id in enumerate(self.log.lost["task_id"].sort())
        ]
        return np.append(self.task, np.array(lost, dtype=np.intp))

    @cached_property
    def draws_with_lost(self) -> Draws:
        tasks = Draws.of_tasks(int(self.task_with_lost.max()) + 1, self.resamples, self.seed)
        return tasks[self.task_with_lost]

    def with_lost(self, values: np.ndarray, for_lost: float) -> np.ndarray:
        """`values`, and then one value for each lost episode, in the order of `task_with_lost`."""
        return np.append(values, np.full(len(self.log.lost), for_lost, dtype=values.dtype))

    def risk_if_lost_failed(self, threshold: Threshold) -> Estimate:
        """The risk if every lost episode had been let through and had failed, as the guarantee assumes."""
        passed = self.with_lost(self.passed(threshold), threshold is not None)
        if not passed.any():
            return Estimate.of("nothing passed")
        return Estimate.of_share(self.draws_with_lost[passed], self.with_lost(~self.success, True)[passed])

    def headline(self, threshold: Threshold) -> dict[str, Estimate]:
        """The figures that a gate keeps from its fitting, and that an audit compares with."""
        passed = self.passed(threshold)
        opening = self.log.score(self.score)[self.log.starts]
        readable = ~np.isnan(opening) & (self.log.step[self.log.starts] == 0)
        risk = Estimate.of_share(self.draws[passed], ~self.success[passed])
        return {
            "coverage": Estimate.of_share(self.draws, passed),
            "risk": risk if passed.any() else Estimate.of("nothing passed"),
            "first_score": Estimate.of(self.draws[readable].mean(opening[readable])),
            "first_unreadable": Estimate.of_share(self.draws, ~readable),
        }
