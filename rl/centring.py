"""Damping the part of the confidence's error that all of an iteration's steps share.

The states at which numbers are written are much alike. So that part, which is mostly the iteration's luck,
makes up nearly all of the gradient, and AdamW shrinks what tells steps apart to match. Damped, it no longer
does. The optimum stays where it is, since there the shared error is zero.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..common.ranks import Ranks
from .advantages import Sample

_DAMPING = 0.95


def centre_errors(rows: Sequence[Sample], entropy: float, ranks: Ranks) -> list[Sample]:
    """The rows, with the payoffs of each number's first token moved by most of everyone's mean error."""
    firsts = [next((place for place, payoff in enumerate(row.payoffs) if payoff), None) for row in rows]
    numbers = [(row, first) for row, first in zip(rows, firsts, strict=True) if first is not None]
    errors = sum(
        row.weight * (entropy * np.array(row.turn.choices[first].logprobs) - row.payoffs[first])
        for row, first in numbers
    )
    errors, weight = map(sum, zip(*ranks.each((errors, sum(row.weight for row, _ in numbers))), strict=True))

    def moved(row: Sample, first: int | None) -> Sample:
        if first is None:
            return row
        payoffs = list(row.payoffs)
        payoffs[first] = tuple((payoffs[first] + _DAMPING * np.asarray(errors) / weight).tolist())
        return replace(row, payoffs=tuple(payoffs))

    return list(map(moved, rows, firsts))
