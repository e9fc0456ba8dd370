"""Keeping vLLM servers on the weights that the policy has now."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path
from uuid import uuid4

import numpy as np
import torch

from ...common.atomic import atomically
from ...common.ranks import Ranks
from ..decoding.chat import Context
from ..loading import adapter_digest, save_weights
from ..policy import Policy
from .vllm_sampler import VllmSampler
from .vllm_server import FOLDER_VARIABLE, LogprobCheck, ServedAdapter, VllmServer

_PROBE_TEXT = (
    "You stand in a cold kitchen. On the table lie a brass key, three apples and a letter that nobody has "
    "opened. A door leads north. What do you do next?"
)
_PROBES, _PROBE_TOKENS = 3, 8
_FLOAT32_TOLERANCE, _BFLOAT16_TOLERANCE = 0.001, 0.3


def new_folder() -> Path:
    """An unused path for an adapter, which the servers have to be able to read."""
    parent = Path(os.environ.get(FOLDER_VARIABLE) or tempfile.gettempdir()).expanduser().absolute()
    return parent / f"foresay-adapter-{uuid4().hex[:16]}"


def connect(urls: str | Sequence[str]) -> list[VllmServer]:
    """A client for each URL. Nothing is sent yet."""
    return [VllmServer(url) for url in ([urls] if isinstance(urls, str) else urls)]


class VllmEngine:
    """The ranks share the servers and one copy of each adapter, which the main rank writes and removes."""

    def __init__(self, urls: str | Sequence[str], ranks: Ranks) -> None:
        self._servers, self._ranks = connect(urls), ranks
        self._adapter: ServedAdapter | None = None
        self._digest: str | None = None
        self._folders: list[Path] = []  # Those that this rank has written and not yet removed, oldest first.
        weakref.finalize(self, _remove, self._servers, self._folders, keep=0)

    def sampler(self, policy: Policy) -> VllmSampler:
        """A sampler of the policy's present weights, which stays with them when the policy's change.

        Every rank calls this, once it has finished with the earlier samplers.
        """
        digest = adapter_digest(policy.model)
        if self._adapter is None or digest != self._digest:
            self._adapter, self._digest = self._save(policy), digest
        return VllmSampler(policy, self._servers, self._adapter, self._ranks.stop)

    def _save(self, policy: Policy) -> ServedAdapter:
        """Each server loads the folder when it is first asked to sample."""
        probes, folder = _probes(policy), new_folder()
        self._ranks.barrier()
        if self._ranks.is_main:
            # The last version stays, since a request for a missing folder kills vLLM's engine.
            _remove(self._servers, self._folders, keep=1)
            self._folders.append(folder)
            with atomically(folder) as draft:
                save_weights(policy.model, draft)
        tolerance = _FLOAT32_TOLERANCE if policy.base.dtype == torch.float32 else _BFLOAT16_TOLERANCE
        return ServedAdapter(self._ranks.all_gather(folder)[0], probes, tolerance)


def _probes(policy: Policy) -> list[LogprobCheck]:
    """The likeliest tokens at a few places in a fixed prompt."""
    tokens = np.array(policy.chat.ask(Context(), _PROBE_TEXT).tokens)
    prompts = [tokens[: len(tokens) - 9 * place] for place in range(_PROBES)]
    network = policy.network
    with torch.inference_mode():
        states, _ = network.forward_cached(prompts, [None] * _PROBES)
        # A server's logprobs are over every id, so this is the head without the policy's restriction.
        likeliest = type(network).head(network, states, None).float().log_softmax(-1).topk(_PROBE_TOKENS)
    rows = zip(prompts, likeliest.indices, likeliest.values, strict=True)
    return [LogprobCheck(*(part.tolist() for part in row)) for row in rows]


def _remove(servers: Sequence[VllmServer], folders: list[Path], keep: int) -> None:
    while len(folders) > keep:
        folder = folders.pop(0)
        for server in servers:
            server.unload(folder)
        shutil.rmtree(folder, ignore_errors=True)
