"""Every family on the fast path, against transformers' own forward pass."""

import re
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import pytest
import torch
from peft.tuners.lora import Linear

from foresay.policy.engine import trial
from foresay.policy.engine.architecture import TESTED_FAMILIES
from foresay.policy.engine.branches import PlainBranches
from foresay.policy.engine.network import PlainNetwork
from foresay.policy.engine.packed import PackedNetwork, is_packable
from foresay.policy.loading import adapt, base_of, decoder_layers, trainable
from foresay.policy.scoring import score
from foresay.policy.settings import ModelSettings
from tests import tiny
from tests.policy import families
from tests.policy.test_exactness import SCRIPTS, assert_close, count_tokens, sampled, turns_of

PACKED = [family for family in families.EVERY if family not in families.UNPACKABLE]
HYBRIDS = ["lfm2", "qwen3_5_text", "granitemoehybrid"]
# With LoRA on the top layer and checkpointing: a family for each kind of layer that is skipped or run again.
TOP_LAYER = ["llama", "gpt2", "gemma3_text", "gemma4_text", "gpt_oss", "phi3", "lfm2", "qwen3_next"]


def last_logprob(model, turn, choice, temperature):
    logits = model(torch.tensor([turn.prompt + turn.reply[: choice.index]])).logits[0, -1]
    options = list(choice.options or range(len(logits)))
    scaled = logits[options] / (1.0 if choice.role == "number" else temperature)
    return scaled.log_softmax(0)[options.index(turn.token_of(choice))]


def plain_logprobs(model, turns, temperature=1.0):
    """LongRoPE's frequencies depend on the length, so there each choice gets a pass that ends at it."""
    if model.config.model_type == "phi3":
        return torch.stack([last_logprob(model, t, c, temperature) for t in turns for c in t.choices])
    return torch.cat([tiny.plain_logprobs(model, turn, temperature) for turn in turns])


def test_every_family_that_skips_the_trial_is_tested():
    assert set(families.TESTED) == TESTED_FAMILIES


@pytest.mark.parametrize(
    "family, lora_layers",
    [*((family, None) for family in families.EVERY), *((family, 1) for family in TOP_LAYER)],
)
def test_logprobs_and_gradients_equal_a_plain_forward_pass(family, lora_layers):
    model, reference = (families.tuned_model(family, lora_layers=lora_layers) for _ in range(2))
    policy = families.policy(model, temperature=0.6, reasoning_tokens=3)
    turns = turns_of(policy, SCRIPTS if lora_layers is None else SCRIPTS[1:3])
    assert type(policy.network) is (PackedNetwork if family in PACKED else PlainNetwork)
    assert policy.network.description.startswith(policy.base.config.model_type)
    if lora_layers:
        policy.network.enable_checkpointing()

    expected = plain_logprobs(reference, turns, 0.6)
    trained = score(policy.network, turns, 0.6).logprobs
    assert_close(sampled(turns), expected)
    assert_close(trained, expected)
    expected.mean().backward()
    trained.mean().backward()
    for ours, theirs in zip(trainable(model).values(), trainable(reference).values(), strict=True):
        assert theirs.grad.any()
        assert_close(ours.grad, theirs.grad)


class SideAdapter:
    """A LoRA made of forward hooks on the top two layers, as the confidence adapter is."""

    def __init__(self, model):
        layers = decoder_layers(base_of(model))[1]
        self.lowest, generator = len(layers) - 2, torch.Generator().manual_seed(2)
        self.linears = [module for module in layers[self.lowest :].modules() if isinstance(module, Linear)]
        self.weights = [
            (0.05 * torch.randn(each.in_features, each.out_features, generator=generator))
            .to(model.device)
            .requires_grad_()
            for each in self.linears
        ]

    @contextmanager
    def activate(self, mask):
        def add(weight, _, inputs, output):
            change = inputs[0] @ weight
            return output + (change if mask is None else change * mask.reshape(*change.shape[:-1], 1))

        with ExitStack() as hooks:
            for linear, weight in zip(self.linears, self.weights, strict=True):
                hooks.enter_context(linear.register_forward_hook(partial(add, weight)))
            yield

    def states_and_gradients(self, branches):
        found, gradients = [], []
        for _, states in branches.states(self.activate):
            loss = (states * torch.linspace(-1, 1, states.shape[-1], device=states.device)).sum()
            gradients.append(torch.cat([each.flatten() for each in torch.autograd.grad(loss, self.weights)]))
            found.append(states.detach())
        return torch.cat(found), sum(gradients)


@pytest.mark.parametrize("family, width", [*((family, 3) for family in PACKED), *((f, 1) for f in HYBRIDS)])
def test_side_branches_equal_a_plain_pass_with_a_masked_adapter_and_read_only_their_own_tokens(family, width):
    model, reference = families.tuned_model(family), families.tuned_model(family)
    network, adapter = families.policy(model).network, SideAdapter(model)
    rng = np.random.default_rng(0)
    first, other = rng.integers(2, 300, (2, 70))
    second = np.concatenate([first[:25], other[25:]])
    contexts = [first[:9], first[:30], first[:63], first, second[:30], second[:40], first[:30], other[:1]]
    tokens = np.tile(rng.integers(2, 300, width), (len(contexts), 1))
    plain = PlainBranches(base_of(reference), contexts, tokens, budget=1)
    expected = SideAdapter(reference).states_and_gradients(plain)

    _, handles = network.side_branches(contexts, [None] * len(contexts), tokens, adapter.lowest)
    read = count_tokens(network.base.get_input_embeddings())
    branches, handles = network.side_branches(contexts, handles, tokens, adapter.lowest)
    torch.testing.assert_close(adapter.states_and_gradients(branches), expected, atol=1e-3, rtol=1e-4)
    assert read == [(len(contexts) - 1) * width]  # Two of the contexts are the same.

    once, _ = network.side_branches(contexts, handles, tokens, adapter.lowest, once=True)
    assert_close(next(once.states(adapter.activate))[1], expected[0])
    assert read == [(len(contexts) - 1) * width] * 2 and once.nbytes == 0

    # An episode's last handle serves all its steps.
    last = [handles[3]] * 4 + [handles[5]] * 2 + handles[6:]
    later, _ = network.side_branches(contexts, last, tokens, adapter.lowest)
    torch.testing.assert_close(adapter.states_and_gradients(later), expected, atol=1e-3, rtol=1e-4)
    network.cache.clear()
    torch.testing.assert_close(adapter.states_and_gradients(branches), expected, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("family", [*HYBRIDS, *families.UNPACKABLE])
@pytest.mark.parametrize("seed", range(3))
def test_a_cache_is_exact_however_conversations_fork_go_back_and_share_passes(family, seed):
    model, reference = families.tuned_model(family), base_of(families.tuned_model(family))
    network, rng = (
        families.policy(model, batch_tokens=[4096, 8, 1][seed]).network,
        np.random.default_rng(seed),
    )
    held = [(np.array([5]), None)]
    for _ in range(8):
        parents = [held[index] for index in rng.integers(len(held), size=4)]
        sequences = [
            np.concatenate([tokens[: max(1, len(tokens) - rng.choice([0, 0, 3]))], rng.integers(5, 7, rng.integers(6))])
            for tokens, _ in parents
        ]  # fmt: skip
        with torch.inference_mode():
            states, handles = network.forward_cached(sequences, [kv for _, kv in parents])
            trained = network.forward_train(sequences, [np.array([len(each) - 1]) for each in sequences])
            expected = [
                reference(torch.tensor(each)[None], use_cache=False).logits[0, -1] for each in sequences
            ]
        assert_close(network.head(states, None), torch.stack(expected))
        assert_close(trained, states)
        held = held[-2:] + list(zip(sequences, handles, strict=True))


def test_a_hybrid_reads_no_more_than_attention_does_when_the_template_rewrites_history():
    script = [f"Room {number}. " + "Dark. " * 5 for number in range(8)]
    model = families.tuned_model("qwen3_5_text")
    policy = families.policy(model, tiny.DROPS_REASONING, reasoning_tokens=3)
    read, scanned = count_tokens(policy.base.get_input_embeddings()), []
    policy.network.layers[0].linear_attn.out_proj.register_forward_pre_hook(
        lambda _, inputs: scanned.append(inputs[0].shape[:2].numel())
    )
    turns = turns_of(policy, [script])
    sequences = [turn.prompt + turn.reply[: turn.choices[-1].index] for turn in turns]
    assert sequences[1][: len(sequences[0])] != sequences[0]
    prefixes = {sequence[: end + 1] for sequence in sequences for end in range(len(sequence))}
    assert sum(read) == len(prefixes) < sum(scanned) < 2 * len(prefixes)
    assert policy.network.cache.snapshots.capacity <= 8
    scanned.clear()
    assert_close(score(policy.network, turns, 1.0).logprobs, sampled(turns))
    assert sum(scanned) < 1.5 * len(prefixes)


def test_a_model_that_cannot_be_packed_still_reads_each_token_once():
    policy = families.policy(families.tuned_model("bloom"), reasoning_tokens=3)
    assert "KV cache" in policy.network.description
    read = count_tokens(policy.base.get_input_embeddings())
    last = turns_of(policy, SCRIPTS[:1])[-1]
    assert sum(read) == len(last.prompt) + last.choices[-1].index


def test_a_model_whose_own_cache_is_wrong_reads_whole_episodes(caplog):
    base = families.base_model("bloom")
    base.transformer.h[1].mlp.register_forward_hook(lambda _, __, output: output.cumsum(1))
    policy = families.policy(base)
    assert "no KV cache" in policy.network.description and "own KV cache can't be used" in caplog.text
    turns = turns_of(policy, SCRIPTS[1:2])
    assert_close(sampled(turns), plain_logprobs(base, turns))


def test_a_model_whose_tokens_meet_outside_attention_fails_the_trial_and_is_left_as_it_was(caplog):
    base = families.base_model("cohere")
    base.model.layers[1].mlp.register_forward_hook(lambda _, __, output: output.cumsum(1))
    tokens = torch.arange(2, 12)[None]
    before = base(tokens).logits
    assert not is_packable(base)
    assert "can't take the fast path: in a training pass" in caplog.text
    assert torch.equal(base(tokens).logits, before)


@pytest.mark.parametrize("family", families.TRIED)
def test_rounding_to_bfloat16_does_not_fail_the_trial(family):
    assert is_packable(families.base_model(family, torch.bfloat16))


def test_a_mixer_that_ignores_its_saved_state_fails_the_trial_however_small_the_error(monkeypatch, caplog):
    monkeypatch.setitem(trial._TOLERANCE, torch.float32, 10.0)
    assert not is_packable(families.base_model("jamba"))
    assert "can't go on from a saved state" in caplog.text


@pytest.mark.parametrize("lora_layers", [None, 1])
def test_lora_on_a_mixture_of_experts_keeps_to_its_layers_however_often_it_is_saved(tmp_path, lora_layers):
    model = families.tuned_model("qwen3_next", lora_layers=lora_layers)
    names = set(trainable(model))
    assert {name.split(".")[4] for name in names} == ({"2"} if lora_layers else {"0", "1", "2"})
    assert any("shared_expert.up_proj" in name for name in names)
    assert not any(".experts." in name for name in names)
    for _ in range(2):
        model.save_pretrained(tmp_path)
        model = adapt(families.base_model("qwen3_next"), ModelSettings(name="", adapter=str(tmp_path)))
        assert set(trainable(model)) == names


@pytest.mark.parametrize("family", ["lfm2", "phi3"])
def test_a_second_policy_can_take_over_the_same_model(family):
    model = families.tuned_model(family)
    first, second = (sampled(turns_of(families.policy(model), SCRIPTS[2:3])) for _ in range(2))
    assert_close(first, second)


def test_long_rows_with_sinks_attend_in_pieces_with_the_same_gradient(monkeypatch):
    def gradient():
        policy = families.policy(families.base_model("gpt_oss"))
        score(policy.network, turns_of(policy, SCRIPTS[1:3]), 1.0).logprobs.sum().backward()
        return torch.cat([weight.grad.flatten() for weight in policy.network.layers.parameters()])

    whole = gradient()
    monkeypatch.setattr("foresay.policy.engine.attention._EXPLICIT_SCORES", 2**12)
    assert_close(gradient(), whole)


@pytest.mark.parametrize(
    "family, said",
    [
        ("llama", "llama in float32 on cpu: packed passes with a shared KV cache.$"),
        ("qwen3_5_text", "2 recurrent layers"),
        ("qwen3_moe", "LoRA does not reach the routed experts"),
        ("bloom", "its own forward pass and KV cache"),
    ],
)
def test_the_description_names_the_path_and_what_lora_misses(family, said):
    assert re.search(said, families.policy(families.tuned_model(family)).network.description)
