"""Every random draw comes from (seed, purpose, position), never from a generator that is carried along.

So neither the number of processes nor a resume changes a run, and a checkpoint needs no random state.
"""

from collections.abc import Sequence
from enum import IntEnum, auto
from typing import TypeVar

import numpy as np

Seed = tuple[int, ...]
Task = TypeVar("Task")


class Purpose(IntEnum):
    ORDER = auto()
    WARMUP = auto()
    TRAIN = auto()
    TEST = auto()
    FORK = auto()
    HELD_OUT = auto()
    REPLAY = auto()
    VALIDATION = auto()


def shuffled_tasks(task_ids: Sequence[Task], seed: int, start: int, count: int) -> list[Task]:
    """`count` tasks from position `start` of an endless stream, which is reshuffled for each epoch."""
    size = len(task_ids)
    epochs = range(start // size, (start + count - 1) // size + 1)
    orders = {
        epoch: np.random.default_rng((seed, Purpose.ORDER, epoch)).permutation(size) for epoch in epochs
    }
    return [task_ids[int(orders[place // size][place % size])] for place in range(start, start + count)]


def warmup_tasks(task_ids: Sequence[str], seed: int, count: int) -> list[str]:
    """The warm start's tasks. They come from the end of the first epoch, so that RL meets them last."""
    backwards = shuffled_tasks(task_ids, seed, max(len(task_ids) - count, 0), min(count, len(task_ids)))[::-1]
    return [backwards[place % len(backwards)] for place in range(count)]


def training_tasks(task_ids: Sequence[str], seed: int, iteration: int, count: int) -> list[tuple[str, Seed]]:
    """An iteration's tasks, each with the seed of its group."""
    tasks = shuffled_tasks(task_ids, seed, iteration * count, count)
    return [(task_id, (seed, Purpose.TRAIN, iteration, slot)) for slot, task_id in enumerate(tasks)]


def hold_out(task_ids: Sequence[str], most: int) -> tuple[Sequence[str], list[str]]:
    """The tasks to train on, and up to a fifth that are held out. They are the same whatever the seed."""
    if not (count := min(most, len(task_ids) // 5)):
        return task_ids, []
    order: list[int] = np.random.default_rng(Purpose.HELD_OUT).permutation(len(task_ids)).tolist()
    return [task_ids[place] for place in sorted(order[count:])], [task_ids[place] for place in order[:count]]


def evaluation_tasks(
    task_ids: Sequence[str], seed: int, count: int, purpose: Purpose = Purpose.TEST
) -> list[tuple[str, Seed]]:
    """The tasks to evaluate on: the first `count`, whatever the seed, so that runs compare task by task."""
    return [(task_id, (seed, purpose, 0, slot)) for slot, task_id in enumerate(task_ids[:count])]
