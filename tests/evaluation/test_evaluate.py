import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import foresay
from foresay import Episode, Step
from foresay.common.errors import InputError
from foresay.episodes.records import LostEpisode
from foresay.evaluation import metrics
from foresay.evaluation.report.before_after import print_before_and_after
from tests.evaluation.simulate import simulate

EPISODES = Path(__file__).parents[1] / "samples/episodes-v1.jsonl"


def test_lost_and_withheld_episodes_and_unreadable_steps_are_counted_and_left_out(cli):
    result = json.loads(cli("evaluate", EPISODES, "--json"))
    run, stated = result["runs"]["episodes-v1"], result["estimators"]["stated"]["all"]
    assert [run[key] for key in ("tasks", "episodes", "steps", "lost", "withheld")] == [2, 3, 5, 1, 1]
    assert run["success_rate"]["value"] == pytest.approx(2 / 3)
    assert stated["unreadable"]["value"] == pytest.approx(1 / 5)
    assert stated["brier"]["value"] == pytest.approx((0.2**2 + 0.1**2 + 0.6**2 + 0.3**2) / 4)
    summary = " ".join(cli("evaluate", EPISODES).split())
    assert all(
        words in summary
        for words in ("as lost", "too narrow", "withheld by a gate", "20% of steps have no readable")
    )


def test_a_logprob_gets_the_ranking_measures_only():
    logprob = foresay.evaluate(EPISODES).to_json()["estimators"]["logprob"]["all"]
    assert logprob["auroc"]["value"] == 1
    assert logprob["brier"] == {
        "value": None,
        "low": None,
        "high": None,
        "reason": "the score is not a probability",
    }


def test_the_baselines_are_their_definitions(save):
    steps = simulate(40)
    baselines = foresay.evaluate(save(steps)).runs["steps"].baselines
    success, rate = steps["success"], steps["success"].mean()
    by_depth = steps.select(pl.mean("success").over("step")).to_series()
    assert baselines["constant"]["all"]["brier"].value == pytest.approx(rate * (1 - rate))
    assert baselines["depth"]["all"]["brier"].value == pytest.approx(metrics.brier(by_depth, success))
    assert baselines["depth"]["all"]["auroc"].value == pytest.approx(metrics.auroc(-steps["step"], success))
    assert baselines["depth"]["all"]["auroc_depth_matched"].value == 0.5
    first = steps.with_columns(length=pl.len().over("task_id", "attempt").cast(int)).filter(step=0)
    assert baselines["depth_with_length"]["first"]["auroc"].value == pytest.approx(
        metrics.auroc(-first["length"], first["success"])
    )


def test_pairing_finds_a_gap_that_separate_intervals_hide(save):
    control = simulate(60)
    trained = control.with_columns(pl.col("confidence") * 0.99 + pl.col("success") * 0.01)
    result = foresay.evaluate(save(control, "control.csv"), save(trained, "trained.csv"))
    [gap] = result.differences
    before, after = (result.estimators[name]["all"]["brier"] for name in ("control", "trained"))
    assert (gap.name, gap.reference, gap.shared_tasks) == ("trained", "control", 60)
    assert gap.windows["all"]["brier"].value == pytest.approx(after.value - before.value)
    assert gap.windows["all"]["brier"].below(0)
    assert after.high > before.low


def test_differences_are_over_shared_tasks_only(save):
    steps = simulate(60)
    early, late = steps.filter(pl.col("task_id") < 40), steps.filter(pl.col("task_id") >= 15)
    paths = save(early, "a.csv"), save(late, "b.csv"), save(simulate(20, seed=1), "c.csv")
    overlapping, *apart = foresay.evaluate(*paths).differences
    auroc = overlapping.windows["all"]["auroc"]
    assert (overlapping.shared_tasks, auroc.value, auroc.low, auroc.high) == (25, 0, 0, 0)
    assert [(each.shared_tasks, each.success_rate.value) for each in apart] == [(0, None), (0, None)]


def test_a_files_figures_do_not_depend_on_its_company(save):
    one, other = save(simulate(30), "one.csv"), save(simulate(50, seed=1), "other.csv")
    assert foresay.evaluate(other, one).estimators["one"] == foresay.evaluate(one).estimators["stated"]


def test_estimators_are_named_by_group_and_score(save, cli):
    steps = simulate(20).with_columns(arm=pl.col("attempt") % 2, lp=pl.col("confidence") - 1)
    path = save(steps.rename({"success": "won"}))

    def names(*options):
        return list(
            json.loads(cli("evaluate", path, "--json", "--column", "success=won", *options))["estimators"]
        )

    assert names("--score", "lp") == ["stated", "lp"]
    assert names("--by", "arm") == ["0", "1"]
    assert names("--by", "arm", "--score", "lp") == ["0/stated", "0/lp", "1/stated", "1/lp"]


def test_files_of_one_name_are_told_apart_by_their_folders(tmp_path, save):
    for folder in "ab":
        (tmp_path / folder).mkdir()
    result = foresay.evaluate(save(simulate(5), "a/test.csv"), save(simulate(5), "b/test.csv"))
    assert list(result.estimators) == ["a/test.csv", "b/test.csv"]


@pytest.mark.parametrize(
    ("agent", "findings", "words"),
    [
        ({"task_skill": 0, "drift": 0}, ("not shown", "not shown", "not shown"), "no sign that it tells"),
        ({"task_skill": 0, "drift": 0, "decay": 0.03}, ("not shown", "not shown", "not shown"), "only depth"),
        ({"drift": 0, "noise": 0.02}, ("yes", "yes", "not shown"), "knows which tasks are hard"),
        ({"drift": 0, "noise": 0.2}, ("not shown", "yes", "not shown"), "better than the step number"),
        ({"foresight": 0.1}, ("yes", "yes", "yes"), "within the first three steps"),
        ({"attempts": 1}, ("yes", "can't tell", "can't tell"), "one attempt a task"),
        ({"alike": True}, ("yes", "yes", "can't tell"), "more attempts a task"),
    ],
)
def test_the_verdict_says_what_the_agent_was_built_to_know(save, agent, findings, words):
    verdict = foresay.evaluate(save(simulate(300, **agent)), resamples=300).verdicts["stated"]
    assert (verdict.beats_depth, verdict.knows_tasks, verdict.knows_attempts) == findings
    assert words in verdict.text + verdict.advice


def test_with_no_success_the_verdict_says_what_to_collect(save):
    result = foresay.evaluate(save(simulate(30).with_columns(success=0)))
    assert "Too few successes" in result.verdicts["stated"].advice
    assert result.estimators["stated"]["all"]["auroc"].value is None
    assert result.runs["steps"].success_rate.high == pytest.approx(1 - 0.025 ** (1 / 30))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(12))
def test_tiny_and_gappy_files_give_valid_json_and_ordered_intervals(save, cli, seed):
    random = np.random.default_rng(seed)
    steps = simulate(4, 2, seed=seed).sample(int(random.integers(1, 12)), seed=seed)
    path = save(steps.with_columns(pl.when(pl.lit(random.random(len(steps)) < seed / 11)).then("confidence")))
    assert "steps:" in cli("evaluate", path)
    for window in json.loads(cli("evaluate", path, "--json"))["estimators"]["stated"].values():
        for each in window.values():
            assert each["reason"] if each["low"] is None else each["low"] <= each["value"] <= each["high"]


def test_the_summary_fits_a_screen(save, cli):
    lines = cli("evaluate", save(simulate(60))).splitlines()
    assert len(lines) <= 24
    assert max(map(len, lines)) <= 80


def test_names_from_a_file_reach_the_terminal_as_text(save, cli):
    name = "[/b]:x:\x1b[2J"
    summary = cli("evaluate", save(simulate(5).with_columns(arm=pl.lit(name))), "--by", "arm")
    assert "[/b]:x:\\x1b[2J" in summary
    assert "\x1b" not in summary


def test_too_many_groups_are_refused(save):
    with pytest.raises(InputError, match="31 groups"):
        foresay.evaluate(save(simulate(31)), by="task_id")


def test_evaluating_loads_none_of_the_slow_libraries():
    code = f"import sys, foresay; foresay.evaluate({str(EPISODES)!r}); print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "polars" in loaded
    assert not {"torch", "sklearn", "scipy", "matplotlib"} & set(loaded)


def hidden_on_failures(steps):
    return steps.with_columns(
        pl.when((pl.col("success") == 1) | (pl.col("task_id") % 5 == 0)).then("confidence")
    )


@pytest.mark.parametrize("in_one_file", [True, False])
def test_equal_scores_with_different_gaps_do_not_differ(save, in_one_file):
    steps = simulate(60)
    paths = [save(hidden_on_failures(steps), "gappy.csv"), save(steps, "whole.csv")]
    if in_one_file:
        paths = [save(hidden_on_failures(steps).with_columns(score_copy=steps["confidence"]))]
    [gap] = foresay.evaluate(*paths, resamples=100).differences
    brier = gap.windows["all"]["brier"]
    assert (brier.value, brier.low, brier.high) == (0, 0, 0)
    assert gap.windows["all"]["unreadable"].below(0)
    assert "steps that have both scores" in gap.note


def test_each_score_has_baselines_on_its_own_steps(save):
    steps = simulate(60)
    gappy = hidden_on_failures(steps)
    run = foresay.evaluate(save(gappy.with_columns(score_copy=steps["confidence"])), resamples=10).runs[
        "steps"
    ]
    for baselines, rows in ((run.baselines, gappy.drop_nulls()), (run.own_baselines["copy"], steps)):
        rate = rows["success"].mean()
        assert baselines["constant"]["all"]["brier"].value == pytest.approx(rate * (1 - rate))


@pytest.mark.parametrize(
    ("shared", "words"),
    [(2, "share 2 of 60 tasks, which is too few"), (40, "the 40 of 60 tasks that they share")],
)
def test_the_summary_says_how_few_tasks_two_runs_share(save, cli, shared, words):
    later = simulate(60, noise=0.2).with_columns(pl.col("task_id") + 60 - shared)
    summary = " ".join(cli("evaluate", save(simulate(60), "a.csv"), save(later, "b.csv")).split())
    assert words in summary
    assert ("b less a" in summary) == (shared == 40)


def test_many_ragged_groups_are_each_compared_with_the_first(save):
    steps = simulate(12, 11).filter(pl.col("step") == 0, pl.col("task_id") != pl.col("attempt"))
    result = foresay.evaluate(save(steps), by="attempt", resamples=10)
    assert [each.reference for each in result.differences] == [next(iter(result.runs))] * 10
    assert "too many pairs" in result.notes[-1]


@pytest.mark.parametrize(
    ("flipped", "agent", "words"),
    [
        (pl.lit(True), {}, "It ranks backwards"),
        (pl.col("step") == 0, {}, "At step 0 it ranks tasks backwards"),
        (pl.col("step") < 3, {"task_skill": 0, "foresight": 0.1}, "attempts at a task backwards"),
    ],
)
def test_the_verdict_says_when_a_ranking_is_backwards(save, flipped, agent, words):
    steps = simulate(100, **agent)
    assert not foresay.evaluate(save(steps), resamples=200).verdicts["stated"].backwards
    confidence = pl.when(flipped).then(1 - pl.col("confidence")).otherwise("confidence")
    verdict = foresay.evaluate(save(steps.with_columns(confidence=confidence)), resamples=200).verdicts[
        "stated"
    ]
    assert verdict.backwards and words in verdict.text


def test_the_verdict_gives_a_small_effect_its_size(save):
    result = foresay.evaluate(save(simulate(600, task_skill=0.08, drift=0)), resamples=200)
    auroc = result.estimators["stated"]["first"]["auroc_between_task"].value
    assert 0.55 < auroc < 0.7
    assert f"a weak sense of which tasks are hard ({auroc:.2f} at step 0)" in result.verdicts["stated"].text


def test_crashes_cuts_and_losses_are_counted_and_shown_everywhere(tmp_path, cli, capsys):
    cut = Step("", "go", 0.9, prompt_cut=True, reply_cut=True), Step("", "go", 0.9, prompt_cut=True)
    episodes = [
        Episode("a", 0, True, (Step("", "go", 0.9),)),
        Episode("a", 1, False, cut, error="KeyError: 'go'"),
        *(LostEpisode("b", attempt, "no reset") for attempt in range(2)),
    ]
    foresay.write_episodes(path := tmp_path / "run.jsonl", episodes)
    result = foresay.evaluate(path, report=tmp_path / "report.html", resamples=10)
    run = result.to_json()["runs"]["run"]
    assert [run[key] for key in ("episodes", "crashed", "prompts_cut", "replies_cut", "lost")] == [
        2,
        1,
        2,
        1,
        2,
    ]
    assert (run["success_rate"]["value"], run["success_if_lost_failed"]) == (0.5, 0.25)
    for shown in (" ".join(cli("evaluate", path).split()), (tmp_path / "report.html").read_text()):
        for words in ("1 crashed", "prompt cut at 2", "reply cut at 1", "0.25 if they failed", "KeyError"):
            assert words in shown
    print_before_and_after(result)
    table = " ".join(capsys.readouterr().out.split())
    for words in ("(failures) 1 of 2", "(left out) 2 of 4", "Prompts cut 2 of 3", "Replies cut 1 of 3"):
        assert words in table
