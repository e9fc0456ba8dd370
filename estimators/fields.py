"""A score for each field of a tool call. A field's signals are those of a step, so the same estimators fit."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from ..episodes.records import ScoreKind
from .base import Estimator, Labelled, Steps
from .logprobs import RawConfidence
from .probe import Probe
from .stack import Stack

LOGPROB_SCORES = ("logprob", "logprob-min")
FIELD_SCORES = (*LOGPROB_SCORES, "probe", "probe-after", "stack")


@dataclass
class FieldScore(Estimator):
    """`field-NAME` is each field's chance of being right. `call-NAME` is the lowest of them, and only ranks."""

    score: Estimator | None = None  # fitted on fields

    is_probability = False

    @property
    def needs(self) -> tuple[str, ...]:
        return "fields", *self._score.needs

    @property
    def layers(self) -> tuple[int, ...]:
        return self._score.layers

    @property
    def field_name(self) -> str:
        return self.name.replace("call-", "field-", 1)

    @property
    def kinds(self) -> dict[str, ScoreKind]:
        return {self.name: ScoreKind("call", probability=False), self.field_name: ScoreKind("field")}

    def fit(self, steps: Steps, success: ArrayLike, validation: Labelled | None = None) -> Self:
        """`steps` holds the signals of fields, and `success` whether each field was right."""
        self._score.fit(steps, success, validation)
        return self

    def by_field(self, steps: Steps) -> list[dict[str, float]]:
        fields = [field for step in steps for field in step.fields.values()]
        chances = iter(self._score.decision_function(fields).tolist() if fields else ())
        return [{name: next(chances) for name in step.fields} for step in steps]

    def decision_function(self, steps: Steps) -> np.ndarray:
        """A reply with no call in it can't be right."""
        return np.array([min(fields.values(), default=0.0) for fields in self.by_field(steps)])

    @property
    def _score(self) -> Estimator:
        assert self.score, "give it a score for fields"
        return self.score


def fit_field_scores(
    fitting: Labelled, choosing: Labelled, names: Sequence[str] = FIELD_SCORES
) -> dict[str, FieldScore]:
    """The scores called `names`, by name. `fitting` and `choosing` hold the fields of different requests."""
    scores: dict[str, Estimator] = {
        "logprob": RawConfidence(),
        "logprob-min": RawConfidence(statistic="logprob-min"),
    }
    probes = [name for name in ("probe", "probe-after") if name in names or "stack" in names]
    for name in probes:
        scores[name] = Probe(after=name == "probe-after").fit(*fitting, choosing)
    if "stack" in names:
        members = tuple(scores[name] for name in ("logprob", "probe", "probe-after"))
        scores["stack"] = Stack("stack", members=members).fit(*choosing)
    return {name: FieldScore(f"call-{name}", score=scores[name]) for name in names}
