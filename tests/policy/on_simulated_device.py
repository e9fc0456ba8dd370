"""Tests that `test_cuda.py` runs in a process of their own, since the simulator changes torch for good."""

import os
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from foresay.experiments import gpu_check
from foresay.policy.engine.network import PlainNetwork
from foresay.policy.engine.packed import PackedNetwork
from foresay.policy.loading import trainable
from foresay.policy.scoring import score
from foresay.rl.oom import economise_update, within_memory
from tests import tiny
from tests.policy import families, simulated
from tests.policy.test_exactness import assert_close, sampled, turns_of
from tests.policy.test_families import SideAdapter, plain_logprobs

SIMULATOR = simulated.load_simulator(os.environ["FORESAY_SIMULATOR"])
STATS = SIMULATOR.STATS
SCRIPTS = [["You are in room 1.", "A key."], ["You are in room 1.", "Dark. " * 9]]


def gradient(model):
    return torch.cat([weight.grad.cpu().flatten() for weight in trainable(model).values()])


def read(network, sequences, handles=None):
    with torch.inference_mode():
        return network.forward_cached(sequences, handles or [None] * len(sequences))


@pytest.mark.parametrize(
    "family, flash",
    [("qwen2", None), ("qwen2", 2), ("gemma3_text", 3), ("phi3", 2), ("gemma2", 2), ("qwen3_5_text", 2)],
)
def test_replayed_rollouts_and_updates_equal_a_plain_pass(family, flash):
    model, reference = (families.tuned_model(family, lora_layers=2) for _ in range(2))
    with simulated.device(SIMULATOR, flash) as device:
        policy = families.policy(model.to(device))
        turns = turns_of(policy, SCRIPTS, admissible=tiny.ACTIONS[:2])
        trained = score(policy.network, turns, 1.0).logprobs
        trained.mean().backward()
        trained, found = trained.detach().cpu(), gradient(model)
    assert policy.network.graphs.replayed > 4 and policy.network.graphs.eager == 0
    expected = plain_logprobs(reference, turns)
    expected.mean().backward()
    assert_close(sampled(turns), expected)
    assert_close(trained, expected)
    assert_close(found, gradient(reference))


def test_graphs_outlive_the_caches_growth_and_follow_new_weights():
    model, reference = families.tuned_model("qwen2"), families.tuned_model("qwen2")
    tokens = np.random.default_rng(0).integers(2, 300, (4, 14))
    with simulated.device(SIMULATOR, 2) as device:
        network = PackedNetwork(model.to(device), 64, cuda_graphs=True)
        _, handles = read(network, list(tokens[:, :4]))
        captures, capacity = STATS["captures"], network.cache.capacity
        network.cache.allocate(capacity)
        assert network.cache.capacity > capacity
        grown = read(network, list(tokens[:, :7]), handles)[0].cpu()
        with torch.no_grad():
            for weight in trainable(model).values():
                weight *= 2
        network.cache.clear()
        changed = read(network, list(tokens[:, :3]), handles)[0].cpu()
        assert STATS["captures"] == captures and network.graphs.replayed == 3
    plain = reference.get_base_model().model
    assert_close(grown, plain(torch.tensor(tokens[:, :7]))[0][:, -1])
    for weight in trainable(reference).values():
        weight.data *= 2
    assert_close(changed, plain(torch.tensor(tokens[:, :3]))[0][:, -1])


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_side_branches_have_graphs_of_their_own(family):
    contexts, tokens = [np.arange(2, 9), np.arange(5, 11)], np.array([[7, 8], [7, 9]])

    def run(model):
        network, adapter = PackedNetwork(model, 64, cuda_graphs=True), SideAdapter(model)
        once, handles = network.side_branches(contexts, [None, None], tokens, adapter.lowest, once=True)
        [(_, stated)] = once.states(adapter.activate)
        kept, _ = network.side_branches(contexts, handles, tokens, adapter.lowest)
        found = stated, *adapter.states_and_gradients(kept), read(network, contexts)[0]
        return network, [each.cpu() for each in found]

    model = families.tuned_model(family)
    with simulated.device(SIMULATOR, 2) as device:
        network, found = run(model.to(device))
    assert network.graphs.replayed == 3
    torch.testing.assert_close(found, run(families.tuned_model(family))[1], atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("flash", [2, 3])
def test_a_decode_step_of_qwen2_7b_launches_at_most_1400_kernels(monkeypatch, flash):
    monkeypatch.setitem(families.EVERY, "qwen2", families.TESTED["qwen2"] | {"num_hidden_layers": 28})
    model, tokens = families.tuned_model("qwen2", torch.bfloat16), np.arange(2, 10).reshape(2, 4)
    with simulated.device(SIMULATOR, flash) as device:
        network = PackedNetwork(model.to(device), 16, cuda_graphs=True)
        _, handles = read(network, list(tokens[:, :3]))
        STATS.clear()
        read(network, list(tokens), handles)
    kernels = STATS["kernels"] + STATS["replayed kernels"]
    print(f"FlashAttention {flash}: {kernels} kernels, {STATS['kernels']} of them outside graphs")
    assert 1000 < kernels <= 1400 and STATS["replays"] == 29
    assert STATS["op index_select"] == (28 if flash == 2 else 0)  # The copy of the context.
    assert STATS["to_host"] == 0


@pytest.mark.parametrize("kind", [PlainNetwork, lambda *given: PackedNetwork(*given, cuda_graphs=False)])
def test_float32_never_passes_grouped_heads_to_sdpa(kind):
    model, reference = families.tuned_model("qwen2"), families.tuned_model("qwen2")
    with simulated.device(SIMULATOR, None) as device:
        network = kind(model.to(device), 4096)
        logits = (
            network.head(network.forward_train([np.arange(2, 30)], [np.array([27])]), None).detach().cpu()
        )
    assert SIMULATOR.SHAPES and all(query[1] == key[1] for query, key, *_ in SIMULATOR.SHAPES)
    assert_close(logits, reference(torch.arange(2, 30)[None]).logits[:, -1])


def test_a_model_that_cannot_be_captured_runs_eagerly(caplog):
    model, tokens = families.tuned_model("qwen2"), [np.arange(2, 9)]
    with simulated.device(SIMULATOR, 2) as device:
        network = PackedNetwork(model.to(device), 64, cuda_graphs=True)
        network.layers[1].register_forward_hook(lambda _, __, output: output + 0 * output.sum().item())
        found = read(network, tokens)[0].cpu()
    assert "without CUDA graphs" in caplog.text and "graphs" not in network.description
    assert_close(found, read(PackedNetwork(families.tuned_model("qwen2"), 64, False), tokens)[0])


def test_running_out_of_memory_inside_a_capture_leaves_no_half_of_it(monkeypatch):
    model, tokens = families.tuned_model("qwen2"), [np.arange(2, 9)]
    faults = SimpleNamespace(left=1)

    def fail(_):
        if SIMULATOR.STATE.tape and STATS["captures"] == 2 and faults.left:
            faults.left -= 1
            raise torch.OutOfMemoryError

    monkeypatch.setattr(SIMULATOR.STATE, "fail", fail)
    with simulated.device(SIMULATOR, 2) as device:
        network = PackedNetwork(model.to(device), 2048, cuda_graphs=True)
        found = within_memory(lambda: read(network, tokens)[0].cpu(), lambda: "the same settings")
        assert not faults.left and network.graphs.replayed == 1
        economise_update(network)
        assert not network.graphs._captures and not network.graphs._buffers
    assert_close(found, read(PackedNetwork(families.tuned_model("qwen2"), 64, False), tokens)[0])


def test_the_gpu_checks_that_need_no_allocator_pass():
    with simulated.device(SIMULATOR, 2) as device:
        assert "CUDA graphs" in gpu_check.check_exactness(device, "qwen2", torch.bfloat16)
        assert "12 passes replayed" in gpu_check.check_graphs(device)
