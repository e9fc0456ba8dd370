"""Sequences as a tree, so that tokens which they share are read once.

Attempts at a task share its prompt, and all that follows for as long as they act alike.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

NO_SLOTS = np.empty(0, dtype=np.int64)


@dataclass
class Branch:
    """A sequence of which only `tokens[start:]` has still to be read."""

    tokens: np.ndarray
    slots: np.ndarray  # Where each token's keys and values are kept.
    start: int
    members: list[int]  # The indices of its own sequence, and of those that are prefixes of it.

    @property
    def unread(self) -> int:
        return len(self.tokens) - self.start


def shared_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length


def grow_tree(
    sequences: Sequence[np.ndarray],
    known: Sequence[np.ndarray] | None = None,
    allocate: Callable[[int], np.ndarray] | None = None,
) -> list[Branch]:
    """`known` has the slots of what each sequence has already read. By default, new slots count up from 0."""
    allocate = allocate or _Counter()
    branches: list[Branch] = []
    # Once sorted, a sequence shares more with the one before it than with any other before it.
    for index in sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes()):
        tokens, slots = sequences[index], known[index] if known else NO_SLOTS
        last = branches[-1] if branches else None
        shared = shared_length(last.tokens, tokens) if last else 0
        if last and len(slots) <= shared == len(last.tokens):
            last.tokens, last.slots = tokens, np.concatenate([last.slots, allocate(len(tokens) - shared)])
            last.members.append(index)
            continue
        if last and shared > len(slots):
            slots = last.slots[:shared]
        fresh = allocate(len(tokens) - len(slots))
        branches.append(Branch(tokens, np.concatenate([slots, fresh]), len(slots), [index]))
    return branches


def in_batches(
    branches: Sequence[Branch], budget: int, cost: Callable[[list[Branch]], int]
) -> Iterator[list[Branch]]:
    """Neighbouring branches, as many at a time as the budget allows, and at least one."""
    batch: list[Branch] = []
    for branch in branches:
        if batch and cost([*batch, branch]) > budget:
            yield batch
            batch = []
        batch.append(branch)
    if batch:
        yield batch


class _Counter:
    def __init__(self) -> None:
        self._used = 0

    def __call__(self, count: int) -> np.ndarray:
        self._used += count
        return np.arange(self._used - count, self._used)
