import numpy as np
import pytest

from foresay.gate.gate import Guarantee
from foresay.gate.risk import fewest_tasks, lowest_certified
from tests.evaluation.simulate import by_episode, fitted_gates, simulate

GUARANTEE = Guarantee(max_risk=0.2, delta=0.1)


@pytest.mark.parametrize("agent", [{}, {"alike": True, "attempts": 12}], ids=["independent", "alike"])
def test_the_promise_is_broken_no_more_often_than_delta(agent):
    risk, coverage = fitted_gates(GUARANTEE, trials=200, tasks=200, **agent)
    assert (risk > GUARANTEE.max_risk).mean() <= GUARANTEE.delta
    assert coverage.mean() > 0.5  # refusing everything would keep the promise too


def test_most_of_the_best_coverage_is_kept():
    _, coverage = fitted_gates(GUARANTEE, trials=50, tasks=600)
    assert coverage.mean() >= 0.8


def test_a_blind_score_just_over_the_risk_is_rarely_certified():
    random = np.random.default_rng(0)
    trials = [(random.random(500), random.random(500) > 0.201, np.arange(500)) for _ in range(500)]
    assert np.mean([lowest_certified(*trial, GUARANTEE) is not None for trial in trials]) <= GUARANTEE.delta


def test_repeating_attempts_adds_no_evidence():
    episodes = by_episode(simulate(200, attempts=1))
    repeated = (np.repeat(column, 16) for column in episodes)
    assert lowest_certified(*repeated, GUARANTEE) == lowest_certified(*episodes, GUARANTEE) is not None


@pytest.mark.parametrize("guarantee", [GUARANTEE, Guarantee(0.05), Guarantee(0.1, delta=0.01)])
def test_a_flawless_agent_is_certified_from_the_stated_number_of_tasks(guarantee):
    def certified(tasks):
        return lowest_certified(np.ones(tasks), np.ones(tasks, bool), np.arange(tasks), guarantee)

    assert certified(fewest_tasks(guarantee) - 1) is None
    assert certified(fewest_tasks(guarantee)) == 1
