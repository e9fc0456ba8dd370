"""Estimators' scores added to each step as it is answered, so that a gate can act on them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from ..calls.parsing import field_spans
from ..common.errors import InputError
from ..episodes.records import Provenance, ScoreKind, Step
from ..episodes.signals import Signals
from ..estimators.base import Estimator
from ..estimators.fields import FieldScore
from ..estimators.logprobs import STATISTICS, LogprobScore
from ..estimators.store import load_estimator
from ..policy.exchange import Answer, Answerer, NoAnswer, Request
from ..policy.policy import Policy
from ..policy.recorder import Recorder


class Scorer:
    """A policy whose steps carry the estimators' scores."""

    def __init__(self, policy: Answerer, estimators: Sequence[Estimator]) -> None:
        if estimators:
            provenance = policy.provenance()  # Taken once, since it hashes the adapter.
            for estimator in estimators:
                estimator.check(provenance)
        self._policy, self._estimators = policy, estimators
        self.kinds = score_kinds(estimators)

    @classmethod
    def over(
        cls,
        policy: Answerer,
        files: Sequence[str | Path] = (),
        signals: Sequence[str] = (),
        layers: Sequence[int] = (),
    ) -> "Scorer":
        """Score with the estimators saved in `files`, recording what they need and the `signals` asked for."""
        estimators = [load_estimator(file) for path in map(Path, files) for file in _files_in(path)]
        if "logprobs" in signals:
            taken = {estimator.name for estimator in estimators}
            estimators += [LogprobScore(name) for name in STATISTICS if name not in {*taken, "agreement"}]
        kinds = sorted({*signals, *(kind for estimator in estimators for kind in estimator.needs)})
        if kinds and isinstance(policy, Policy):
            wanted = sorted({*layers, *(layer for estimator in estimators for layer in estimator.layers)})
            policy = Recorder(policy, kinds, wanted, find_fields=field_spans)
        return cls(policy, estimators)

    def unseen(self, task_ids: Sequence[str]) -> Sequence[str]:
        """The tasks that no estimator was fitted on. On the others, its score looks better than it is."""
        seen = {task_id for estimator in self._estimators for task_id in estimator.tasks}
        unseen = [task_id for task_id in task_ids if task_id not in seen] if seen else task_ids
        if not unseen:
            raise InputError(
                "The estimators were fitted on all of these tasks. Use others, or lower baselines.tasks."
            )
        return unseen

    def provenance(self, env: str = "", split: str = "") -> Provenance:
        return self._policy.provenance(env, split)

    def answer(self, requests: Sequence[Request]) -> Iterator[tuple[int, Answer | NoAnswer]]:
        if not self._estimators:
            yield from self._policy.answer(requests)
            return
        answers = dict(self._policy.answer(requests))
        signals = {index: a.signals for index, a in answers.items() if isinstance(a, Answer) and a.signals}
        steps = list(signals.values())
        scores = {e.name: dict(zip(signals, e.scores(steps), strict=True)) for e in self._estimators}
        fields = dict(zip(signals, field_scores(self._estimators, steps), strict=True))
        for index, answer in answers.items():
            if isinstance(answer, Answer):
                own = {name: by_index.get(index) for name, by_index in scores.items()}
                answer = replace(answer, step=replace(answer.step, scores=own, fields=fields.get(index, {})))
            yield index, answer


def score_of(step: Step, name: str) -> float | None:
    """A step's score by name, where "stated" is its confidence."""
    return step.confidence if name == "stated" else step.scores.get(name)


def _files_in(path: Path) -> list[Path]:
    return sorted(path.glob("*.safetensors")) or [path]


def score_kinds(estimators: Sequence[Estimator]) -> dict[str, ScoreKind]:
    return {"stated": ScoreKind()} | {name: kind for e in estimators for name, kind in e.kinds.items()}


def field_scores(
    estimators: Sequence[Estimator], steps: Sequence[Signals]
) -> list[dict[str, dict[str, float]]]:
    """For each step, the scores of its call's fields: by field, then by the score's name."""
    scores = {e.field_name: e.by_field(steps) for e in estimators if isinstance(e, FieldScore)}
    return [
        {field: {name: each[row][field] for name, each in scores.items()} for field in step.fields if scores}
        for row, step in enumerate(steps)
    ]
