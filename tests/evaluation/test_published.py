"""Figures that were worked out by other code."""

import json

import polars as pl
import pytest
import relplot

import foresay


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
