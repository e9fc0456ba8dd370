"""The served policy against transformers' own forward pass."""

import numpy as np
import pytest
import torch

from foresay.common.ranks import Ranks
from foresay.config.settings import Settings
from foresay.policy.exchange import Request
from foresay.policy.loading import precision, trainable
from foresay.policy.scoring import score
from foresay.rl.advantages import Sample
from foresay.rl.learner import Learner
from tests import tiny
from tests.policy import families

SCRIPTS = [
    ["You are in room 1.", "A key.", "Dark. " * 30, "A box."],
    ["You are in room 1.", "A key.", "Light."],
    ["You are in room 1.", "No key, and a much longer observation than the others have."],
    ["Elsewhere. " * 9],
]


def turns_of(policy, scripts=SCRIPTS, **options):
    return [answer.turn for script in tiny.converse(policy, scripts, **options) for answer in script]


def sampled(turns):
    return torch.tensor([choice.logprob for turn in turns for choice in turn.choices])


def assert_close(actual, expected):
    torch.testing.assert_close(actual.cpu(), expected.cpu(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_a_row_is_the_same_alone_beside_longer_rows_and_in_small_passes(family):
    [alone] = tiny.converse(tiny.policy(family), SCRIPTS[1:2])
    for batch_tokens in (4096, 1):
        together = tiny.converse(
            tiny.policy(family, batch_tokens=batch_tokens), SCRIPTS[1::-1] + SCRIPTS[2:]
        )[0]
        assert [answer.step for answer in together] == [answer.step for answer in alone]
        assert_close(
            sampled([answer.turn for answer in together]), sampled([answer.turn for answer in alone])
        )


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_new_weights_are_not_mixed_with_an_old_cache(family):
    """A conversation goes on, with the handle that it had, after the learner has changed the weights."""
    policy = tiny.policy(family)
    settings = Settings.model_validate({"model": {"name": family}, "train": {"learning_rate": 0.05}})
    learner = Learner(policy, settings, Ranks())
    [[first]] = tiny.converse(policy, [SCRIPTS[0][:1]])
    count = len(first.turn.choices)
    learner.update([Sample(first.turn, (1.0,) * count, ((),) * count)], 1, 0)

    request = Request(first.context, "A key.", tiny.ACTIONS, 8, np.random.default_rng(0))
    [(_, second)] = policy.answer([request])
    reference = tiny.tuned_model(family)
    old_weights = tiny.plain_logprobs(reference, second.turn)
    reference.load_state_dict(policy.model.state_dict())
    new_weights = tiny.plain_logprobs(reference, second.turn)
    assert (new_weights - old_weights).abs().max() > 0.01
    assert_close(sampled([second.turn]), new_weights)


@pytest.mark.parametrize("longest_kept", [2048, 100])
def test_bfloat16_on_a_cpu_is_as_near_to_float32_as_the_models_own_pass_is(monkeypatch, longest_kept):
    monkeypatch.setattr("foresay.policy.engine.attention._BAND", 64)
    monkeypatch.setattr("foresay.policy.engine.attention._LONGEST_KEPT", longest_kept)
    tokens = np.random.default_rng(0).integers(2, 300, (2, 150))

    def states_and_gradient(dtype, packed):
        model = families.tuned_model("llama", dtype)
        if packed:
            states = families.policy(model).network.forward_train(list(tokens), [np.arange(150)] * 2)
        else:
            with precision(model):
                states = model.get_base_model().model(torch.tensor(tokens))[0].flatten(0, 1)
        (states.float() @ torch.linspace(-1, 1, states.shape[1])).square().sum().backward()
        return states.float(), torch.cat([weight.grad.flatten() for weight in trainable(model).values()])

    passes = (torch.float32, False), (torch.bfloat16, False), (torch.bfloat16, True)
    for exact, plain, ours in zip(*(states_and_gradient(*each) for each in passes), strict=True):
        assert (ours - exact).norm() < 1.5 * (plain - exact).norm() < 0.05 * exact.norm()


def count_tokens(module):
    counts = []
    module.register_forward_pre_hook(lambda _, inputs: counts.append(inputs[0].shape[1]))
    return counts


def test_each_token_is_read_once_and_a_shared_one_once_for_all():
    policy = tiny.policy()
    read = count_tokens(policy.base.get_input_embeddings())
    turns = turns_of(policy, [SCRIPTS[0]] * 4 + SCRIPTS)
    sequences = [turn.prompt + turn.reply[: turn.choices[-1].index] for turn in turns]
    prefixes = {sequence[: end + 1] for sequence in sequences for end in range(len(sequence))}
    assert sum(read) == len(prefixes)
    read.clear()
    score(policy.network, turns, 1.0)
    assert read == [len(prefixes)]


def test_an_update_skips_the_layers_below_the_adapter_only_while_it_has_their_output():
    policy = tiny.policy(lora_layers=1)
    turns = turns_of(policy)
    lowest = count_tokens(policy.network.layers[0].mlp)
    reused = score(policy.network, turns, 1.0).logprobs
    assert not lowest
    policy.network.cache.invalidate()
    assert_close(score(policy.network, turns, 1.0).logprobs, reused)
    assert lowest


def test_the_cache_reuses_the_room_of_finished_episodes_and_keeps_live_ones_whole():
    policy = tiny.policy()
    [[kept]] = tiny.converse(policy, [["Remember me."]])
    capacities = []
    for round_number in range(12):
        tiny.converse(policy, [[f"{round_number}{n} " + "Dark. " * 40] for n in range(4)])
        capacities.append(policy.network.cache.capacity)
    assert capacities[-1] == capacities[3]
    tokens = np.array(kept.context.tokens)
    with torch.inference_mode():
        states = [policy.network.forward_cached([tokens], [kv])[0] for kv in (kept.context.kv, None)]
    assert_close(*states)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_logits_are_made_only_where_a_token_was_chosen(family):
    policy = tiny.policy(family, constrained=False, reply_tokens=3)
    policy.base.resize_token_embeddings(150_000, mean_resizing=False)
    with torch.profiler.profile(profile_memory=True) as profile:
        turns = turns_of(policy, [[f"{n} " + "Dark. " * 60] for n in range(4)])
        score(policy.network, turns, 1.0).logprobs.sum().backward()
    every_position = sum(len(turn.prompt) for turn in turns) * 150_000 * 4
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) < every_position / 20


def test_long_free_replies_are_scored_in_pieces_with_the_same_gradient(monkeypatch):
    def gradient():
        policy = tiny.policy(constrained=False, reply_tokens=8)
        score(policy.network, turns_of(policy), 1.0).logprobs.sum().backward()
        return torch.cat([weight.grad.flatten() for weight in trainable(policy.model).values()])

    whole = gradient()
    monkeypatch.setattr("foresay.policy.scoring._FREE_ROWS", 7)
    assert_close(gradient(), whole)
