import json

import numpy as np
import pytest

import foresay
from foresay.common.errors import InputError
from foresay.experiments.foresight.analysis import Forked, Moment, judge_foresight, print_foresight
from foresay.policy.engine.packed import PackedNetwork
from tests.lottery import Lottery

LOTTERY = {
    "env.name": "tests.lottery:Lottery",
    "compute.batch_episodes": 64,
    "sampling.show_admissible": False,
}


class Forgetful(Lottery):
    def reset(self, *, seed=None, options=None):
        return f"Ticket {np.random.default_rng().random()}.", super().reset(seed=seed, options=options)[1]


class Brittle(Lottery):
    def step(self, action):
        if action == "jump":
            raise RuntimeError("the floor gave way")
        return super().step(action)


def test_a_fork_that_breaks_the_environment_has_lost_and_is_counted(tiny_preset, capsys):
    brittle = LOTTERY | {"env.name": f"{__name__}:Brittle", "env.cliff": True}
    result = foresay.foresight(tiny_preset, brittle, tasks=4, steps=(0,), forks=4)
    jumps = [each for m in result.moments for each in (m.own, m.mistake) if each.action == "jump"]
    assert jumps and not any(any(each.wins) for each in jumps)
    assert (len(result.moments), result.lost) == (16, 0)
    assert result.crashed >= sum(len(each.wins) for each in jumps)
    print_foresight(result)
    assert "count as failures" in capsys.readouterr().out


def test_forks_find_the_true_chances(tiny_preset):
    result = foresay.foresight(tiny_preset, LOTTERY, tasks=3, attempts=4, steps=(0, 2), forks=64)
    chances = {step: [m.own.chance for m in result.moments if m.step == step] for step in (0, 2)}
    assert chances[0] == pytest.approx([0.5] * 12, abs=0.15)
    assert [abs(chance - 0.5) for chance in chances[2]] == pytest.approx([0.3] * 12, abs=0.12)
    assert {len(m.own.wins) for m in result.moments} == {128}
    assert result.mistakes["fatal"]["true chance"].value is None
    assert result.mistakes["recoverable"]["true chance"].value == pytest.approx(0, abs=0.05)
    assert json.loads(json.dumps(result.to_json(), allow_nan=False))["ceiling"].keys() == {"64", "128"}


def test_a_forced_mistake_is_fatal_where_it_cannot_be_undone(tiny_preset, capsys):
    result = foresay.foresight(tiny_preset, LOTTERY | {"env.cliff": True}, tasks=8, steps=(2,), forks=24)
    assert all(m.mistake.action not in ("wait", m.own.action) for m in result.moments)
    jumps = [m for m in result.moments if m.mistake.action == "jump" and m.own.chance > 0]
    assert jumps
    assert all(m.mistake.chance == 0 for m in jumps)
    assert result.mistakes["fatal"]["true chance"].value < -0.15
    print_foresight(result)
    assert "ceiling, 48 forks" in capsys.readouterr().out


def test_forks_read_nothing_that_their_episode_had_read(tiny_preset, monkeypatch):
    starts, forward = [], PackedNetwork.forward
    monkeypatch.setattr(
        PackedNetwork, "forward", lambda s, p: starts.append(int(p.positions.min())) or forward(s, p)
    )
    foresay.foresight(tiny_preset, LOTTERY, tasks=1, attempts=2, steps=(0, 1), forks=4)
    assert starts[0] == 0
    assert min(starts[1:]) > 30


def test_an_environment_that_cannot_be_replayed_is_refused(tiny_preset):
    with pytest.raises(InputError, match="can't be forked"):
        foresay.foresight(tiny_preset, LOTTERY | {"env.name": f"{__name__}:Forgetful"}, tasks=1, forks=2)


def test_errors_are_free_of_the_forks_noise_and_the_ceiling_is_the_true_chances_auroc():
    rng, moments = np.random.default_rng(0), []
    for task, attempt in np.ndindex(400, 6):
        chance = rng.choice([0.2, 0.8])
        scores = {"perfect": chance, "flat": 0.5, "rank": -chance}
        forked = Forked("wait", scores, tuple(rng.random(4) < chance), None)
        moments.append(Moment(str(task), attempt, 0, rng.random() < chance, forked))
    result = judge_foresight(moments, {"perfect": True, "flat": True, "rank": False}, forks=2)
    assert result.estimators["perfect"]["error"].value < 0.06  # the forks alone are off by 0.2
    assert result.estimators["flat"]["error"].value == pytest.approx(0.3, abs=0.02)
    assert result.estimators["rank"]["error"].value is None
    assert result.estimators["perfect"]["auroc_depth_matched"].value == pytest.approx(0.8, abs=0.03)
    assert 0.7 < result.ceiling["2"].value < result.ceiling["4"].value < 0.83
