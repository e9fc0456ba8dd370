"""Recorded tool calls with each field marked right or wrong, and scores fitted and judged on those fields."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ...calls.call import NAME
from ...calls.items import Item
from ...calls.matching import Marks
from ...common.errors import InputError
from ...config.settings import Settings
from ...envs.tools.env import ToolsEnv
from ...episodes.records import Episode, LostEpisode
from ...episodes.signals import Signals
from ...estimators.base import Labelled
from ...estimators.fields import FIELD_SCORES, LOGPROB_SCORES, FieldScore, fit_field_scores
from .analysis import FieldRanking, rank_fields

_FITTING_SHARE = 0.7


@dataclass(frozen=True)
class LabelledCall:
    item: Item
    attempt: int
    action: str
    signals: Signals
    marks: Marks  # of an unlabelled request, no field


def tools_env(settings: Settings, split: str) -> ToolsEnv:
    env = settings.env.recipe().make(split)
    if not isinstance(env, ToolsEnv):
        raise InputError(
            f"This works on tool calls, and env.name is {settings.env.name!r}. Use a preset such as tools-small."
        )
    return env


def mark_calls(
    env: ToolsEnv, episodes: Iterable[Episode | LostEpisode], signals: Iterable[Signals | None]
) -> list[LabelledCall]:
    """`signals` has an entry for each step of the episodes, in order."""
    stream = iter(signals)
    return [
        LabelledCall(
            env.items[episode.task_id], episode.attempt, step.action, next(stream) or Signals(), marks
        )
        for episode in episodes
        if isinstance(episode, Episode)
        for step, marks in zip(
            episode.steps, env.marks(episode.task_id, [step.action for step in episode.steps]), strict=True
        )
    ]


def shuffled_requests(items: Iterable[Item], seed: int) -> list[str]:
    """By wording, so that a request which a data set repeats falls on one side of any cut."""
    wordings = sorted({item.wording for item in items})
    return [wordings[place] for place in np.random.default_rng(seed).permutation(len(wordings))]


def fit_on_fields(
    calls: Sequence[LabelledCall], names: Sequence[str] = FIELD_SCORES, seed: int = 0
) -> dict[str, FieldScore]:
    """Most of the requests fit the probes. The rest choose their layer and penalty, and fit the stack."""
    requests = shuffled_requests((call.item for call in calls), seed)
    fitting = set(requests[: round(_FITTING_SHARE * len(requests))])
    parts = [
        _fields([call for call in calls if (call.item.wording in fitting) == side]) for side in (True, False)
    ]
    if set(names) - set(LOGPROB_SCORES) and not all(map(has_both_outcomes, parts)):
        raise TooFewFields(
            "A probe needs right and wrong fields to learn from, and these validation calls lack one or the "
            "other. Raise baselines.tasks, or fine-tune the model until it writes calls."
        )
    return fit_field_scores(*parts, names=names)


class TooFewFields(InputError):
    pass


def has_both_outcomes(labelled: Labelled) -> bool:
    return len(np.unique(labelled[1])) == 2


def judge_fields(scores: Mapping[str, FieldScore], calls: Sequence[LabelledCall]) -> FieldRanking:
    """On arguments alone: a tool's name is nearly always right, and would flatter every score."""
    rows = [(row, field) for row, call in enumerate(calls) for field in call.signals.fields if field != NAME]
    by_field = {name: score.by_field([call.signals for call in calls]) for name, score in scores.items()}
    return rank_fields(
        {name: np.array([each[row][field] for row, field in rows]) for name, each in by_field.items()},
        np.array([calls[row].marks.fields[field] for row, field in rows], dtype=bool),
        [calls[row].item.wording for row, _ in rows],
    )


def _fields(calls: Sequence[LabelledCall]) -> Labelled:
    pairs = [(each, call.marks.fields[name]) for call in calls for name, each in call.signals.fields.items()]
    return [signals for signals, _ in pairs], np.array([right for _, right in pairs], dtype=bool)
