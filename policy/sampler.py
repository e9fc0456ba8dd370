"""What samples tokens: the interface that a rollout engine offers, and our own engine behind it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np
import torch

from ..common.errors import InputError
from .decoding.chat import Context
from .decoding.grammar import Draft, Writer
from .decoding.sampling import SampledToken, SampleRequest, draw
from .engine.cache import KVHandle
from .engine.network import Network
from .exchange import Request


@dataclass(eq=False)
class Generation:
    """A reply under way. A sampler draws what `pending` asks for and gives it to `advance`, until it is done."""

    index: int  # Of its request, among those that are answered together.
    request: Request  # Its `rng` decides every draw, so that batching can't change one.
    asked: Context  # The conversation that is replied to.
    draft: Draft
    writer: Writer
    kv: KVHandle | None = field(init=False)  # What our own network has cached of the conversation.
    pending: SampleRequest = field(init=False)
    is_done: bool = False

    def __post_init__(self) -> None:
        self._prompt, self.kv = np.array(self.asked.tokens), self.asked.kv
        self.advance(None)

    @property
    def tokens(self) -> np.ndarray:
        """The prompt and the reply so far."""
        return np.concatenate([self._prompt, np.array(self.draft.tokens, dtype=np.int64)])

    def advance(self, token: SampledToken | None) -> None:
        """Add the token that was drawn, and any forced tokens after it. None starts the reply."""
        try:
            self.pending = self.writer.send(token)  # type: ignore
        except StopIteration:
            self.is_done = True
            return
        if len(self.draft.tokens) < len(self.request.script):
            scripted = self.request.script[len(self.draft.tokens)]
            if self.pending.options and scripted not in self.pending.options:
                raise InputError("This policy can't write a recorded reply. Name the run that recorded it.")
            self.pending = replace(self.pending, scripted=scripted)


class Sampler(Protocol):
    def generate(self, generations: Sequence[Generation]) -> Iterator[Generation]:
        """Finish these replies, and yield each as soon as it is done."""
        ...


class LocalSampler:
    """Samples in this process, from the very weights that are trained. Each pass advances every reply."""

    def __init__(self, network: Network) -> None:
        self._network = network

    def generate(self, generations: Sequence[Generation]) -> Iterator[Generation]:
        while generations:
            for generation, token in zip(generations, self._sample(generations), strict=True):
                generation.advance(token)
                if generation.is_done:
                    yield generation
            generations = [generation for generation in generations if not generation.is_done]

    @torch.inference_mode()
    def _sample(self, generations: Sequence[Generation]) -> list[SampledToken]:
        network = self._network
        states, handles = network.forward_cached([g.tokens for g in generations], [g.kv for g in generations])
        for generation, kv in zip(generations, handles, strict=True):
            generation.kv = kv
        requests, uniforms = [g.pending for g in generations], [g.request.rng.random() for g in generations]
        # A greedy reply takes the likeliest token, and reports its logprob at the request's temperature.
        if greedy := [row for row, generation in enumerate(generations) if generation.request.greedy]:
            cold = [replace(requests[row], temperature=0) for row in greedy]
            for row, best in zip(greedy, draw(network.head, states[greedy], cold, uniforms), strict=True):
                requests[row] = replace(requests[row], scripted=best.token)
        return draw(network.head, states, requests, uniforms)
