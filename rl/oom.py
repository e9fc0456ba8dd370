"""Work that runs out of GPU memory is done again with settings that need less, and gives the same result."""

import gc
import logging
from collections.abc import Callable
from typing import TypeVar

import torch

from ..common.errors import InputError
from ..policy.engine.network import Network
from ..policy.loading import is_sharded
from ..rollouts.env_pool import EnvPool

log = logging.getLogger(__name__)

Result = TypeVar("Result")

ADVICE = (
    "The GPU ran out of memory. Every checkpoint is whole. Lower compute.batch_tokens and "
    "compute.batch_episodes, set compute.gradient_checkpointing=true, and add --resume. If they are at "
    "their least, set compute.shard=true and use more GPUs, or start a run with model.quantize=nf4 or a "
    "lower sampling.context_tokens or model.lora_layers."
)
_EFFICIENT_TOKENS = 1024  # A smaller pass loses more speed than checkpointing does.
_FEWEST_TOKENS = 256


def within_memory(work: Callable[[], Result], economise: Callable[[], str | None]) -> Result:
    """`economise` changes something and says what, or gives None when nothing is left to change."""
    while True:
        try:
            return work()
        except torch.OutOfMemoryError:
            pass  # Its traceback holds the tensors until this block ends.
        if (saving := economise()) is None:
            raise InputError(ADVICE)
        log.warning(f"Out of memory. Going on with {saving}.")
        gc.collect()
        torch.cuda.empty_cache()


def economise_update(network: Network) -> str | None:
    """Make the cheapest change that shrinks the pass that failed."""
    if is_sharded(network.base):  # The other ranks may be waiting in a gather, which can't be begun again.
        return None
    had_graphs = _release_graphs(network)
    if network.cache.stays_for_updates and network.cache.nbytes:
        network.cache.stays_for_updates = False
        return "the rollout's KV cache freed for each update"
    tokens, divisible = network.last_pass or (network.batch_tokens, True)
    tokens = min(tokens, network.batch_tokens)
    if divisible and tokens > (_FEWEST_TOKENS if network.checkpointing else _EFFICIENT_TOKENS):
        while network.batch_tokens >= tokens:
            network.batch_tokens //= 2
        return f"compute.batch_tokens={network.batch_tokens}"
    if not network.checkpointing:
        network.enable_checkpointing()
        return "compute.gradient_checkpointing=true"
    return _without_graphs(network) if had_graphs else None


def economise_rollout(network: Network, envs: EnvPool) -> str | None:
    """Play fewer episodes at once than were under way, since the KV cache holds them all."""
    if is_sharded(network.base):
        return None
    for env in envs.runners:
        env.close()  # Some are in the middle of a step.
    network.cache.shrink()
    network.cache.stays_for_updates = False  # Finished episodes then let go of their part of it.
    had_graphs = _release_graphs(network)
    if len(envs.runners) == 1:
        return _without_graphs(network) if had_graphs else None
    under_way = min(network.most_sequences or len(envs.runners), len(envs.runners))
    network.most_sequences = 0
    while len(envs.runners) >= max(under_way, 2):
        del envs.runners[len(envs.runners) // 2 :]
    return f"compute.batch_episodes={len(envs.runners)}"


def _release_graphs(network: Network) -> bool:
    """Free the CUDA graphs' memory pool, and say whether they were in use. Later passes capture them again."""
    if not (network.graphs and network.graphs.enabled):
        return False
    network.graphs.release()
    return True


def _without_graphs(network: Network) -> str:
    network.graphs = None
    return "compute.cuda_graphs=false"
