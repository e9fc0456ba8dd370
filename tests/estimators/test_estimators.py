from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import save_file
from sklearn.ensemble import RandomForestClassifier

from foresay.common.errors import InputError
from foresay.episodes.signals import Signals
from foresay.estimators.logprobs import STATISTICS, LogprobScore, Stated
from foresay.estimators.models import Forest
from foresay.estimators.probe import Probe
from foresay.estimators.recalibration import METHODS, Recalibrated
from foresay.estimators.store import load_estimator, save_estimator
from foresay.estimators.suite import fit_suite
from foresay.evaluation.metrics import auroc, ece


def simulate(seed, tasks=150, shuffled=False):
    """Four steps a task. Each signal knows a little of the outcome, and layer 5's state also names the task."""
    rng = np.random.default_rng(seed)
    skill = rng.normal(size=tasks).repeat(4)
    chance = 1 / (1 + np.exp(-2 * skill))
    won = (rng.random(tasks).repeat(4) < chance)[::4]
    fingerprints, steps = rng.normal(size=(tasks, 24)).repeat(4, axis=0), []
    for level, fingerprint, stated in zip(skill, fingerprints, chance**3, strict=True):
        noisy = level + rng.normal(size=6)
        steps.append(
            Signals(
                logprobs=tuple(-np.exp(noisy[:2])),  # the surer, the worse
                entropies=tuple(np.exp(-noisy[2:4])),
                in_action=(False, True),
                layers=(2, 5, 8),
                hidden=np.stack([rng.normal(size=25), [level, *fingerprint], rng.normal(size=25)]),
                lens=("a", "b"),
                similarities=(noisy[4], fingerprint[0]),
                agreement=float(noisy[5] > 0),
                stated=stated,
            )
        )
    return steps, (rng.permutation(won) if shuffled else won).repeat(4)


@pytest.fixture(scope="module")
def suite():
    return {
        estimator.name: estimator for estimator in fit_suite(simulate(0), simulate(1), "unused", trees=30)
    }


def test_every_estimator_finds_a_signal_that_is_there(suite):
    steps, success = simulate(2)
    assert len(suite) == 20
    assert all(auroc(estimator.decision_function(steps), success) > 0.62 for estimator in suite.values())
    assert (suite["probe"].layer, suite["logprob-mean"].sign, suite["entropy"].sign) == (5, -1, 1)
    assert suite["stack"].predict_proba(steps).sum(axis=1) == pytest.approx(1)


def test_with_outcomes_shuffled_between_tasks_every_estimator_is_at_chance():
    steps, success = simulate(2, tasks=1500, shuffled=True)
    for estimator in fit_suite(simulate(0, shuffled=True), simulate(1, shuffled=True), "unused", trees=30):
        assert auroc(estimator.decision_function(steps), success) == pytest.approx(0.5, abs=0.045), (
            estimator.name
        )


def test_logprob_statistics():
    step = Signals(
        logprobs=(-1.0, -4.0, -1.0), entropies=(1, 2, 3), in_action=(False, True, True), agreement=0.5
    )
    assert [statistic(step) for statistic in STATISTICS.values()] == pytest.approx(
        [-2, -4, -6, -20 / 11, -5, -2, 0.5]
    )
    with pytest.raises(InputError, match="only ranks"):
        LogprobScore("logprob-min").predict_proba([step])


@pytest.mark.parametrize("method", METHODS)
def test_recalibration_mends_a_score_and_leaves_an_unreadable_one_unscored(method):
    steps, success = simulate(2, tasks=1500)
    unreadable = replace(steps[0], stated=None)
    fitting, outcomes = simulate(0, tasks=1500)
    mended = Recalibrated("mended", score=Stated(), method=method).fit(
        [unreadable, *fitting], [True, *outcomes]
    )
    assert (
        ece(mended.decision_function(steps), success)
        < 0.06
        < 0.2
        < ece(Stated().decision_function(steps), success)
    )
    assert mended.scores([unreadable]) == [None]


def test_the_stored_forest_predicts_what_scikit_learns_does():
    rng = np.random.default_rng(0)
    features, other = rng.normal(size=(2, 1500, 12))
    success = features[:, 0] + rng.normal(size=1500) > 0
    theirs = RandomForestClassifier(10, max_depth=20, max_features=10, random_state=0).fit(features, success)
    assert Forest.fit(features, success, 10)(other) == pytest.approx(theirs.predict_proba(other)[:, 1])


def test_every_estimator_scores_the_same_after_saving(suite, tmp_path):
    steps, _ = simulate(3, tasks=5)
    for name, estimator in suite.items():
        save_estimator(estimator, tmp_path / name)
        assert load_estimator(tmp_path / name).scores(steps) == estimator.scores(steps)


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ({"format": "2", "estimator": "{}"}, "Upgrade foresay"),
        ({"format": "1", "estimator": '{"$type": "Popen"}'}, "is not an estimator"),
        (None, "is not an estimator"),
    ],
)
def test_a_newer_or_foreign_file_is_refused(tmp_path, header, message):
    save_file({"0": np.zeros(1)}, tmp_path / "file", header)
    with pytest.raises(InputError, match=message):
        load_estimator(tmp_path / "file")


def test_steps_with_one_outcome_or_without_the_layer_are_refused(suite):
    steps, success = simulate(0, tasks=5)
    with pytest.raises(InputError, match="same outcome"):
        Probe().fit(steps, np.ones_like(success))
    with pytest.raises(InputError, match="--layers 5"):
        suite["probe"].decision_function([replace(steps[0], layers=(1, 2, 3))])
