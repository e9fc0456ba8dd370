import json
from dataclasses import replace

import numpy as np
import polars as pl
import pytest

import foresay
from foresay import Gate
from foresay.common.errors import InputError
from foresay.gate import early_stop
from foresay.gate.gate import EarlyStop, Guarantee
from foresay.gate.risk import highest_certified, lowest_certified, risk_shortfall
from tests.evaluation.simulate import by_episode, calibrated, fitted_early_stops, simulate
from tests.gate.test_gate import save_with_losses, with_gaps

AIM = EarlyStop(keep_successes=0.9, delta=0.1)


def live(gate, steps, score="confidence"):
    """The shares of tokens saved and of successes kept by a gate inside an agent's loop."""
    saved = kept = successes = 0
    for _, episode in steps.group_by("task_id", "attempt"):
        stops = [step for step, value in enumerate(episode[score]) if not gate.passes(value, step)]
        saved += episode["tokens"][stops[0] + 1 :].sum() if stops else 0
        successes += episode["success"][0]
        kept += episode["success"][0] and not stops
    return saved / steps["tokens"].sum(), kept / successes


@pytest.mark.parametrize("agent", [{}, {"alike": True, "attempts": 6}], ids=["independent", "alike"])
def test_the_promise_is_broken_no_more_often_than_delta(agent):
    kept, saved, _ = fitted_early_stops(AIM, 100, 200, population=2000, horizon=10, **agent)
    assert (kept < AIM.keep_successes).mean() <= AIM.delta
    assert saved.mean() > 0.1  # Stopping nothing would keep the promise too.


def test_the_tasks_that_choose_the_shape_take_no_part_in_the_certificate(save, monkeypatch):
    seen = {}
    best_shape, certify = early_stop.best_shape, early_stop.highest_certified

    def shaping(log, *rest):
        seen["shaping"] = len(log.task_ids)
        return best_shape(log, *rest)

    def certifying(lowest, success, task, guarantee):
        seen.setdefault("certifying", len(set(task)))
        return certify(lowest, success, task, guarantee)

    monkeypatch.setattr(early_stop, "best_shape", shaping)
    monkeypatch.setattr(early_stop, "highest_certified", certifying)
    foresay.fit_gate(save(simulate(200)), keep_successes=0.9)
    assert seen == {"shaping": 40, "certifying": 160}


def test_a_schedule_saves_more_than_one_threshold_when_scores_rise_with_depth(monkeypatch):
    def saved():
        return fitted_early_stops(AIM, 8, 300, simulate, population=1000, decay=-0.03, task_skill=0.3)[
            1
        ].mean()

    with_a_schedule = saved()
    monkeypatch.setattr(early_stop, "SHAPING_SHARE", 0)
    assert with_a_schedule > saved() + 0.02


def test_repeating_attempts_adds_no_evidence():
    episodes = by_episode(simulate(100, attempts=1))
    repeated = (np.repeat(column, 16) for column in episodes)
    assert (
        highest_certified(*repeated, Guarantee(0.1))
        == highest_certified(*episodes, Guarantee(0.1))
        is not None
    )


@pytest.mark.parametrize("window", ["all", "early"])
def test_a_replay_saves_and_keeps_what_the_live_gate_does(save, tmp_path, window):
    out, steps = tmp_path / "gate.json", with_gaps(calibrated(60, seed=1, horizon=12))
    fitted = foresay.fit_gate(
        save(with_gaps(calibrated(200, horizon=12))), out, keep_successes=0.9, window=window
    )
    gate = Gate.load(out)
    assert gate == fitted and json.loads(out.read_text())["format"] == 2
    assert gate.passes(None, 1) and not gate.passes(0.0, 1) and gate.passes(0.0, 5) == (window == "early")

    rules = foresay.apply_gate(gate, save(steps, "test.csv")).savings.rules
    logprob = Gate(gate.early_stop.logprob_threshold, score="logprob")
    for name, expected in (("gate", live(gate, steps)), ("logprob", live(logprob, steps, "score_logprob"))):
        assert (rules[name].saved.value, rules[name].successes_kept.value) == pytest.approx(expected)
    cut = steps.filter(pl.col("step") >= gate.early_stop.step_limit)
    successes = steps.filter(step=0, success=1).height
    assert rules["step_limit"].saved.value == pytest.approx(cut["tokens"].sum() / steps["tokens"].sum())
    lost = cut.filter(step=gate.early_stop.step_limit, success=1).height
    assert rules["step_limit"].successes_kept.value == pytest.approx(1 - lost / successes)


def test_the_commands_say_what_was_counted_and_whether_it_pays(save, cli, tmp_path):
    def printed(*arguments):
        return " ".join(cli("gate", *arguments).split())

    out, test = tmp_path / "gate.json", calibrated(150, seed=1)
    assert "at least 90% of the episodes" in printed(
        "fit", save(calibrated(200)), "--out", out, "--keep-successes", 0.9
    )
    for command in ("apply", "audit"):
        text = printed(command, out, save(test, "test.csv"))
        assert "tokens saved" in text and "-step limit" in text and "logprob" in text and "So it pays" in text
    bare = json.loads(
        cli("gate", "apply", out, save(test.drop("tokens", "score_logprob"), "bare.csv"), "--json")
    )
    assert bare["savings"]["unit"] == "steps"
    assert "no score 'logprob'" in bare["savings"]["rules"]["logprob"]["saved"]["reason"]


def test_a_blind_score_does_not_pay_and_an_audit_sees_a_broken_promise(save):
    blind = {"task_skill": 0, "drift": 0}
    gate = foresay.fit_gate(save(simulate(300, **blind)), keep_successes=0.9)
    steps = simulate(300, seed=1, **blind)
    audit = foresay.audit_gate(gate, save(steps, "same.csv"))
    assert not audit.promise_broken and "So it pays" not in audit.savings.text
    assert foresay.audit_gate(
        gate, save(steps.with_columns(pl.col("confidence") / 3), "low.csv")
    ).promise_broken


def test_unknown_outcomes_count_against_the_promise(save, tmp_path):
    steps, path = simulate(300), tmp_path / "lost.jsonl"
    whole = foresay.fit_gate(save(steps), keep_successes=0.9)
    lost = save_with_losses(
        path, steps, lambda episode: not episode.success and int(episode.task_id) % 4 == 0
    )
    gate = foresay.fit_gate(path, keep_successes=0.9)
    assert gate.stops_nothing and not whole.stops_nothing and gate.passes(0.0, 3)
    assert gate.shortfall.tasks_needed is None and gate.shortfall.certifiable < 0.8
    successes = steps.filter(step=0, success=1).height
    kept = foresay.apply_gate(replace(gate, tasks=()), path).savings.rules["gate"].successes_kept
    assert kept.value == pytest.approx(successes / (successes + lost))
    assert foresay.fit_gate(
        save(steps.filter(pl.col("step") != 1), "gaps.csv"), keep_successes=0.9
    ).stops_nothing


def test_episodes_that_a_live_gate_stopped_show_no_savings(save):
    gate = Gate((0.3,), early_stop=AIM)
    audit = foresay.audit_gate(gate, save(simulate(30).with_columns(withheld=pl.col("attempt") == 0)))
    assert audit.savings.rules["gate"].saved.value is None and not audit.promise_broken


@pytest.mark.parametrize(("option", "asked", "tasks"), [("max_risk", 0.1, 60), ("keep_successes", 0.9, 30)])
def test_an_uncertified_fit_names_a_promise_that_holds_and_enough_tasks(
    save, cli, tmp_path, option, asked, tasks
):
    def is_certified(steps, promise):
        return foresay.fit_gate(save(steps), **{option: promise}).shortfall is None

    out, steps, flag = (
        tmp_path / "gate.json",
        simulate(tasks, foresight=0.05),
        f"--{option.replace('_', '-')}",
    )
    printed = " ".join(cli("gate", "fit", save(steps), "--out", out, flag, asked).split())
    shortfall = Gate.load(out).shortfall
    assert (
        f"{flag} {shortfall.certifiable:g}" in printed and f"about {shortfall.tasks_needed} tasks" in printed
    )
    one_stricter = shortfall.certifiable + (0.01 if option == "keep_successes" else -0.01)
    assert is_certified(steps, shortfall.certifiable) and not is_certified(steps, one_stricter)
    fresh = [simulate(shortfall.tasks_needed, seed=seed, foresight=0.05) for seed in range(1, 11)]
    assert sum(is_certified(each, asked) for each in fresh) >= 6
    assert sum(is_certified(each.head(len(each) // 4), asked) for each in fresh) <= 5


def test_more_tasks_are_not_advised_when_the_best_episodes_fail_too_often():
    episodes = by_episode(simulate(300, task_skill=0, drift=0, noise=0))
    assert lowest_certified(*episodes, Guarantee(0.1)) is None
    assert risk_shortfall(*episodes, Guarantee(0.1)).tasks_needed is None


def test_single_steps_leave_nothing_to_save(save):
    gate = foresay.fit_gate(save(simulate(200).filter(step=0)), keep_successes=0.9)
    assert gate.stops_nothing and gate.shortfall is None and gate.promise() == "This gate stops nothing."


@pytest.mark.parametrize(
    ("change", "options", "cause"),
    [
        ({}, {"keep_successes": 90}, "between 0 and 1"),
        ({}, {"keep_successes": 0.9, "max_risk": 0.1}, "Leave out --max-risk"),
        ({"confidence": None}, {"keep_successes": 0.9}, "readable score"),
    ],
)
def test_bad_input_is_refused(save, change, options, cause):
    with pytest.raises(InputError, match=cause):
        foresay.fit_gate(save(simulate(5).with_columns(**change)), **options)
