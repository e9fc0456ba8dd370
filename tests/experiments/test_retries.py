import pytest

from foresay.episodes.records import Episode, Step
from foresay.evaluation.resampling import Draws
from foresay.experiments.ablation.retries import retry_gain


def gain(of_a_win, of_a_loss, tokens=(1,)):
    """One task with a win and a loss of four steps each."""
    episodes = [
        Episode("t", int(won), won, (Step("", "", confidence, tokens=tokens),) * 4)
        for won, confidence in ((True, of_a_win), (False, of_a_loss))
    ]
    return retry_gain(episodes, ["t"], Draws.whole(1), stop_below=0.3)


def test_stopping_a_lost_attempt_at_once_solves_more_for_the_tokens():
    # It always wins, for 4.5 tokens. Blind, 4 tokens win half of the time and 6 always.
    assert gain(0.9, 0.1) == pytest.approx([1 - 0.625])


def test_a_confidence_that_never_stops_gains_nothing_and_a_misleading_one_loses():
    assert gain(0.9, 0.9) == pytest.approx([0])
    assert gain(0.1, 0.9) == pytest.approx([0.5 - 1])


def test_episodes_without_tokens_have_no_such_figure():
    assert "tokens" in gain(0.9, 0.1, tokens=())
