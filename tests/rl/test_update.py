"""Advantages, losses, and the gradient of one update."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import pad
from torch.nn.utils import parameters_to_vector

from foresay.common.ranks import Ranks
from foresay.config.loading import load_settings
from foresay.episodes.records import Episode, Step
from foresay.episodes.turns import Attempt, Group
from foresay.policy.decoding.sampling import IMPOSSIBLE
from foresay.policy.scoring import score
from foresay.rewards.scoring import RULES
from foresay.rl.advantages import AdvantageEstimator, centred, group_samples, returns
from foresay.rl.learner import Learner
from foresay.rl.losses import ScoreLoss, cispo_loss, expected_loss, ppo_loss
from tests import tiny

CONTROL = {"control": "format-only"}


def settings_with(overrides=None):
    """`tiny.policy` writes its own number. test_confidence.py has the tests of the adapter."""
    chosen = {"train.learning_rate": 1e-2, "confidence.adapter": False, **(overrides or {})}
    return load_settings("textworld-1.5b", chosen)


def group_of(policy, outcomes, seed=0):
    """Attempts of uneven length that end as they are told to."""
    scripts = [["Room.", *(f"Hall {n}{turn}." for turn in range(n % 3))] for n in range(len(outcomes))]
    return Group(
        tuple(
            Attempt(
                Episode("task", n, bool(won), tuple(a.step for a in answers)), tuple(a.turn for a in answers)
            )
            for n, (won, answers) in enumerate(
                zip(outcomes, tiny.converse(policy, scripts, seed=seed), strict=True)
            )
        )
    )


def gradient(policy, groups, overrides=None):
    settings = settings_with(overrides)
    learner = Learner(policy, settings, Ranks())
    rows = [row for group in groups for row in group_samples(group, settings)]
    learner.compute_gradients(rows, episodes=sum(len(group.attempts) for group in groups))
    return torch.cat([weight.grad.flatten() for weight in learner.weights.values()])


def update(learner, groups, iteration):
    samples = [sample for group in groups for sample in group_samples(group, learner.settings)]
    return learner.update(samples, sum(len(group.attempts) for group in groups), iteration)


def earnings(rows, role):
    return [
        advantage
        for row in rows
        for choice, advantage in zip(row.turn.choices, row.advantages, strict=True)
        if choice.role == role
    ]


def test_rounding_residue_makes_no_advantage():
    assert centred([0.35] * 8) == [0.0] * 8
    assert centred([0.0] + [0.35] * 7) == pytest.approx([-0.30625] + [0.04375] * 7)


@given(st.lists(st.floats(0, 1), min_size=1, max_size=16))
def test_advantages_sum_to_zero_and_are_no_larger_than_the_rewards(rewards):
    advantages = centred(rewards)
    assert sum(advantages) == pytest.approx(0, abs=1e-9)
    assert max(map(abs, advantages)) <= 1


def test_actions_earn_the_outcome_and_nothing_from_the_confidence():
    group = group_of(tiny.policy(reasoning_tokens=2), [1, 0, 0, 0])
    rows = group_samples(group, settings_with())
    assert set(earnings(rows, "action")) == set(earnings(rows, "reasoning")) == {0.75, -0.25}
    assert set(earnings(rows, "number")) == {0.0}
    assert earnings(group_samples(group, settings_with(CONTROL)), "action") == earnings(rows, "action")


def test_a_tied_group_teaches_confidence_and_in_the_control_nothing():
    group = group_of(tiny.policy(), [1, 1, 1])
    assert {choice.role for row in group_samples(group, settings_with()) for choice in row.turn.choices} == {
        "number"
    }
    assert group_samples(group, settings_with(CONTROL)) == []


def test_free_tags_earn_more_in_a_readable_reply_than_in_an_unreadable_one():
    first, second = group_of(tiny.policy(constrained=False, reply_tokens=2), [0, 0]).attempts
    readable = replace(first.episode, steps=(replace(first.episode.steps[0], confidence=0.99),))
    rows = group_samples(Group((replace(first, episode=readable), second)), settings_with())
    assert earnings(rows[:1], "tag") == pytest.approx([0.2 * 2 / 3] * 2)
    assert earnings(rows[1:], "tag") == pytest.approx([-0.2 / 3] * 4)


@pytest.mark.parametrize("chance", [0.1, 0.5, 0.8])
@pytest.mark.parametrize("rule", RULES.values())
def test_the_best_distribution_over_numbers_peaks_at_the_true_chance(rule, chance):
    numbers = [tenth / 10 for tenth in range(10)]
    payoffs = torch.tensor([[rule(number, won) for number in numbers] for won in (True, False)])
    logits = torch.zeros(10, requires_grad=True)
    optimizer = torch.optim.Adam([logits], lr=0.1)
    for _ in range(400):
        optimizer.zero_grad()
        (
            expected_loss(logits.log_softmax(0), payoffs, entropy=0.05) @ torch.tensor([chance, 1 - chance])
        ).backward()
        optimizer.step()
    assert numbers[logits.argmax()] == chance
    assert logits.softmax(0).max() < 0.6


def test_the_expected_loss_has_the_tempered_optimum_and_ignores_padding():
    payoffs = torch.rand(2, 10, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    chances = torch.tensor([0.3, 0.7], dtype=torch.float64)
    logits = (chances @ payoffs / 0.15).requires_grad_()
    losses = expected_loss(logits.log_softmax(0), payoffs, 0.15)
    assert torch.autograd.grad(losses @ chances, logits)[0].abs().max() < 1e-12
    padded = pad(logits.log_softmax(0), (0, 3), value=IMPOSSIBLE), pad(payoffs, (0, 3))
    torch.testing.assert_close(expected_loss(*padded, 0.15), losses)


@pytest.mark.parametrize("chance", [0.02, 0.3, 0.85])
@pytest.mark.parametrize("rule", RULES.values())
def test_the_adapters_loss_is_least_at_the_true_chance(rule, chance):
    logits, loss = torch.linspace(-9, 9, 3601), ScoreLoss(rule)
    expected = chance * loss(logits, torch.ones_like(logits)) + (1 - chance) * loss(logits, 0 * logits)
    assert logits[expected.argmin()].sigmoid().item() == pytest.approx(chance, abs=0.005)


def test_graded_rewards_are_summed_and_a_crash_earns_no_more_than_the_worst():
    def paid(*rewards, error=""):
        return Episode("task", 0, False, tuple(Step("", "", 0.5, reward=r) for r in rewards), error=error)

    assert returns([paid(0.25, 0.5), paid(-1.0, -2.0), paid(-1.0, error="raised")]) == [0.75, -3, -3]
    assert returns([paid(None), replace(paid(None), success=True)]) == [0, 1]


def test_cispo_caps_a_tokens_weight_and_never_drops_it():
    logprobs = torch.tensor([0.1, 0.5, -0.5], requires_grad=True)
    cispo_loss(logprobs, torch.zeros(3), torch.tensor([1.0, 1.0, -1.0]), clip=0.2)[0].sum().backward()
    assert logprobs.grad.tolist() == pytest.approx([-1.10517, -1.2, 0.60653], abs=1e-4)


def test_the_kl_penalty_spares_a_sampled_number():
    policy = tiny.policy()
    group = group_of(policy, [1, 0])
    learner = Learner(policy, settings := settings_with({"reward.design": "paper", "train.kl": 1.0}), Ranks())
    update(learner, [group], 0)
    tally = learner.compute_gradients(group_samples(group, settings), episodes=2)
    actions = [c for a in group.attempts for turn in a.turns for c in turn.choices if c.role == "action"]
    assert tally["penalised"] == len(actions) < tally["reinforced"]


@pytest.mark.parametrize(("averaging", "shares"), [(1, [0, 0, 1]), (20, [1 / 15, 4 / 15, 10 / 15])])
def test_the_trained_agent_is_a_running_mean_of_the_weights(averaging, shares):
    policy, seen = tiny.policy(), []
    learner = Learner(policy, settings_with({"train.averaging": averaging}), Ranks())
    for seed in range(3):
        update(learner, [group_of(policy, [1, 0, 0], seed)], seed)
        seen.append(parameters_to_vector(learner.weights.values()).detach())
    learner.load_ema()
    expected = torch.tensor(shares).float() @ torch.stack(seen)
    torch.testing.assert_close(parameters_to_vector(learner.weights.values()), expected)


def test_a_token_stops_earning_once_it_has_moved_past_the_clip():
    logprobs = torch.tensor([0.1, 0.5, -0.5, 0.5, 500.0], requires_grad=True)
    loss, clipped = ppo_loss(logprobs, torch.zeros(5), torch.tensor([1.0, 1.0, -1.0, -1.0, 0.0]), clip=0.2)
    loss.sum().backward()
    assert clipped.tolist() == [False, True, True, False, False]
    assert logprobs.grad.tolist() == pytest.approx([-1.10517, 0, 0, 1.64872, 0], abs=1e-4)


@pytest.mark.parametrize(
    "overrides",
    [{"compute.batch_tokens": 1}, {"compute.batch_tokens": 150}, {"compute.gradient_checkpointing": True}],
)
@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_micro_batches_and_checkpointing_leave_the_gradient_as_it_is(family, overrides):
    whole, split = (
        tiny.policy(family),
        tiny.policy(family, batch_tokens=overrides.get("compute.batch_tokens", 4096)),
    )
    group = group_of(whole, [1, 0, 1, 1, 0, 0, 0, 1])
    torch.testing.assert_close(
        gradient(split, [group], overrides), gradient(whole, [group]), atol=1e-6, rtol=1e-4
    )


def with_logprobs(group, change):
    def changed(turn):
        return replace(
            turn, choices=tuple(replace(choice, logprob=change(choice)) for choice in turn.choices)
        )

    return Group(
        tuple(replace(attempt, turns=tuple(map(changed, attempt.turns))) for attempt in group.attempts)
    )


@pytest.mark.parametrize("junk", [float("-inf"), -200.0])
def test_old_logprobs_outside_the_ratio_cannot_reach_the_gradient(junk):
    policy = tiny.policy()
    group = group_of(policy, [1, 0, 0])
    spoilt = with_logprobs(group, lambda choice: junk if choice.role == "number" else choice.logprob)
    torch.testing.assert_close(gradient(policy, [spoilt]), gradient(policy, [group]))


def test_small_gaps_over_a_long_reply_are_logged_and_drop_nothing():
    policy = tiny.policy(reasoning_tokens=100)
    policy.chat.stop_tokens = frozenset()
    group = with_logprobs(group_of(policy, [1, 0]), lambda choice: choice.logprob + 0.012)
    assert len(group.attempts[0].turns[0].choices) > 100
    exact = gradient(policy, [with_logprobs(group, lambda choice: choice.logprob - 0.012)], CONTROL)
    assert exact.norm() > 0.1
    torch.testing.assert_close(
        gradient(policy, [group], CONTROL), exact * np.exp(-0.012), atol=1e-4, rtol=1e-3
    )
    long = replace(group.attempts[0], turns=group.attempts[0].turns[:1])
    [sample] = group_samples(Group((long, replace(group.attempts[1], turns=()))), settings_with(CONTROL))
    learner = Learner(policy, settings_with(CONTROL), Ranks())
    assert learner.compute_gradients([sample], 2)["reinforced"] == len(long.turns[0].choices) - 2 > 100
    metrics = update(learner, [group], 0)
    assert (metrics["logprob_gap"], metrics["clipped"]) == (pytest.approx(0.012, abs=1e-4), 0)


def test_kl_starts_at_zero_from_a_tuned_adapter_and_holds_the_policy_back():
    def divergences(kl):
        policy = tiny.policy(lora_layers=2)
        learner = Learner(policy, settings_with({"train.kl": kl}), Ranks())
        return [update(learner, [group_of(policy, [1, 0, 0, 0], seed)], seed)["kl"] for seed in range(8)]

    loose, tight = divergences(1e-6), divergences(10.0)
    assert loose[0] == pytest.approx(0, abs=1e-8)
    assert 0 < tight[-1] < loose[-1] / 2


def test_later_epochs_are_clipped():
    policy = tiny.policy()
    learner = Learner(policy, settings_with({"train.epochs": 6}), Ranks())
    assert update(learner, [group_of(policy, [1, 0, 0, 1])], 0)["clipped"] > 0


def trained_towards(outcome, kind, design):
    policy = tiny.policy(kind=kind)
    learner = Learner(policy, settings_with({"reward.design": design}), Ranks())
    for seed in range(25):
        update(learner, [group := group_of(policy, [outcome] * 2, seed)], seed)
    return group.attempts[0]


@pytest.mark.parametrize(("kind", "design"), [("split", "conftuner"), ("whole", "conftuner")])
def test_updates_move_a_number_that_the_policy_writes_to_the_outcome(kind, design):
    lost, won = (trained_towards(outcome, kind, design).episode.steps[0] for outcome in (0, 1))
    assert lost.confidence < 0.4 < 0.6 < won.confidence


def test_a_gradient_that_is_not_finite_is_never_applied():
    policy = tiny.policy()
    group = group_of(policy, [1, 0])
    turns = group.attempts[0].turns
    before = score(policy.network, turns, 1.0).logprobs
    learner = Learner(policy, settings_with(), Ranks())
    next(iter(learner.weights.values())).register_hook(lambda gradient: gradient * torch.nan)
    with pytest.raises(FloatingPointError, match="iteration 1 is not finite"):
        update(learner, [group], 0)
    assert torch.equal(score(policy.network, turns, 1.0).logprobs, before)


def test_the_papers_recipe_gives_one_advantage_to_every_token_of_a_reply():
    group = group_of(tiny.policy(), [1, 0])
    steps = [(step.confidence, a.episode.success) for a in group.attempts for step in a.episode.steps]
    rewards = [1 - (c - y) ** 2 + 0.4 * c * (1 - c) + 0.2 for c, y in steps]
    rows = group_samples(group, settings_with({"reward.design": "paper"}))
    for row, reward, (_, won) in zip(rows, rewards, steps, strict=True):
        assert {choice.role for choice in row.turn.choices} == {"action", "number"}
        assert row.advantages == pytest.approx([won - 0.5 + reward - sum(rewards) / 3] * len(row.advantages))
        assert not any(row.option_rewards)
    assert group_samples(group, settings_with({"reward.design": "paper"} | CONTROL)) == group_samples(
        group, settings_with(CONTROL)
    )


def test_rloo_compares_each_attempt_with_the_others_alone():
    rows = group_samples(group_of(tiny.policy(), [1, 0, 0, 0]), settings_with({"train.advantage": "rloo"}))
    assert sorted(set(earnings(rows, "action"))) == pytest.approx([-1 / 3, 1])


def test_ppos_value_head_learns_which_states_win_and_takes_that_from_the_advantage():
    policy = tiny.policy()
    critic = AdvantageEstimator(policy.network, settings_with({"train.advantage": "ppo"}), Ranks())
    groups = [group_of(policy, [1, 0, 0], seed) for seed in range(4)]  # only losses get past the first step
    first, *_, last = (
        [row.advantages[0] for row in critic.compute_advantages(groups)][:6] for _ in range(60)
    )
    assert first == [0.5] + [-0.5] * 5
    assert last == pytest.approx([2 / 3, -1 / 3, 0, -1 / 3, 0, 0], abs=0.1)
