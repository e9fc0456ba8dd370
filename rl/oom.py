"""Fitting the card: work that runs out of memory is done again in a thriftier way, with the same result."""

import gc
import logging
from collections.abc import Callable
from typing import TypeVar

import torch

from ..common.errors import InputError
from ..policy.engine.network import Network
from ..rollouts.env_pool import EnvPool

log = logging.getLogger(__name__)

Result = TypeVar("Result")

ADVICE = (
    "The GPU ran out of memory. Every checkpoint is whole. Lower compute.batch_tokens and "
    "compute.batch_episodes, set compute.gradient_checkpointing=true, and add --resume. If they are at "
    "their least, start a run with a lower sampling.context_tokens or model.lora_layers, or use more GPUs "
    "for model.tuning=full."
)
_EFFICIENT_TOKENS = 1024  # a smaller pass loses more speed than checkpointing does


def within_memory(work: Callable[[], Result], economise: Callable[[], str | None]) -> Result:
    """`economise` changes something and says what, or gives None when nothing is left to change."""
    while True:
        try:
            return work()
        except torch.OutOfMemoryError:
            pass  # its traceback holds the tensors until this block ends
        if (saving := economise()) is None:
            raise InputError(ADVICE)
        log.warning(f"Out of memory. Going on with {saving}.")
        gc.collect()
        torch.cuda.empty_cache()


def economise_update(network: Network) -> str | None:
    """The cheapest saving first."""
    if network.cache.stays_for_updates:
        network.cache.stays_for_updates = False
        return "the rollout's cache freed for each update"
    if not network.checkpointing and network.batch_tokens <= _EFFICIENT_TOKENS:
        network.enable_checkpointing()
        return "compute.gradient_checkpointing=true"
    if network.batch_tokens <= _EFFICIENT_TOKENS // 4:
        return None
    network.batch_tokens //= 2
    return f"compute.batch_tokens={network.batch_tokens}"


def economise_rollout(network: Network, envs: EnvPool) -> str | None:
    for env in envs.runners:
        env.close()  # some are in the middle of a step
    network.cache.shrink()
    if len(envs.runners) == 1:
        return None
    del envs.runners[len(envs.runners) // 2 :]
    return f"compute.batch_episodes={len(envs.runners)}"
