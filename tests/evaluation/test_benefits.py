import io
import json
from collections import Counter
from itertools import combinations
from statistics import fmean
from xml.etree import ElementTree

import numpy as np
import polars as pl
import pytest
from rich.console import Console

import foresay
from foresay.common.errors import InputError
from foresay.episodes.records import Episode, Step
from foresay.evaluation.report.before_after import print_before_and_after
from foresay.evaluation.report.benefit_plots import plot_benefits
from foresay.evaluation.report.training import smoothed
from foresay.evaluation.runs import Run
from foresay.evaluation.tradeoffs import handing_off, stopping_early
from tests.evaluation.simulate import as_log, calibrated, simulate


def run_of(steps):
    return Run("simulated", as_log(steps), 0, 0, resamples=200, seed=0)


def at(benefit, line, x):
    return benefit.lines[line][benefit.x.index(x)].value


def choosing(path, **options):
    [run] = foresay.evaluate(path, resamples=200, **options).runs.values()
    return run.choosing


def test_choosing_is_the_mean_over_every_set_of_attempts(save):
    steps = calibrated(25, attempts=5, horizon=5, clue=0.1).with_columns(pl.col("confidence").round(1))
    last = steps.group_by("task_id", "attempt").last()
    merits = {
        "score": lambda attempt, _: attempt["confidence"],
        "random": lambda *_: 0,
        "shortest": lambda attempt, _: -attempt["step"],
        "vote": lambda attempt, among: Counter(each["action"] for each in among)[attempt["action"]],
    }

    def success(among, merit):
        most = max(merit(attempt, among) for attempt in among)
        return fmean(attempt["success"] for attempt in among if merit(attempt, among) == most)

    benefit = choosing(save(steps.sample(fraction=1, shuffle=True, seed=0)))
    for name, merit in merits.items():
        for count in (1, 3, 5):
            sets = [
                each for _, task in last.group_by("task_id") for each in combinations(task.to_dicts(), count)
            ]
            assert at(benefit, name, count) == pytest.approx(fmean(success(each, merit) for each in sets))


def test_the_vote_is_on_the_action_and_not_on_its_reasoning_or_number(tmp_path):
    def attempt(task, number, answer, confidence):
        reply = f"<think>try {number}</think>\n<action>{answer}</action><conf>{confidence}</conf>"
        return Episode(
            str(task), number, "paris" in answer.lower(), (Step("", answer, confidence / 100, reply=reply),)
        )

    said = [("Paris", 10), (" paris", 20), ("Lyon", 90)]
    episodes = [attempt(task, number, *each) for task in range(12) for number, each in enumerate(said)]
    foresay.write_episodes(tmp_path / "episodes.jsonl", episodes)
    benefit = choosing(tmp_path / "episodes.jsonl")
    assert (at(benefit, "score", 3), at(benefit, "vote", 3)) == (0, 1)
    assert benefit.pays == "not shown" and "doesn't pay" in benefit.text


def test_choosing_says_what_it_left_out(save, cli):
    steps = simulate(40).filter((pl.col("task_id") >= 5) | (pl.col("attempt") < 2))
    benefit = choosing(save(steps))
    assert "35 of the 40 tasks" in benefit.text and "no vote" in benefit.note and "vote" not in benefit.lines
    assert json.loads(cli("evaluate", save(steps), "--json"))["runs"].popitem()[1]["choosing"]["x"] == [
        1,
        2,
        3,
        4,
    ]
    assert choosing(save(simulate(40, attempts=1))) is None


def test_a_score_that_knows_the_outcome_saves_all_that_can_be_saved():
    steps = calibrated(60, horizon=8).with_columns(confidence=pl.col("success").cast(float))
    benefit = stopping_early(run_of(steps), "stated")
    savable = steps.filter(pl.col("step") > 0, success=0)["tokens"].sum() / steps["tokens"].sum()
    assert at(benefit, "score", 1.0) == pytest.approx(savable, abs=0.02)
    failures = 1 - steps.filter(step=0)["success"].mean()
    assert at(handing_off(run_of(steps), "stated"), "score", 0.2) == pytest.approx(0.2 / failures)


@pytest.mark.parametrize("use", [stopping_early, handing_off])
def test_only_a_score_that_knows_more_than_depth_pays(use):
    assert use(run_of(calibrated(200)), "stated").pays == "yes"
    only_depth = simulate(200, task_skill=0, drift=0, decay=0.02, noise=0.01)
    assert use(run_of(only_depth), "stated").pays == "not shown"
    assert use(run_of(calibrated(5)), "stated") is None


def test_the_picture_is_drawn_in_either_format_and_replaces_no_other_file(save, tmp_path):
    path = save(calibrated(40, horizon=6))
    found = plot_benefits(path, tmp_path / "buys.svg", resamples=50)
    assert list(found) == ["Stop early", "Hand off", "Choose an attempt"]
    assert all("logprob" in benefit.leads for benefit in found.values())
    assert ElementTree.parse(tmp_path / "buys.svg").getroot().tag.endswith("svg")
    plot_benefits(path, tmp_path / "buys.png", score="logprob", resamples=0)
    assert (tmp_path / "buys.png").read_bytes().startswith(b"\x89PNG")
    (tmp_path / "mine.png").write_text("mine")
    for out, cause in (("mine.png", "already exists"), ("buys.jpg", r"\.png or \.svg")):
        with pytest.raises(InputError, match=cause):
            plot_benefits(path, tmp_path / out)


def test_smoothing_removes_noise_and_does_not_lag():
    line = np.arange(30.0)
    assert smoothed(line + np.tile([2, -1, -1], 10), 3)[1:-1] == pytest.approx(line[1:-1])


def test_a_run_ends_with_its_brier_skill_and_its_difference_from_depth(save):
    steps = simulate(60)
    result = foresay.evaluate(save(steps), resamples=200)
    [run], stated = result.runs.values(), result.estimators["stated"]["all"]
    skill = 1 - ((steps["confidence"] - steps["success"]) ** 2).mean() / steps["success"].var(ddof=0)
    less_depth = run.less_depth["stated"]["all"]["brier"]
    assert stated["brier_skill"].value == pytest.approx(skill)
    assert less_depth.value == pytest.approx(
        stated["brier"].value - run.baselines["depth"]["all"]["brier"].value
    )
    printed = io.StringIO()
    print_before_and_after(result, Console(file=printed))
    assert f"{stated['brier_skill']}" in printed.getvalue() and f"{less_depth}" in printed.getvalue()
