"""Recording episodes: plainly, under a gate, with signals, and again afterwards."""

from dataclasses import replace

import numpy as np
import pytest

import foresay
from foresay.common.errors import InputError
from foresay.episodes.jsonl import read_episodes
from foresay.episodes.signals import read_signals
from tests import toy

ALL = {"signals": ["logprobs", "hidden", "lens"], "layers": [0, 2]}


def play(source, path, overrides=None, **options):
    foresay.rollout(source, path, overrides, **options)
    return list(read_episodes(path))


def test_a_run_plays_its_own_test_again_and_each_checkpoint_plays_with_its_own_weights(tiny_run, tmp_path):
    def seen(episodes):
        return [(episode.provenance, episode.steps) for episode in episodes]

    tested = seen(read_episodes(tiny_run / "episodes" / "test.jsonl"))
    assert seen(play(tiny_run, tmp_path / "run.jsonl")) == tested
    # The run's agent is a running mean of the weights, so it is none of its checkpoints.
    models = {tested[0][0].model}
    for checkpoint in (tiny_run / "checkpoints" / number for number in ("000003", "000004")):
        model = play(checkpoint, tmp_path / "checkpoint.jsonl", tasks=1)[0].provenance.model
        assert model == foresay.Agent.load(checkpoint).provenance.model
        models.add(model)
    assert len(models) == 3


def test_a_rollout_replaces_only_an_unchanged_rollout_and_takes_its_signals_with_it(tiny_run, tmp_path):
    out = tmp_path / "out.jsonl"
    foresay.rollout(tiny_run, out, tasks=1, signals=["logprobs"])
    assert len(play(tiny_run, out, tasks=2)) == 4
    assert not out.with_suffix(".signals").exists()
    with pytest.raises(InputError, match="is the file that is replayed"):
        foresay.rollout(tiny_run, out, replay=out)

    edited = out.read_text().splitlines()[0]
    out.write_text(edited)
    (tmp_path / "other.signals").mkdir()
    (tmp_path / "other.signals" / "notes.txt").write_text("mine")
    for path in (out, tmp_path / "other.jsonl", tiny_run / "episodes" / "test.jsonl"):
        with pytest.raises(InputError, match="already exists"):
            foresay.rollout(tiny_run, path)
    assert out.read_text() == edited


def test_crashed_episodes_are_failures_that_are_counted_and_shown(tiny_run, tmp_path, cli):
    faulty = ["--set", "env.name=tests.toy:Faulty", "--set", "env.fault=raise"]
    printed = cli("rollout", tiny_run, "--out", tmp_path / "out.jsonl", *faulty)
    assert "8 failed" in printed and "In 8 episodes the environment broke" in printed
    assert "the floor gave way" in printed


def test_signals_computed_afterwards_equal_those_of_the_rollout(tiny_run, tiny_preset, tmp_path):
    live = play(tiny_run, tmp_path / "live.jsonl", **ALL)
    later = play(tiny_run, tmp_path / "later.jsonl", replay=tiny_run / "episodes" / "test.jsonl", **ALL)
    assert [step.reply for e in later for step in e.steps] == [step.reply for e in live for step in e.steps]
    assert not later[0].score_kinds["logprob-mean"].probability
    first, second = read_signals(tmp_path / "live.signals"), read_signals(tmp_path / "later.signals")
    assert [len(steps) for steps in first.values()] == [len(episode.steps) for episode in live]
    for key, steps in first.items():
        for one, other in zip(steps, second[key], strict=True):
            assert (one.lens, one.layers, one.logprobs) == (
                other.lens,
                (0, 2),
                pytest.approx(other.logprobs, abs=1e-5),
            )
            np.testing.assert_allclose(one.hidden, other.hidden, atol=1e-4)
    with pytest.raises(InputError, match="was played with the model"):
        foresay.rollout(tiny_preset, tmp_path / "other.jsonl", replay=tmp_path / "live.jsonl")


@pytest.fixture
def gate(tiny_run):
    return foresay.Gate(1.0, provenance=next(read_episodes(tiny_run / "episodes" / "test.jsonl")).provenance)


def test_a_live_gate_stops_where_a_replay_would_and_before_the_action_runs(
    tiny_run, gate, tmp_path, monkeypatch
):
    free = play(tiny_run, tmp_path / "free.jsonl", tasks=8, signals=["logprobs"])
    median = np.median([step.scores["logprob-sum"] for episode in free for step in episode.steps])
    gate = replace(gate, threshold=median - 1e-4, score="logprob-sum")
    stepped, step = [], toy.Doors.step
    monkeypatch.setattr(toy.Doors, "step", lambda env, action: stepped.append(action) or step(env, action))
    gated = play(tiny_run, tmp_path / "gated.jsonl", tasks=8, gate=gate, signals=["logprobs"])
    for whole, cut in zip(free, gated, strict=True):
        refused = [not gate.passes(step.scores["logprob-sum"]) for step in whole.steps]
        assert cut.withheld == any(refused)
        kept = whole.steps[: refused.index(True) + 1 if any(refused) else None]
        assert [step.reply for step in cut.steps] == [step.reply for step in kept]
    assert {episode.withheld for episode in gated} == {True, False}
    assert len(stepped) == sum(len(episode.steps) - episode.withheld for episode in gated)


def test_retries_keep_to_their_budget_and_say_that_they_are_not_certified(tiny_run, gate, tmp_path):
    result = foresay.rollout(tiny_run, tmp_path / "out.jsonl", attempts=1, gate=gate, retries=2)
    assert sorted(episode.attempt for episode in read_episodes(result.path)) == [0] * 4 + [1] * 4 + [2] * 4
    assert (result.withheld, "not certified" in result.promise) == (12, True)


def test_a_handoff_chooses_the_action_and_the_episode_is_not_the_agents(tiny_run, gate, tmp_path):
    def person(task_id, steps):
        return "left" if "Go left" in steps[-1].observation else "right"

    episodes = play(tiny_run, tmp_path / "out.jsonl", gate=gate, handoff=person, tasks=8)
    assert all(episode.success and episode.withheld for episode in episodes)
    assert any("A person chose" in step.observation for episode in episodes for step in episode.steps)


def test_a_gate_for_another_policy_or_on_its_own_tasks_is_refused(tiny_run, tiny_preset, gate, tmp_path):
    out, seen = tmp_path / "out.jsonl", next(read_episodes(tiny_run / "episodes" / "test.jsonl")).task_id
    for source, overrides, used, message in [
        (tiny_preset, {}, gate, "for the model"),
        (tiny_run, {"sampling.temperature": 0.5}, gate, "for the sampling"),
        (tiny_run, {"env.max_steps": 2}, gate, "for the prompt"),
        (tiny_run, {}, replace(gate, score="probe"), "--estimator"),
        (tiny_run, {}, replace(gate, tasks=(seen,)), "fitted on 1 of these tasks"),
    ]:
        with pytest.raises(InputError, match=message):
            foresay.rollout(source, out, overrides, gate=used)
    assert not out.exists()
