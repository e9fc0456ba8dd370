import csv
import json
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import foresay
from foresay import Gate
from foresay.common.errors import InputError
from foresay.episodes.jsonl import read_episodes, write_episodes
from foresay.episodes.records import Episode, LostEpisode, Provenance, ScoreKind, Step
from tests.evaluation.simulate import simulate

SAMPLES = Path(__file__).parents[1] / "samples"
EPISODES, GATE = SAMPLES / "episodes-v1.jsonl", SAMPLES / "gate-v1.json"
AGENT = Provenance("tiny-agent", "5f2c", {"temperature": 1.0})
COSTS = {"error_cost": 3.0, "handoff_cost": 1.0, "step_cost": 0.05}


def with_gaps(steps):
    return steps.with_columns(pl.when(pl.int_range(pl.len()) % 97 != 0).then("confidence"))


def live(gate, steps):
    """What the gate does inside an agent's loop."""
    tally, handoffs = Counter(), Counter()
    for _, episode in steps.group_by("task_id", "attempt"):
        for step, confidence in enumerate(episode["confidence"]):
            if not gate.passes(confidence, step):
                handoffs[str(step)] += 1
                tally["saved"] += len(episode) - step
                tally["cost"] += COSTS["handoff_cost"] + COSTS["step_cost"] * step
                break
        else:
            if not episode["success"][0]:
                tally["failed"] += 1
                tally["cost"] += COSTS["error_cost"] + COSTS["step_cost"] * len(episode)
    return tally, handoffs


@pytest.mark.parametrize(
    "gate", [Gate(0.4), Gate(0.4, window="early"), Gate(0.4, window="first"), Gate(None)]
)
def test_a_replay_does_what_the_live_gate_does(save, gate):
    steps = with_gaps(simulate(50))
    applied = foresay.apply_gate(gate, save(steps), **COSTS)
    tally, handoffs = live(gate, steps)
    assert applied.handoffs_by_step == handoffs
    assert (applied.failures_let_through, applied.steps_saved) == (tally["failed"], tally["saved"])
    assert applied.coverage.value == pytest.approx(1 - handoffs.total() / 200)
    assert applied.cost["gate"].value == pytest.approx(tally["cost"] / 200)
    always, _ = live(Gate(0.0), steps.fill_null(1))
    assert applied.cost["always_act"].value == pytest.approx(always["cost"] / 200)
    assert applied.cost["saved_on_never"].value == pytest.approx(1 - tally["cost"] / 200)


@pytest.mark.parametrize("window", ["all", "first"])
def test_no_threshold_is_cheaper_than_the_one_fitted_from_costs(save, window):
    steps = with_gaps(simulate(30))
    gate = foresay.fit_gate(save(steps), **COSTS, window=window)
    costs = [live(replace(gate, threshold=each), steps)[0]["cost"] for each in [None, *np.arange(101) / 100]]
    assert live(gate, steps)[0]["cost"] == pytest.approx(min(costs))


def test_with_a_risk_and_costs_the_threshold_is_the_cheapest_certified(save):
    path = save(simulate(400))
    certified = foresay.fit_gate(path, max_risk=0.2).threshold
    assert foresay.fit_gate(path, error_cost=1, handoff_cost=1).threshold < certified
    assert foresay.fit_gate(path, max_risk=0.2, error_cost=1, handoff_cost=1).threshold >= certified
    assert foresay.fit_gate(path, max_risk=0.2, error_cost=12, handoff_cost=1).threshold > certified


def test_a_score_at_the_threshold_passes_and_a_missing_one_withholds():
    gate = Gate(0.6, window="early")
    assert [gate.passes(value, 2) for value in (0.6, 0.59, None, np.nan)] == [True, False, False, False]
    assert gate.passes(None, 3)
    with pytest.raises(InputError, match=r"0\.85"):
        gate.passes(85, 0)


@pytest.mark.parametrize("aim", [("--max-risk", 0.05), ("--error-cost", 9, "--handoff-cost", 0.01)])
def test_when_nothing_can_pass_it_says_so(save, cli, tmp_path, aim):
    out = tmp_path / "gate.json"
    path = save(simulate(100, task_skill=0, drift=0, noise=0))
    assert "Nothing can pass" in cli("gate", "fit", path, "--out", out, *aim)
    assert json.loads(out.read_text())["threshold"] is None
    assert not Gate.load(out).passes(1.0, 0)
    assert "can't be told" in cli("gate", "audit", out, save(simulate(20, seed=1), "new.csv"))


def test_the_three_commands_in_turn(save, cli, tmp_path):
    out, validation, test = (
        tmp_path / "gate.json",
        save(simulate(600)),
        save(simulate(300, seed=1), "test.csv"),
    )
    assert "at most 20%" in cli("gate", "fit", validation, "--out", out, "--max-risk", 0.2)
    assert Gate.load(out) == foresay.fit_gate(validation, max_risk=0.2)
    assert json.loads(cli("gate", "apply", out, test, "--json"))["risk"]["value"] < 0.2
    assert "never acting" in cli("gate", "apply", out, test, "--error-cost", 3, "--handoff-cost", 1)
    assert "separates right from wrong" in cli("gate", "audit", out, test)


@pytest.mark.parametrize("judge", [foresay.apply_gate, foresay.audit_gate])
@pytest.mark.parametrize("columns", [pl.all(), ["confidence", "success"]], ids=["named", "unnamed"])
def test_a_gate_is_not_judged_on_its_own_tasks_even_shuffled(save, judge, columns):
    steps = simulate(50).select(columns)
    gate = foresay.fit_gate(save(steps), **COSTS)
    with pytest.raises(InputError, match="was fitted on"):
        judge(gate, save(steps.reverse(), "again.csv"))
    assert judge(gate, save(simulate(50, seed=1).select(columns), "other.csv")).to_json()["format"] == 1


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"provenance": replace(AGENT, model="other")}, "model 'tiny-agent'"),
        ({"provenance": replace(AGENT, prompt="other")}, "prompt"),
        ({"provenance": replace(AGENT, sampling={"temperature": 0.7})}, "sampling"),
        ({"score_kinds": {"stated": ScoreKind("call")}}, "predicted event"),
    ],
)
def test_another_agent_is_refused_even_on_one_line(tmp_path, change, cause):
    first, second, *_ = read_episodes(EPISODES)
    write_episodes(
        tmp_path / "new.jsonl",
        [first if "provenance" in change else replace(first, **change), replace(second, **change)],
    )
    with pytest.raises(InputError, match=cause):
        foresay.apply_gate(GATE, tmp_path / "new.jsonl")


def test_check_refuses_another_score_and_names_what_it_could_not_check():
    gate = Gate.load(GATE)
    assert gate.check(replace(AGENT, sampling={"temperature": 1}, split="test"), "stated", "episode") == []
    assert gate.check(Provenance("tiny-agent", "")) == ["prompt", "sampling"]
    with pytest.raises(InputError, match="score 'stated'"):
        gate.check(AGENT, score="probe")


def test_fitting_records_the_agent_and_refuses_two_or_a_gated_run(tmp_path):
    path = tmp_path / "episodes.jsonl"
    first, second, *_ = read_episodes(EPISODES)
    write_episodes(path, [first, second])
    gate = foresay.fit_gate(path, **COSTS, score="logprob")
    assert (gate.provenance, gate.tasks, gate.threshold) == (first.provenance, ("kitchen",), -0.3)
    write_episodes(path, [first, replace(second, provenance=replace(AGENT, model="other"))])
    with pytest.raises(InputError, match="more than one model"):
        foresay.fit_gate(path, **COSTS)
    with pytest.raises(InputError, match="with no gate"):
        foresay.fit_gate(EPISODES, **COSTS)


def test_an_episode_stopped_live_is_a_handoff_and_never_a_failure():
    [stopped] = [each for each in read_episodes(EPISODES) if isinstance(each, Episode) and each.withheld]
    gate = Gate(stopped.steps[-1].confidence)  # its scores alone would let it through
    applied = foresay.apply_gate(gate, EPISODES, **COSTS)
    assert (applied.passed, applied.failures_let_through, applied.handoffs, applied.lost) == (2, 0, 2, 1)
    assert applied.risk_with_no_gate.value is None
    assert applied.cost["always_act"].value is None
    assert foresay.audit_gate(gate, EPISODES).separation.right_from_wrong == "can't tell"


def test_retries_are_not_certified():
    gate = Gate.load(GATE)
    assert "at most 20%" in gate.promise()
    assert "not certified" in gate.promise(retries=2)


def test_the_first_gate_format_opens_and_is_written_the_same(tmp_path):
    gate = Gate.load(GATE)
    assert (gate.threshold, gate.provenance.model, gate.guarantee.delta) == (0.55, "tiny-agent", 0.1)
    gate.save(tmp_path / "gate.json")
    assert Gate.load(tmp_path / "gate.json") == gate


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"format": 1', '"format": 3', "Upgrade foresay"),
        ('"threshold"', '"limit"', "not a gate"),
        ("0.55", "NaN", "`threshold`"),
        ('"provenance"', '"provenence"', "`provenence`"),
        ('"max_risk": 0.2', '"max_risk": 20', "between 0 and 1"),
    ],
)
def test_a_newer_or_damaged_gate_is_refused(tmp_path, old, new, cause):
    (tmp_path / "gate.json").write_text(GATE.read_text().replace(old, new))
    with pytest.raises(InputError, match=rf"gate\.json: .*{cause}"):
        Gate.load(tmp_path / "gate.json")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "--max-risk"),
        ({"max_risk": 10}, "0.1 for 10%"),
        ({"error_cost": 1}, "--handoff-cost"),
        ({"error_cost": -1, "handoff_cost": 1}, "0 or more"),
        ({"max_risk": 0.1, "score": "probe"}, "no column 'probe'"),
    ],
)
def test_bad_options_are_refused(save, options, cause):
    with pytest.raises(InputError, match=cause):
        foresay.fit_gate(save(simulate(5)), **options)


def test_no_input_is_overwritten(save):
    path = save(simulate(5))
    for write in (
        lambda: foresay.fit_gate(path, path, max_risk=0.2),
        lambda: foresay.audit_gate(Gate(0.5), path, path),
        lambda: foresay.evaluate(path, report=path),
    ):
        with pytest.raises(InputError, match="already exists"):
            write()


def test_each_output_can_be_written_again_and_replaces_no_other(save, tmp_path):
    path = save(simulate(5).filter(step=0))
    writers = {
        "gate": lambda out: foresay.fit_gate(path, out, max_risk=0.2),
        "sample": lambda out: foresay.audit_gate(Gate(0.5), path, out),
        "report": lambda out: foresay.evaluate(path, report=out, resamples=0),
    }
    for name, write in writers.items():
        write(tmp_path / name)
        write(tmp_path / name)
    for name, other in zip(writers, ("sample", "report", "gate"), strict=True):
        with pytest.raises(InputError, match="already exists"):
            writers[name](tmp_path / other)


def save_with_losses(path, steps, lose):
    episodes = []
    for (task, attempt), rows in steps.group_by("task_id", "attempt", maintain_order=True):
        played = tuple(Step("", "", confidence) for confidence in rows["confidence"])
        episode = Episode(str(task), attempt, bool(rows["success"][0]), played)
        episodes.append(LostEpisode(str(task), attempt, "died") if lose(episode) else episode)
    write_episodes(path, episodes)
    return sum(isinstance(episode, LostEpisode) for episode in episodes)


def test_lost_failures_cannot_earn_a_guarantee(tmp_path, cli):
    path, out = tmp_path / "lost.jsonl", tmp_path / "gate.json"
    lost = save_with_losses(path, simulate(100, task_skill=0, drift=0), lambda episode: not episode.success)
    printed = cli("gate", "fit", path, "--out", out, "--max-risk", 0.3)
    assert "Nothing can pass" in printed and f"{lost} of the episodes were lost" in printed
    assert (Gate.load(out).lost, len(Gate.load(out).tasks)) == (lost, 100)

    applied = foresay.apply_gate(Gate(0.0), path)
    assert (applied.risk.value, applied.risk_if_lost_failed.value) == (0, pytest.approx(lost / 400))
    assert foresay.audit_gate(replace(Gate.load(out), threshold=0.0, tasks=()), path).promise_broken


def test_a_few_losses_make_a_gate_stricter_and_no_more(tmp_path, save):
    steps, path = simulate(600), tmp_path / "lost.jsonl"
    save_with_losses(path, steps, lambda episode: episode.attempt == 0 and int(episode.task_id) % 20 == 0)
    gate = foresay.fit_gate(path, max_risk=0.2)
    assert gate.threshold > foresay.fit_gate(save(steps), max_risk=0.2).threshold
    assert gate.validation["risk"].value < gate.validation["risk_if_lost_failed"].value < 0.2


def test_fit_shows_what_the_reader_assumed(save, cli, tmp_path):
    path = save(simulate(12).rename({"task_id": "problem"}))
    printed = cli("gate", "fit", path, "--out", tmp_path / "gate.json", "--max-risk", 0.2)
    assert "these 12 tasks" in printed and "'problem' is read as task_id" in printed


@pytest.mark.parametrize("name", ["steps.csv", "steps.parquet", "steps.jsonl"])
def test_a_table_says_what_a_live_gate_withheld(tmp_path, name):
    stopped = pl.col("attempt") == 0
    steps = simulate(10).with_columns(
        withheld=stopped & (pl.col("step") == 1),
        success=pl.when(~stopped | (pl.col("step") != 1)).then(~stopped),
    )
    writers = {
        "steps.csv": steps.write_csv,
        "steps.parquet": steps.write_parquet,
        "steps.jsonl": steps.write_ndjson,
    }
    writers[name](path := tmp_path / name)
    applied = foresay.apply_gate(Gate(0.0), path)
    assert (applied.handoffs, applied.failures_let_through) == (10, 0)
    with pytest.raises(InputError, match="with no gate"):
        foresay.fit_gate(path, max_risk=0.2)


@pytest.mark.parametrize(
    ("window", "steps", "handoffs"),
    [("first", [2, 3], {"0": 1}), ("all", [0, 1, 4], {"2": 1}), ("early", [0, 1, 2, 5], {})],
)
def test_a_step_that_the_file_lacks_withholds_inside_the_window(save, window, steps, handoffs):
    path = save(pl.DataFrame({"task_id": "a", "step": steps, "confidence": 0.9, "success": 1}))
    assert foresay.apply_gate(Gate(0.5, window=window), path).handoffs_by_step == handoffs


@pytest.mark.parametrize(
    ("gate", "agent", "finding", "words"),
    [
        (Gate(0.5, window="first"), {"foresight": 0.1}, "yes", "right from wrong:"),
        (Gate(0.5, window="first"), {}, "not shown", "easy from hard"),
        (Gate(0.35), {"task_skill": 0, "drift": 0}, "not shown", "step limit"),
        (Gate(0.5), {"attempts": 1}, "can't tell", "more attempts"),
    ],
)
def test_an_audit_says_what_the_gate_separates(save, gate, agent, finding, words):
    separation = foresay.audit_gate(gate, save(simulate(300, **agent))).separation
    assert separation.right_from_wrong == finding
    assert words in separation.text


def test_an_audit_sees_drift_only_where_there_is_some(save):
    gate, steps = foresay.fit_gate(save(simulate(600)), max_risk=0.2), simulate(600, seed=1)
    same = foresay.audit_gate(gate, save(steps, "same.csv"))
    bolder = foresay.audit_gate(gate, save(steps.with_columns(pl.col("confidence").sqrt()), "bolder.csv"))
    assert [name for name, each in same.drift.items() if each.moved] == []
    assert [name for name, each in bolder.drift.items() if each.moved] == ["coverage", "risk", "first_score"]
    assert (same.promise_broken, bolder.promise_broken) == (False, True)


def test_the_review_sample_has_both_sides_at_the_deciding_step_and_no_formula(save, tmp_path):
    steps = simulate(40).with_columns(action=pl.format("={}/{}/{}", "task_id", "attempt", "step"))
    foresay.audit_gate(Gate(0.4), save(steps.reverse()), tmp_path / "review.csv", sample=5)
    rows = list(csv.DictReader((tmp_path / "review.csv").read_text("utf-8-sig").splitlines()))
    assert Counter(row["side"] for row in rows) == {"passed": 5, "withheld": 5}
    for row in rows:
        assert row["action"] == "'={task_id}/{attempt}/{step}".format(**row)
        assert (float(row["score"]) >= 0.4) == (row["side"] == "passed")


def test_every_command_takes_its_outcomes_from_a_second_file(save, cli, tmp_path):
    def files(seed):
        steps = simulate(80, seed=seed).with_columns(action=pl.lit("look"))
        outcomes = save(steps.filter(step=0).select("task_id", "attempt", "success"), f"outcomes{seed}.csv")
        return [save(steps, f"whole{seed}.csv")], [
            save(steps.drop("success"), f"{seed}.csv"),
            "--outcomes",
            outcomes,
        ]

    def results(key, *command, inputs):
        return [json.loads(cli(*command, *each, "--json"))[key] for each in inputs]

    validation, test, out = files(0), files(1), tmp_path / "gate.json"
    for whole, joined in (
        results("threshold", "gate", "fit", "--out", out, "--keep-successes", 0.8, inputs=validation),
        results("savings", "gate", "apply", out, inputs=test),
        results("savings", "gate", "audit", out, inputs=test),
        results("estimators", "evaluate", "--resamples", 20, inputs=test),
    ):
        assert whole == joined
    with pytest.raises(InputError, match="once for each input"):
        foresay.evaluate(validation[1][0], test[1][0], outcomes=test[1][2])
