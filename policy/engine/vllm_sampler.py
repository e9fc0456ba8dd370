"""Writing replies with vLLM. Each has a request of its own in flight, so none waits for another.

The grammar still decides what is forced, constrained or free. At a constrained choice the server gives the
options' logprobs, and we draw as the local sampler does. Free text is sampled ahead, many tokens a request.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from functools import partial
from itertools import cycle
from math import nan
from queue import Empty, SimpleQueue
from threading import Event, Thread, current_thread, main_thread
from typing import Any

import torch

from ...common.stopping import StopRequest
from ...episodes.reply import CONF
from ..decoding.sampling import SampledToken, draw
from ..policy import Policy
from ..sampler import Generation, LocalSampler
from .vllm_server import ServedAdapter, VllmServer

_MOST_BIASED = 1024  # vLLM's limit on `logit_bias`.


class VllmSampler:
    """Samples one version of the weights. It leaves each generation's `kv` as it is."""

    def __init__(
        self, policy: Policy, servers: Sequence[VllmServer], adapter: ServedAdapter, stop: StopRequest
    ) -> None:
        self._policy, self._adapter, self._stop = policy, adapter, stop
        self._next_server = cycle(servers)
        self._server_of: dict[Any, VllmServer] = {}  # By an episode's generator, which is its own throughout.
        unused = policy.unused_tokens.nonzero()[:, 0].tolist()
        self._unused, self._bias = set(unused), {str(token): -100 for token in unused[:_MOST_BIASED]}
        self.cancelled = Event()  # Setting it, from any thread, ends `generate` with a `CancelledError`.

    def generate(self, generations: Sequence[Generation]) -> Iterator[Generation]:
        # vLLM can't report the logprob of a free token that is given, or that is taken greedily.
        local = [each for each in generations if each.request.script or each.request.greedy]
        yield from LocalSampler(self._policy.network).generate(local)

        ready = [each for each in generations if not each.is_done]
        waiting: dict[Hashable, list[Generation]] = {}
        results: SimpleQueue[tuple[Hashable, Any]] = SimpleQueue()
        over = Event()
        try:
            while ready or waiting:
                for generation in ready:
                    # Attempts that have the same choice after the same tokens share one request.
                    options = generation.pending.options
                    key = (generation.tokens.tobytes(), options) if options else generation
                    if key not in waiting:
                        request = self._request(generation, over)
                        Thread(target=_send, args=(request, key, results), daemon=True).start()
                    waiting.setdefault(key, []).append(generation)
                key, result = self._receive(results)
                answered = waiting.pop(key)
                if answered[0].pending.options:
                    _choose(answered, result)
                else:
                    self._take_free_text(answered[0], result)
                ready = [each for each in answered if not each.is_done]
                yield from (each for each in answered if each.is_done)
        finally:
            over.set()

    def _request(self, generation: Generation, over: Event) -> Callable[[], Any]:
        """The call that gets what the reply is waiting for. An episode stays on the server that has its cache."""
        rng, pending = generation.request.rng, generation.pending
        if rng not in self._server_of:
            self._server_of[rng] = next(self._next_server)
        server, model, prompt = self._server_of[rng], self._adapter.name, generation.tokens.tolist()
        if pending.options:
            work = partial(server.logprobs, model, prompt, sorted(pending.options))
        else:
            room, ending = self._end_of_free_text(generation)
            work = partial(
                server.sample,
                model,
                prompt,
                max_tokens=room,
                temperature=pending.temperature,
                seed=int(rng.integers(2**63)),
                stop=[ending],
                skip_special_tokens=False,  # The ending may be one.
                stop_token_ids=sorted(self._policy.chat.stop_tokens),
                ignore_eos=True,
                logit_bias=self._bias,
            )
        return partial(server.with_adapter, self._adapter, work, over)

    def _end_of_free_text(self, generation: Generation) -> tuple[int, str]:
        """How many more tokens it may take, and the text that ends it. A wrong guess only costs time."""
        chat, sampling, draft = self._policy.chat, self._policy.sampling, generation.draft
        thought_end = chat.template.thinking.end
        if not sampling.constrained:
            role, limit, tag = "tag", sampling.reasoning_tokens + sampling.reply_tokens, CONF
        elif sampling.reasoning_tokens and thought_end not in chat.decode(draft.tokens):
            role, limit, tag = "reasoning", sampling.reasoning_tokens, thought_end.partition(">")[0]
        else:
            role, limit, tag = (
                "action",
                sampling.reply_tokens,
                self._policy.prompt.frame.end.partition(">")[0],
            )
        return max(limit - sum(choice.role == role for choice in draft.choices), 1), tag

    def _take_free_text(self, generation: Generation, sampled: Sequence[tuple[int, float]]) -> None:
        """Take tokens for as long as they follow from the reply so far, and drop the rest."""
        free, reply = generation.pending, generation.draft.tokens
        for token, logprob in sampled:
            if token in self._unused:  # Drawing again leaves the other tokens their due chances.
                return
            length = len(reply)
            generation.advance(SampledToken(token, logprob, entropy=nan))
            if generation.is_done or generation.pending != free or reply[length:] != [token]:
                return

    def _receive(self, results: SimpleQueue[tuple[Hashable, Any]]) -> tuple[Hashable, Any]:
        while not self.cancelled.is_set():
            if current_thread() is main_thread():  # With a sharded model, a stop signal waits for a check.
                self._stop.check()
            with suppress(Empty):
                key, result = results.get(timeout=0.1)
                if isinstance(result, Exception):
                    raise result
                return key, result
        raise CancelledError


def _send(request: Callable[[], Any], key: Hashable, results: SimpleQueue[tuple[Hashable, Any]]) -> None:
    """Runs in a daemon thread, so that a stopped run need not wait for the server."""
    try:
        results.put((key, request()))
    except Exception as error:
        results.put((key, error))


def _choose(generations: Sequence[Generation], logprobs: Sequence[float]) -> None:
    """Draw each reply's option. `logprobs` are in the order of the options' ids, and serve as their logits."""
    logits = torch.tensor(logprobs).expand(len(generations), -1)
    requests, uniforms = [g.pending for g in generations], [g.request.rng.random() for g in generations]
    drawn = draw(lambda logits, _: logits, logits, requests, uniforms)
    for generation, token in zip(generations, drawn, strict=True):
        generation.advance(token)
