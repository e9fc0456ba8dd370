"""Whether giving up on a doubtful attempt and starting again beats playing every attempt out."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from ...episodes.records import Episode, LostEpisode
from ...evaluation.resampling import Draws, Measure


def retry_gain(
    episodes: Iterable[Episode | LostEpisode], task_ids: Sequence[str], tasks: Draws, stop_below: float
) -> Measure:
    """How many more of the tasks are solved, as a share, for the same number of generated tokens.

    Both agents go through a task's recorded attempts until one wins. The stopping one drops any but the
    last at its first confidence below `stop_below`. The blind one plays each attempt out. Its success at the
    same number of tokens is interpolated between its results with 0, 1, 2 and more attempts.
    """
    by_task: dict[str, list[Episode]] = defaultdict(list)
    for episode in episodes:
        if isinstance(episode, Episode) and not episode.withheld:
            by_task[episode.task_id].append(episode)
    groups = [by_task[task_id] for task_id in task_ids]
    most = max(map(len, groups), default=0)
    if most < 2 or not all(step.tokens for group in groups for each in group for step in each.steps):
        return "it takes several attempts at a task, with their tokens"

    def average(limit: int, threshold: float | None) -> np.ndarray:
        """[draws, 2]: tokens and tasks solved, with each attempt taking its turn to be the first."""
        spent = [
            np.mean(
                [_try((group[first:] + group[:first])[:limit], threshold) for first in range(len(group))],
                axis=0,
            )
            for group in groups
        ]
        return np.column_stack([tasks.mean(column) for column in np.transpose(spent)])

    blind = np.stack([average(limit, None) for limit in range(most + 1)], axis=2)
    stopping = average(most, stop_below)
    return np.array(
        [solved - np.interp(tokens, *curve) for (tokens, solved), curve in zip(stopping, blind, strict=True)]
    )


def _try(attempts: Sequence[Episode], stop_below: float | None) -> tuple[int, bool]:
    """The tokens generated, and whether the task was solved. A step that is stopped has been paid for."""
    tokens = 0
    for attempt in attempts:
        for step in attempt.steps:
            tokens += len(step.tokens)
            if stop_below is not None and attempt is not attempts[-1] and (step.confidence or 0) < stop_below:
                break
        else:
            if attempt.success:
                return tokens, True
    return tokens, False
