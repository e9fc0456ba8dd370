"""Figures that were worked out by other code."""

import json

import numpy as np
import polars as pl
import pytest
import relplot

import foresay
from foresay.gate.gate import Guarantee
from foresay.gate.risk import lowest_certified
from tests.evaluation.simulate import by_episode


def test_the_protocols_reference_figures(public_data):
    stated = foresay.evaluate(public_data / "protocol/steps.csv").estimators["stated"]
    for window, expected in json.loads((public_data / "protocol/expected.json").read_text()).items():
        assert {metric: stated[window][metric].value for metric in expected} == pytest.approx(
            expected, abs=1e-6
        )


@pytest.mark.parametrize("name", ["math-500", "gpqa"])
def test_the_rlcr_authors_figures(public_data, name):
    path = public_data / f"rlcr/{name}.csv"
    result = foresay.evaluate(path, by="method", columns={"success": "correct"}, resamples=0)
    published = json.loads(path.with_suffix(".metrics.json").read_text())
    assert set(result.estimators) == set(published)
    for method, theirs in published.items():
        ours = result.estimators[method]["all"]
        assert [ours["brier"].value, ours["ece"].value, ours["auroc"].value] == pytest.approx(
            [theirs["brier_score"], theirs["ece"], theirs["auroc"]], abs=1e-6
        )
        assert result.runs[method].success_rate.value == pytest.approx(theirs["accuracy"])
        confidence, correct = (
            pl.read_csv(path).filter(method=method).select("confidence", "correct").to_numpy().T
        )
        assert ours["smooth_ece"].value == pytest.approx(relplot.smECE(confidence, correct), abs=1e-5)


def test_tau_bench_gets_its_success_rate_and_the_depth_lines(public_data):
    result = foresay.evaluate(public_data / "tau_bench/gpt-4o-airline.json.xz")
    run = result.runs["gpt-4o-airline"]
    assert (run.tasks, run.episodes, run.success_rate.value) == (30, 120, pytest.approx(36 / 120))
    assert run.baselines["depth"]["all"]["auroc"].above(0.5)
    assert not result.estimators


def test_a_gate_fitted_on_tasks_drawn_from_the_protocol_data_keeps_its_promise_and_its_coverage(public_data):
    lowest, success, _ = by_episode(pl.read_csv(public_data / "protocol/steps.csv"))
    best = max((lowest >= each).mean() for each in lowest if success[lowest >= each].mean() >= 0.8)
    random, task = np.random.default_rng(0), np.repeat(np.arange(600), 4)
    passed = []
    for _ in range(400):
        drawn = 6 * random.integers(40, size=600)[task] + random.integers(6, size=len(task))
        threshold = lowest_certified(lowest[drawn], success[drawn], task, Guarantee(max_risk=0.2))
        passed.append(lowest >= (threshold or np.inf))
    assert np.mean([each.any() and success[each].mean() < 0.8 for each in passed]) <= 0.1
    assert np.mean(passed) / best >= 0.8
