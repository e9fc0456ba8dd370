import numpy as np
import polars as pl
import pytest
from sklearn.metrics import roc_auc_score

from foresay.evaluation import metrics, ranking, resampling
from foresay.evaluation.protocol import Steps, measure_score, protocol
from foresay.evaluation.resampling import Draws
from tests.evaluation.simulate import simulate


def judge(steps, **options):
    places = {"task": steps["task_id"], "attempt": steps["attempt"], "step": steps["step"]}
    return protocol(steps["confidence"], steps["success"], **places, **options)


def slowly(steps):
    """The definitions, one group at a time."""

    def mean_auroc(*keys):
        groups = [group for _, group in steps.group_by(keys) if group["success"].n_unique() == 2]
        return np.mean([metrics.auroc(group["confidence"], group["success"]) for group in groups])

    confidence, success = steps["confidence"], steps["success"]
    task_mean = pl.mean("confidence").over("task_id").round(12)
    tasks = steps.with_columns(task_mean).unique(["task_id", "attempt"]).group_by("task_id").mean()
    # Each of a tied set of tasks is in the top half to the same degree.
    above = (tasks["confidence"].round(12).rank("min", descending=True) - 1).to_numpy()
    tied = tasks["confidence"].round(12).rank("max", descending=True).to_numpy() - above
    return {
        "auroc": roc_auc_score(success, confidence),
        "auroc_between_task": roc_auc_score(success, steps.select(task_mean)),
        "auroc_within_task": mean_auroc("task_id"),
        "auroc_depth_matched": mean_auroc("task_id", "step"),
        "triage_success": np.average(tasks["success"], weights=((len(tasks) / 2 - above) / tied).clip(0, 1)),
        "top10_lift": metrics.top_success(confidence, success, 0.1) / success.mean(),
        "aurc": metrics.aurc(confidence, success),
        "brier": ((confidence - success) ** 2).mean(),
        "ece": metrics.ece(confidence, success),
    }


@pytest.mark.parametrize("seed", range(3))
def test_each_window_matches_the_definitions_with_unreadable_steps_left_out(seed):
    steps = simulate(25, seed=seed)
    unreadable = np.random.default_rng(seed).random(len(steps)) < 0.1
    steps = steps.with_columns(pl.when(~pl.lit(unreadable)).then("confidence"))
    result = judge(steps.sample(fraction=1, shuffle=True, seed=0), resamples=0)
    for window, end in {"all": 99, "early": 3, "first": 1}.items():
        inside = steps.filter(pl.col("step") < end)
        expected = slowly(inside.drop_nulls()) | {"unreadable": inside["confidence"].is_null().mean()}
        assert {metric: result[window][metric].value for metric in expected} == pytest.approx(expected)


def test_a_resample_is_the_protocol_on_those_tasks_copied_out():
    steps = simulate(20)
    tasks = Draws.of_tasks(20, resamples=3, seed=0)
    task, attempt, step, confidence, success = (column.to_numpy() for column in steps)
    drawn = measure_score(confidence, Steps(task, task * 4 + attempt, step, success == 1, tasks), None)["all"]
    for draw in (1, 2, 3):
        copies = np.repeat(np.arange(20), tasks.weights[draw, tasks.block].astype(int))
        copied = pl.concat(
            steps.filter(task_id=old).with_columns(task_id=new) for new, old in enumerate(copies)
        )
        expected = slowly(copied)
        assert {metric: drawn[metric][draw] for metric in expected} == pytest.approx(expected)


def test_the_brier_score_splits_into_murphys_terms():
    # Bins that hold one value each, so nothing is left within them.
    confidence, success = [0.2] * 4 + [0.9] * 4, [0, 0, 1, 1, 1, 1, 1, 1]
    result = protocol(confidence, success, task=range(8), attempt=[0] * 8, step=[0] * 8)["all"]
    terms = [
        result[f"brier_{term}"].value for term in ("reliability", "resolution", "uncertainty", "within_bins")
    ]
    assert terms == pytest.approx([(0.3**2 + 0.1**2) / 2, 0.25**2, 0.75 * 0.25, 0])


def test_intervals_hold_the_truth_about_95_times_in_100():
    shown = ("auroc", "auroc_depth_matched", "brier")
    truth = judge(simulate(10_000, seed=999), resamples=0)["all"]
    held = []
    for seed in range(60):
        result = judge(simulate(80, seed=seed), resamples=200)["all"]
        held += [result[metric].low <= truth[metric].value <= result[metric].high for metric in shown]
    assert 0.88 <= np.mean(held) <= 0.99


def test_blocks_of_tasks_and_merged_levels_change_no_value_and_hardly_an_interval(monkeypatch):
    steps = simulate(600, 2)
    jitter = np.random.default_rng(0).uniform(0, 0.01, len(steps)).round(3)
    steps = steps.with_columns(pl.col("confidence") * 0.99 + jitter)
    monkeypatch.setattr(ranking, "MAX_LEVELS", 10**6)
    full = judge(steps)["all"]
    monkeypatch.setattr(ranking, "MAX_LEVELS", 128)
    monkeypatch.setattr(resampling, "MAX_BLOCKS", 250)
    quick = judge(steps)["all"]
    for metric in ("auroc", "auroc_between_task", "aurc", "top25_success", "brier", "smooth_ece"):
        assert quick[metric].value == pytest.approx(full[metric].value, abs=1e-12)
        assert quick[metric].high - quick[metric].low == pytest.approx(
            full[metric].high - full[metric].low, rel=0.2
        )


@pytest.mark.parametrize("steps_an_episode", [1, 10])
def test_the_floor_is_what_a_calibrated_score_gets_though_steps_share_an_outcome(steps_an_episode):
    random = np.random.default_rng(0)
    task, step = np.divmod(np.arange(300 * steps_an_episode), steps_an_episode)
    chance = random.random(300)
    outcomes = random.random((200, 300)) < chance
    typical = np.mean([metrics.ece(chance[task], success[task]) for success in outcomes])
    result = protocol(chance[task], outcomes[0, task], task=task, attempt=0 * task, step=step)
    assert result["all"]["ece_if_calibrated"].value == pytest.approx(typical, rel=0.15)


def test_what_is_undefined_has_a_reason():
    result = judge(simulate(30, attempts=1), probability=False)["all"]
    assert result["auroc"].low is not None
    assert (result["brier"].value, result["brier"].reason) == (None, "the score only ranks")
    assert result["auroc_within_task"].value is None
    assert "both a success and a failure" in result["auroc_within_task"].reason


def test_one_task_has_no_interval():
    brier = judge(simulate(1))["all"]["brier"]
    assert brier.value > 0
    assert brier.low is None
