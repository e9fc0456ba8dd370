"""Every estimator, fitted on one set of tasks and chosen on another."""

import numpy as np

from ..evaluation.metrics import auroc
from .base import Estimator, Labelled
from .logprobs import STATISTICS, LogprobScore, Stated
from .mice import Mice
from .probe import Probe
from .recalibration import METHODS, Recalibrated
from .stack import Stack


def fit_suite(fitting: Labelled, choosing: Labelled, encoder: str, trees: int = 1000) -> list[Estimator]:
    """Fit the estimators that `foresay baselines` compares.

    Args:
        fitting: The steps and outcomes to learn from.
        choosing: Those of other tasks, on which signs, layers and variants are chosen and the stacks are fitted.
        encoder: The text encoder for MICE's BERTScore.
        trees: The size of MICE's forest.
    """
    logprobs = [LogprobScore(name).fit(*fitting, choosing) for name in STATISTICS]
    learnt = [Probe().fit(*fitting, choosing), *fit_mice(fitting, encoder, trees)]
    best = max(
        (score for score in logprobs if score.name.startswith("logprob")),
        key=lambda score: auroc(score.decision_function(choosing[0]), choosing[1]),
    )
    to_recalibrate: dict[str, Estimator] = {"logprob": best}
    stacks = {"stack-without-stated": (*logprobs, *learnt)}
    if all(_states_numbers(part) for part in (fitting, choosing)):
        to_recalibrate["stated"] = Stated()
        stacks["stack"] = (*logprobs, *learnt, Stated())
    return [
        *logprobs,
        *learnt,
        *(
            Recalibrated(f"{family}-{method}", score=score, method=method).fit(*fitting, choosing)
            for family, score in to_recalibrate.items()
            for method in METHODS
        ),
        # On the fitting tasks the forest looks perfect, and would get all the weight.
        *(Stack(name, members=members).fit(*choosing) for name, members in stacks.items()),
    ]


def fit_mice(fitting: Labelled, encoder: str, trees: int) -> list[Mice]:
    return [
        Mice(f"mice-{kind}", encoder=encoder, trees=trees).fit(*fitting) for kind in ("logistic", "forest")
    ]


def _states_numbers(part: Labelled) -> bool:
    """Whether both wins and losses have a readable confidence."""
    readable = [step.stated is not None for step in part[0]]
    return len(set(np.asarray(part[1])[readable].tolist())) == 2
