"""How well a score orders outcomes. Tied rows share their place, so the order of rows never matters."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from .resampling import Bools, Draws, Floats, Ints, ratio

MAX_LEVELS = 512


def levels_of(scores: Floats | Ints) -> Ints:
    """Each score's place among the distinct ones: 0 for the highest."""
    return np.unique(-scores, return_inverse=True)[1]


@dataclass(frozen=True)
class Tally:
    """The rows and the successes at each level of a score, highest level first: [draws, levels]."""

    rows: Floats
    wins: Floats

    @classmethod
    def of(cls, levels: Ints, success: Bools | Floats, draws: Draws) -> Self:
        width = int(levels.max()) + 1
        return cls(draws.sum_by(levels, width), draws.sum_by(levels, width, success))

    @cached_property
    def rows_so_far(self) -> Floats:
        return self.rows.cumsum(axis=1)

    @cached_property
    def wins_so_far(self) -> Floats:
        return self.wins.cumsum(axis=1)

    def auroc(self) -> Floats:
        """The chance that a success outscores a failure, ties counting half."""
        losses = self.rows - self.wins
        ordered_pairs = (losses * (self.wins_so_far - self.wins / 2)).sum(axis=1)
        return ratio(ordered_pairs, self.wins.sum(axis=1) * losses.sum(axis=1))

    def top_success(self, share: float) -> Floats:
        """The success rate in the highest-scoring `share` of rows."""
        wanted = share * self.rows_so_far[:, -1]
        last = np.arange(len(wanted)), (self.rows_so_far >= wanted[:, None]).argmax(axis=1)
        surplus = (self.rows_so_far[last] - wanted) * ratio(self.wins[last], self.rows[last])
        return ratio(self.wins_so_far[last] - surplus, wanted)

    def aurc(self) -> Floats:
        """The area under the risk-coverage curve: the failure rate in the top k rows, averaged over k."""
        end = self.rows_so_far.astype(np.intp)
        start = end - self.rows.astype(np.intp)
        harmonic = np.concatenate([[0.0], np.cumsum(1 / np.arange(1, end.max() + 1))])
        # Inside a level, the top k rows hold `head_start + k * rate` successes on average.
        head_start = self.wins_so_far - end * ratio(self.wins, self.rows, otherwise=0.0)
        success = self.wins + head_start * (harmonic[end] - harmonic[start])
        return 1 - ratio(success.sum(axis=1), self.rows_so_far[:, -1])


class Ranking:
    """A score's tallies: exact for the data itself, and on at most MAX_LEVELS levels for resamples."""

    def __init__(self, levels: Ints, success: Bools | Floats, draws: Draws) -> None:
        self.exact = Tally.of(levels, success, Draws.whole(len(levels)))
        if self.exact.rows.shape[1] > MAX_LEVELS:
            rows_above = (self.exact.rows_so_far - self.exact.rows)[0].astype(np.intp)
            levels = (rows_above * MAX_LEVELS // len(levels))[levels]
        self.drawn = Tally.of(levels, success, draws)

    def measure(self, statistic: Callable[[Tally], Floats]) -> Floats:
        """The statistic in each draw, shifted by the little that merging levels changed, so draw 0 is exact."""
        exact, drawn = statistic(self.exact)[0], statistic(self.drawn)
        return exact + (drawn - drawn[0])


def auroc_by_group(groups: Ints, levels: Ints, success: Bools) -> tuple[Ints, Floats]:
    """The groups that hold both outcomes, and the AUROC inside each, from one sort of all rows."""
    width = int(levels.max()) + 1
    cells, cell = np.unique(groups * width + levels, return_inverse=True)
    wins = np.bincount(cell, success)
    losses = np.bincount(cell) - wins
    starts = np.flatnonzero(np.diff(cells // width, prepend=-1))
    group_wins, group_losses = np.add.reduceat(wins, starts), np.add.reduceat(losses, starts)
    ordered_pairs = np.add.reduceat(losses * (wins.cumsum() - wins / 2), starts)
    ordered_pairs -= group_losses * (group_wins.cumsum() - group_wins)  # the wins of earlier groups
    pairs = group_wins * group_losses
    mixed = pairs > 0
    return (cells[starts] // width)[mixed], ordered_pairs[mixed] / pairs[mixed]
