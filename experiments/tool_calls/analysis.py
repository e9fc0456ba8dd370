"""Figures on tool calls. Intervals resample requests, and a request that a data set repeats counts as one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ...evaluation.calibration import utilities
from ...evaluation.ranking import Ranking, Tally, levels_of
from ...evaluation.report.section import Section
from ...evaluation.resampling import Bools, Draws, Estimate, Floats
from ...evaluation.smoothing import smooth_ece

_RESAMPLES = 1000
_THRESHOLDS = (0.1, 0.5, 0.9)


@dataclass(frozen=True)
class Compared:
    """A measure of several things on the same rows, and each one's paired difference from a reference."""

    values: Mapping[str, Estimate]
    reference: str
    differences: Mapping[str, Estimate]

    def cells(self, name: str) -> list[Estimate | str]:
        return [self.values[name], self.differences.get(name, "")]


@dataclass(frozen=True)
class FieldRanking:
    fields: int
    wrong: int
    auroc: Compared

    def section(self, title: str) -> Section:
        rows = {name: self.auroc.cells(name) for name in self.auroc.values}
        note = f"{self.fields:,} arguments, of which {self.wrong:,} are wrong."
        return Section(title, ["AUROC", f"less {self.auroc.reference}"], rows, note)


@dataclass(frozen=True)
class Utility:
    etcu: Compared  # averaged over thresholds
    etcu_at: Mapping[str, Mapping[str, Estimate]]  # by estimator, then threshold
    smooth_ece: Mapping[str, Estimate]

    def section(self) -> Section:
        rows = {
            name: [
                *self.etcu.cells(name),
                *(f"{each.value:.2f}" for each in (*self.etcu_at[name].values(), self.smooth_ece[name])),
            ]
            for name in self.etcu.values
        }
        header = ["ETCU", f"less {self.etcu.reference}", *(f"{t}"[1:] for t in _THRESHOLDS), "smECE"]
        return Section("Expected tool-calling utility", header, rows, "On average, and at three thresholds.")


def exact_match(right: Mapping[str, Sequence[bool]], requests: Sequence[str], reference: str) -> Compared:
    draws = _draws(requests)
    compared = _compare({name: draws.mean(each) for name, each in right.items()}, reference)
    shares = {name: Estimate.of_share(draws, np.array(each)) for name, each in right.items()}
    return Compared(shares, reference, compared.differences)


def rank_fields(scores: Mapping[str, Floats], right: Bools, requests: Sequence[str]) -> FieldRanking:
    """The first score is the reference."""
    if len(right):
        draws = _draws(requests)
        aurocs = {n: Ranking(levels_of(s), right, draws).measure(Tally.auroc) for n, s in scores.items()}
    else:
        aurocs = {name: np.array([np.nan]) for name in scores}
    return FieldRanking(len(right), int((~right).sum()), _compare(aurocs, next(iter(scores))))


def utility(
    chances: Mapping[str, Floats], success: Bools, requests: Sequence[str], reference: str
) -> Utility:
    draws = _draws(requests)
    return Utility(
        _compare({name: draws.mean(utilities(each, success)) for name, each in chances.items()}, reference),
        {
            name: {
                str(t): Estimate.of(draws.mean(utilities(each, success, np.array([t])))) for t in _THRESHOLDS
            }
            for name, each in chances.items()
        },
        {name: Estimate.of(smooth_ece(each, success, draws)) for name, each in chances.items()},
    )


def _draws(requests: Sequence[str]) -> Draws:
    places = {request: place for place, request in enumerate(dict.fromkeys(requests))}
    return Draws.of_tasks(len(places), _RESAMPLES, seed=0)[np.array([places[each] for each in requests])]


def _compare(measures: Mapping[str, Floats], reference: str) -> Compared:
    return Compared(
        {name: Estimate.of(each) for name, each in measures.items()},
        reference,
        {
            name: Estimate.of(each - measures[reference])
            for name, each in measures.items()
            if name != reference
        },
    )
