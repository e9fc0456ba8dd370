"""What samples tokens: the interface that a rollout engine offers, and our own engine behind it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import torch

from .decoding.sampling import SampledToken, SampleRequest, draw
from .engine.network import Network


@dataclass(frozen=True)
class Continuation:
    """One sequence whose next token is wanted."""

    tokens: np.ndarray
    request: SampleRequest
    uniform: float  # The random number that decides the draw, so that batching can't change it.
    greedy: bool = False  # Take the likeliest token, and report its logprob at the request's temperature.
    kv: Any = None  # The handle that the sampler last gave for this conversation.


class Sampler(Protocol):
    def sample(self, sequences: Sequence[Continuation]) -> list[tuple[SampledToken, Any]]:
        """Each sequence's next token, with a handle on whatever the sampler has cached for it."""
        ...


class LocalSampler:
    """Samples in this process, from the very weights that are trained."""

    def __init__(self, network: Network) -> None:
        self._network = network

    @torch.inference_mode()
    def sample(self, sequences: Sequence[Continuation]) -> list[tuple[SampledToken, Any]]:
        network = self._network
        states, handles = network.forward_cached([s.tokens for s in sequences], [s.kv for s in sequences])
        requests, uniforms = [s.request for s in sequences], [s.uniform for s in sequences]
        if greedy := [row for row, sequence in enumerate(sequences) if sequence.greedy]:
            cold = [replace(requests[row], temperature=0) for row in greedy]
            for row, best in zip(greedy, draw(network.head, states[greedy], cold, uniforms), strict=True):
                requests[row] = replace(requests[row], scripted=best.token)
        return list(zip(draw(network.head, states, requests, uniforms), handles, strict=True))
