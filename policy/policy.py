"""A local model as a policy: it answers many conversations at once."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Any

import torch

from ..episodes.records import Provenance
from ..episodes.reply import TAGS
from ..episodes.turns import Turn
from .decoding.chat import Chat, Context
from .decoding.grammar import Draft, Grammar
from .decoding.prompt import Prompt
from .decoding.sampling import restrict_head
from .decoding.tools import split_tools
from .engine.network import Network, PlainNetwork
from .engine.packed import PackedNetwork, is_packable
from .exchange import Answer, Request
from .loading import Model, adapter_digest, base_of
from .sampler import Generation, LocalSampler, Sampler
from .settings import SamplingSettings

_TAG_ROOM = 32  # Tokens kept free for the tags and the number.


def context_limit(config: Any, sampling: SamplingSettings) -> int:
    """The most tokens that a prompt and its reply may have, for a model with this transformers config."""
    own = getattr(config.get_text_config(), "max_position_embeddings", sampling.context_tokens)
    return min(sampling.context_tokens, own)


class Policy:
    writes_number = True  # A policy with a confidence adapter leaves the number to that.

    def __init__(
        self,
        model: Model,
        tokenizer: Any,
        prompt: Prompt,
        sampling: SamplingSettings,
        batch_tokens: int = 4096,
        cuda_graphs: bool = True,
    ) -> None:
        self.model, self.prompt, self.sampling = model, prompt, sampling
        self.base = base_of(model)
        self._batch_tokens, self._cuda_graphs = batch_tokens, cuda_graphs
        limit = context_limit(self.base.config, sampling)
        reply_room = sampling.reasoning_tokens + sampling.reply_tokens + _TAG_ROOM
        stops = getattr(self.base.generation_config, "eos_token_id", None)
        stops = [stops] if isinstance(stops, int) else stops or []
        self.chat = Chat(tokenizer, limit - reply_room, sampling.reasoning_tokens > 0, stops)
        self.grammar = Grammar(self.chat, sampling, prompt.frame)

    @cached_property
    def network(self) -> Network:
        """Made on first use, since it takes over the model's attention."""
        if is_packable(self.base):
            network = PackedNetwork(self.model, self._batch_tokens, self._cuda_graphs)
        else:
            network = PlainNetwork(self.model, self._batch_tokens)
        if self.unused_tokens.any():  # Rollouts and updates both take their logits from this head.
            network.head = restrict_head(network.head, self.unused_tokens.to(network.device))  # type: ignore
        return network

    @cached_property
    def unused_tokens(self) -> torch.Tensor:
        """Marks the model's token ids that the tokenizer lacks: [vocabulary], boolean."""
        rows = torch.arange(len(self.base.get_output_embeddings().weight))
        return ~torch.isin(rows, torch.tensor(list(self.chat.tokenizer.get_vocab().values())))

    @cached_property
    def sampler(self) -> Sampler:
        """What draws the tokens. Assign another to roll out on a different engine."""
        return LocalSampler(self.network)

    def provenance(self, env: str = "", split: str = "") -> Provenance:
        model = "+".join(filter(None, [self.base.name_or_path, adapter_digest(self.model)]))
        return Provenance(model, self.prompt.digest, self.sampling.model_dump(), env, split)

    def ask(
        self, context: Context, observation: str, admissible: Sequence[str] | None, steps_left: int
    ) -> Context:
        """The context with an observation added, ready for the model's reply."""
        if self.prompt.frame != TAGS and not context.messages:
            tools, observation = split_tools(observation)
            context = replace(context, tools=tools)
        first = not context.messages
        message = self.prompt.message(observation, admissible, steps_left, first, self.chat.escape)
        return self.chat.ask(context, message)

    def answer(self, requests: Sequence[Request]) -> Iterator[tuple[int, Answer]]:
        """Yield each request's index and answer as soon as it is written, while the others go on."""
        return self.write_replies(requests, self.sampler)

    def write_replies(self, requests: Sequence[Request], sampler: Sampler) -> Iterator[tuple[int, Answer]]:
        """The answers as the policy's own weights write them, with the tokens drawn by this sampler."""
        replies = [self._begin(index, request) for index, request in enumerate(requests)]
        forced = [reply for reply in replies if reply.is_done]
        for reply in chain(forced, sampler.generate([reply for reply in replies if not reply.is_done])):
            yield reply.index, self._finish(reply)

    def _begin(self, index: int, request: Request) -> Generation:
        asked = self.ask(request.context, request.observation, request.admissible, request.steps_left)
        draft = Draft()
        writer = self.grammar.write(
            draft, request.admissible, request.action, request.draw_number, self.writes_number
        )
        return Generation(index, request, asked, draft, writer)

    def _finish(self, reply: Generation) -> Answer:
        tokens, request = tuple(reply.draft.tokens), reply.request
        context = self.chat.answer(reply.asked, tokens, reply.kv)
        for_update = reply.kv if self.network.frozen or self.network.tapped else None
        turn = Turn(reply.asked.tokens, tokens, tuple(reply.draft.choices), for_update)
        step = request.step(context.messages[-1], tokens, self.prompt.frame)
        action = step.action if reply.draft.action is None else reply.draft.action
        step = replace(step, action=action, prompt_cut=reply.asked.cut, reply_cut=reply.draft.cut)
        return Answer(step, turn, context, asked=reply.asked)
