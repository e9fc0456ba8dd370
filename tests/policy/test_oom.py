"""Recovery from running out of memory changes only the settings that shrink the pass that failed."""

from types import SimpleNamespace

import numpy as np
import torch

from foresay.rl.oom import economise_rollout, economise_update
from tests import tiny


def savings(network, sequences):
    """What is tried, in order, if the first pass over these sequences always runs out of memory."""
    tried = []
    while not tried or tried[-1]:
        batch = [sequences[index] for index in network.batches(sequences)[0]]
        with torch.no_grad():
            network.forward_train(batch, [np.array([0])] * len(batch))
        tried.append(economise_update(network))
    return tried[:-1]


def test_one_long_episode_goes_straight_to_checkpointing():
    assert savings(tiny.policy().network, [np.full(1500, 2)]) == ["compute.gradient_checkpointing=true"]


def test_batch_tokens_falls_below_the_pass_that_failed_and_stops_at_one_episode():
    network = tiny.policy(batch_tokens=16384).network
    with torch.inference_mode():
        network.forward_cached([np.arange(5)], [None])
    assert savings(network, [np.full(400, token) for token in (2, 3, 4)]) == [
        "the rollout's KV cache freed for each update",
        "compute.batch_tokens=1024",
        "compute.gradient_checkpointing=true",
        "compute.batch_tokens=512",
    ]


def test_a_rollout_goes_on_with_fewer_episodes_than_were_under_way():
    network = tiny.policy().network
    envs = SimpleNamespace(runners=[SimpleNamespace(close=lambda: None)] * 64)
    with torch.inference_mode():
        network.forward_cached([np.arange(5)] * 6, [None] * 6)
    assert economise_rollout(network, envs) == "compute.batch_episodes=4"
    assert network.cache.nbytes == 0
    later = [economise_rollout(network, envs) for _ in range(3)]
    assert later == ["compute.batch_episodes=2", "compute.batch_episodes=1", None]
