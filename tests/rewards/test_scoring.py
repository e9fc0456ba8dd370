import pytest

from foresay.rewards.scoring import RULES

NUMBERS = [percent / 100 for percent in range(101)]


@pytest.mark.parametrize("rule", RULES.values())
@pytest.mark.parametrize("chance", [0.0, 0.01, 0.3, 0.5, 0.85, 0.99, 1.0])
def test_stating_the_true_chance_pays_best(rule, chance):
    assert max(NUMBERS, key=lambda c: chance * rule(c, True) + (1 - chance) * rule(c, False)) == chance


@pytest.mark.parametrize("rule", RULES.values())
def test_scores_run_from_0_for_sure_and_wrong_to_1_for_sure_and_right(rule):
    assert [rule(0.0, True), rule(1.0, False), rule(1.0, True), rule(0.0, False)] == pytest.approx(
        [0, 0, 1, 1]
    )
