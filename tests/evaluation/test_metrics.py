from itertools import permutations

import numpy as np
import pytest
import relplot
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import brier_score_loss, log_loss, roc_auc_score

from foresay.common.errors import InputError
from foresay.evaluation import metrics


def rows(max_size=40):
    """Few levels, so that ties are common."""
    row = st.tuples(st.integers(0, 10).map(lambda tenths: tenths / 10), st.booleans())
    return st.lists(row, min_size=2, max_size=max_size).map(
        lambda rows: tuple(map(np.array, zip(*rows, strict=True)))
    )


@given(rows().filter(lambda rows: 0 < rows[1].mean() < 1))
def test_auroc_brier_and_log_loss_are_scikit_learns(rows):
    confidence, success = rows
    assert metrics.auroc(confidence, success) == pytest.approx(roc_auc_score(success, confidence))
    assert metrics.brier(confidence, success) == pytest.approx(brier_score_loss(success, confidence))
    inside = confidence.clip(0.01, 0.99)
    assert metrics.log_loss(inside, success) == pytest.approx(log_loss(success, inside))


def test_auroc_of_one_outcome_is_undefined():
    assert np.isnan(metrics.auroc([0.2, 0.9], [1, 1]))


def test_a_wrong_certainty_has_a_finite_log_loss():
    assert metrics.log_loss([1.0, 0.0], [0, 1]) == pytest.approx(np.log(1000))


def test_confidences_of_one_and_zero_fall_in_the_outer_bins():
    assert metrics.ece([0.95, 1.0], [1, 0]) == pytest.approx(0.475)
    assert metrics.ece([0, 0], [0, 1]) == pytest.approx(0.5)


@pytest.mark.parametrize("edge", [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9])
def test_a_confidence_on_an_edge_falls_in_the_bin_above(edge):
    assert metrics.ece([edge, edge + 0.05], [1, 0]) == pytest.approx(abs(edge + 0.025 - 0.5))


@given(rows(max_size=5))
def test_ties_count_as_the_mean_over_every_way_to_break_them(rows):
    confidence, success = rows
    orders = [
        list(each)
        for each in permutations(range(len(success)))
        if (np.diff(confidence[list(each)]) <= 0).all()
    ]
    top_k = np.mean([success[order].cumsum() / np.arange(1, len(success) + 1) for order in orders], axis=0)
    assert metrics.aurc(confidence, success) == pytest.approx(1 - top_k.mean())
    for k, expected in enumerate(top_k, start=1):
        assert metrics.top_success(confidence, success, k / len(success)) == pytest.approx(expected)


@given(rows())
def test_etcu_is_its_formula(rows):
    confidence, success = rows

    def at(t):
        return np.mean((confidence > t) * (success - (1 - success) * t / (1 - t)))

    for t in (0.1, 0.5, 0.9):
        assert metrics.etcu(confidence, success, t) == pytest.approx(at(t))
    assert metrics.etcu(confidence, success) == pytest.approx(np.mean([at(k / 1000) for k in range(1, 1000)]))


@pytest.mark.parametrize("size", [3, 200, 50_000])
@pytest.mark.parametrize("digits", [0, 1, 6])
@pytest.mark.parametrize(
    "truth", [lambda c: c, lambda c: c**3, lambda c: 1 - c], ids=["right", "high", "inverted"]
)
def test_smooth_ece_is_relplots(size, digits, truth):
    random = np.random.default_rng(size)
    confidence = random.beta(1.2, 0.6, size).round(digits)
    success = (random.random(size) < truth(confidence)).astype(float)
    assert metrics.smooth_ece(confidence, success) == pytest.approx(
        relplot.smECE(confidence, success), abs=1e-3
    )


@pytest.mark.parametrize(
    ("confidence", "success", "cause"),
    [
        ([0.5], [1, 0], "one length"),
        ([], [], "at least 1"),
        ([0.5, None], [1, 0], "missing"),
        ([85, 20], [1, 0], "0.85"),
        ([0.5, 0.5], [1, 0.5], "neither 0 nor 1"),
    ],
)
def test_bad_arrays_are_refused(confidence, success, cause):
    with pytest.raises(InputError, match=cause):
        metrics.brier(confidence, success)
