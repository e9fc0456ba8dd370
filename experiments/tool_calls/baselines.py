"""What `foresay baselines` adds on tool calls: scores for fields, and MICE beside its paper's baselines."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ...config.settings import Settings
from ...estimators.base import Estimator, Labelled
from ...estimators.fields import LOGPROB_SCORES, FieldScore
from ...estimators.logprobs import RawConfidence
from ...estimators.recalibration import Recalibrated
from ...estimators.suite import fit_mice
from ...evaluation.report.section import Section
from ..baselines.recorded import Recorded
from .analysis import FieldRanking, Utility, utility
from .labelled import TooFewFields, fit_on_fields, judge_fields, mark_calls, tools_env

log = logging.getLogger(__name__)

NEW_API = "-new-api"
_IN_THE_TABLE = ("raw", "raw-histogram", "raw-kernel", "mice-logistic", "mice-forest")
_MOST_FOLDS = 50  # each fits a forest

Scores = Mapping[str, Sequence[float | None]]


@dataclass(frozen=True)
class CallFigures:
    utility: Utility
    fields: FieldRanking

    def sections(self) -> list[Section]:
        return [self.utility.section(), self.fields.section("Each argument")]


class CallBaselines:
    """`fitting` and `choosing` are tasks of `seen`."""

    def __init__(
        self,
        settings: Settings,
        target: Settings,
        seen: Recorded,
        judged: Recorded,
        fitting: Sequence[str],
        choosing: Sequence[str],
    ) -> None:
        self._settings, self._seen, self._judged = settings, seen, judged
        self._parts = fitting, choosing
        self._seen_calls = mark_calls(tools_env(settings, "validation"), seen.episodes, seen.steps)
        self._judged_calls = mark_calls(tools_env(target, "test"), judged.episodes, judged.steps)

    def fit(self) -> list[Estimator]:
        try:
            fields = fit_on_fields(self._seen_calls, seed=self._settings.seed)
        except TooFewFields as error:
            log.warning(f"No probe is fitted on fields. {error}")
            fields = fit_on_fields(self._seen_calls, LOGPROB_SCORES)
        return [RawConfidence(), *_recalibrated(*map(self._seen.of, self._parts)), *fields.values()]

    def on_new_apis(self) -> dict[str, list[float | None]]:
        """Each test call scored by estimators that were fitted on no request for any tool that its own needs."""
        seen = {call.item.id: {each.name for each in call.item.calls} for call in self._seen_calls}
        items, known = [call.item for call in self._judged_calls], set().union(*seen.values())
        apis = sorted({item.api for item in items} & known)
        fold_of = {api: place % _MOST_FOLDS for place, api in enumerate(apis)}
        folds = np.array([fold_of.get(item.api, -1) for item in items])
        scores: dict[str, np.ndarray] = {}
        for rows in (np.flatnonzero(folds == fold) for fold in np.unique(folds)):
            hidden = {call.name for row in rows for call in items[row].calls}
            fitting, choosing = (
                self._seen.of([task for task in part if not seen[task] & hidden]) for part in self._parts
            )
            options = self._settings.baselines
            for each in (
                *_recalibrated(fitting, choosing),
                *fit_mice(fitting, options.encoder, options.trees),
            ):
                chances = each.decision_function([self._judged.steps[row] for row in rows])
                scores.setdefault(each.name + NEW_API, np.empty(len(items)))[rows] = chances
        return {name: each.tolist() for name, each in scores.items()}

    def figures(self, estimators: Sequence[Estimator], scores: Scores) -> CallFigures:
        names = [*_IN_THE_TABLE, "probe", *(name for name in scores if name.endswith(NEW_API))]
        chances = {name: np.array(scores[name], dtype=float) for name in names}
        requests = [call.item.wording for call in self._judged_calls]
        fields = {each.field_name: each for each in estimators if isinstance(each, FieldScore)}
        return CallFigures(
            utility(chances, self._judged.success, requests, "raw-kernel"),
            judge_fields(fields, self._judged_calls),
        )


def _recalibrated(fitting: Labelled, choosing: Labelled) -> list[Estimator]:
    return [
        Recalibrated(f"raw-{method}", score=RawConfidence(), method=method).fit(*fitting, choosing)
        for method in ("histogram", "kernel")
    ]
