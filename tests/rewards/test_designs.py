import pytest
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from foresay.common.errors import InputError
from foresay.rewards.check import check_design
from foresay.rewards.designs import DESIGNS, Design, Peers
from foresay.rewards.for_trl import calibration_reward
from tests import tiny


def absolute_error(confidence, success):
    return -abs(confidence - success)


FIVEFOLD_BRIER = Design(lambda confidence, success, _: -5 * (confidence - success) ** 2)


def test_only_the_proper_designs_pay_best_for_the_true_chance():
    honest = {name for name in DESIGNS if check_design(name).worst_gap == 0}
    assert honest == {
        "brier",
        "log",
        "spherical",
        "conftuner",
        "paper-no-bonus",
        "rlcr",
        "rlcr-third",
        "margin",
    }


def test_the_papers_spread_bonus_pulls_the_best_report_towards_a_half():
    for chance, report in check_design("paper").best_reports.items():
        assert report == pytest.approx((chance + 0.2) / 1.4, abs=0.005)


@pytest.mark.parametrize(
    ("name", "won", "lost"),
    [
        ("paper", 0.96 + 0.064, 0.36 + 0.064),
        ("paper-dispersion", 0.96 + 0.036, 0.36 + 0.036),
        ("paper-l1", 0.8 + 0.064, 0.2 + 0.064),
        ("paper-decision", 0.97629 + 0.064, 0.02371 + 0.064),
        ("paper-ranking", 0.98201 + 0.064, 0.11920 + 0.064),
        ("paper-balanced", 0.96 * 2 + 0.064, 0.36 / 1.5 + 0.064),
        ("rlcr-third", -0.04 / 3, -0.64 / 3),
        ("margin", 0.48, -0.32),
    ],
)
def test_rewards_for_saying_80(name, won, lost):
    peers = Peers(success=0.25, confidence=0.5, of_successes=0.6, of_failures=0.4)
    assert [DESIGNS[name].reward(0.8, y, peers) for y in (True, False)] == pytest.approx(
        [won, lost], abs=1e-5
    )


def test_a_users_design_is_checked_too_and_failing_pays_only_if_its_reward_reaches_the_actions():
    exact, sampled = check_design(f"{__name__}:absolute_error"), check_design(f"{__name__}:FIVEFOLD_BRIER")
    assert (list(exact.best_reports.values())[:2], exact.gain_from_failing) == ([0, 0], 0)
    assert (sampled.worst_gap, sampled.gain_from_failing) == (0, 4)
    with pytest.raises(InputError, match="Name a function of"):
        check_design("math:sqrt")


def test_an_unreadable_confidence_never_beats_a_readable_one_in_trl():
    reward = calibration_reward(lambda action, answer, **_: action == answer)
    replies = [
        "<action>4</action><conf>80</conf>",
        "<action>5</action><conf>100</conf>",
        "<action>5</action>",
    ]
    assert reward(replies, answer=["4"] * 3, trainer_state=None) == pytest.approx([0.96, 0, 0])


def test_a_scoring_rule_rewards_completions_in_trls_own_trainer(tmp_path, monkeypatch):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    words = tiny.tokenizer()
    replies = [words.encode(f"<action>wait</action><conf>{percent}</conf><|end|>") for percent in (90, 50)]

    def scripted(prompts, trainer):
        return {"prompt_ids": [words.encode("Room.")] * 2, "completion_ids": replies, "logprobs": None}

    config = GRPOConfig(
        tmp_path,
        max_steps=1,
        num_generations=2,
        per_device_train_batch_size=2,
        use_cpu=True,
        bf16=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    data = Dataset.from_list([{"prompt": [{"role": "user", "content": "Room."}], "answer": "wait"}])
    reward = calibration_reward(lambda action, answer, **_: action == answer)
    trainer = GRPOTrainer(
        tiny.base_model(), reward, config, data, processing_class=words, rollout_func=scripted
    )
    trainer.train()
    assert trainer.state.log_history[0]["rewards/brier/mean"] == pytest.approx((0.99 + 0.75) / 2)
    assert trainer.state.log_history[0]["grad_norm"] > 0
