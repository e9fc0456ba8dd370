"""The served policy: it answers many conversations at once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from ..episodes.errors import InputError
from ..episodes.records import Provenance
from ..episodes.reply import TAGS
from ..episodes.turns import Turn
from .cache import Memory
from .chat import Chat, Context
from .exchange import Answer, Request
from .grammar import Draft, Grammar, Writer
from .loading import Model, adapter_digest, base_of
from .network import Network, PlainNetwork
from .packed import PackedNetwork, is_packable
from .prompt import Prompt
from .sampling import Draw, Question, draw
from .settings import SamplingSettings
from .tools import split_tools

_TAG_ROOM = 32  # tokens for the tags and the number


@dataclass
class _Writing:
    """A reply under way."""

    index: int
    request: Request
    asked: Context
    prompt: np.ndarray
    draft: Draft
    writer: Writer
    question: Question
    memory: Memory | None

    @property
    def tokens(self) -> np.ndarray:
        return np.concatenate([self.prompt, np.array(self.draft.tokens, dtype=np.int64)])

    def scripted_question(self) -> Question:
        if len(self.draft.tokens) >= len(self.request.script):
            return self.question
        token = self.request.script[len(self.draft.tokens)]
        if self.question.options and token not in self.question.options:
            raise InputError("This policy can't write a recorded reply. Name the run that recorded it.")
        return replace(self.question, scripted=token)


class Policy:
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
        config = self.base.config.get_text_config()
        limit = min(
            sampling.context_tokens, getattr(config, "max_position_embeddings", sampling.context_tokens)
        )
        reply_room = sampling.reasoning_tokens + sampling.reply_tokens + _TAG_ROOM
        self.chat = Chat(tokenizer, limit - reply_room, reasoning=sampling.reasoning_tokens > 0)
        self.grammar = Grammar(self.chat, sampling, prompt.frame)

    @cached_property
    def network(self) -> Network:
        """Made on first use, since it takes over the model's attention, and the warm start needs the model's own."""
        if is_packable(self.base):
            return PackedNetwork(self.model, self._batch_tokens, self._cuda_graphs)
        return PlainNetwork(self.model, self._batch_tokens)

    def provenance(self, env: str = "", split: str = "") -> Provenance:
        model = "+".join(filter(None, [self.base.name_or_path, adapter_digest(self.model)]))
        return Provenance(model, self.prompt.digest, self.sampling.model_dump(), env, split)

    def ask(
        self, context: Context, observation: str, admissible: Sequence[str] | None, steps_left: int
    ) -> Context:
        if self.prompt.frame != TAGS and not context.messages:
            tools, observation = split_tools(observation)
            context = replace(context, tools=tools)
        message = self.prompt.message(observation, admissible, steps_left, first=not context.messages)
        return self.chat.ask(context, message)

    def answer(self, requests: Sequence[Request]) -> Iterator[tuple[int, Answer]]:
        """Yield each request's index and answer as soon as it is written, while the others go on."""
        writing = [self._begin(index, request) for index, request in enumerate(requests)]
        while writing:
            unfinished = []
            for reply, drawn in zip(writing, self._draw(writing), strict=True):
                try:
                    reply.question = reply.writer.send(drawn)
                    unfinished.append(reply)
                except StopIteration:
                    yield reply.index, self._finish(reply)
            writing = unfinished

    def _begin(self, index: int, request: Request) -> _Writing:
        asked = self.ask(request.context, request.observation, request.admissible, request.steps_left)
        draft = Draft()
        writer = self.grammar.write(draft, request.admissible, request.action, request.draw_number)
        return _Writing(
            index, request, asked, np.array(asked.tokens), draft, writer, next(writer), asked.memory
        )

    @torch.inference_mode()
    def _draw(self, writing: list[_Writing]) -> list[Draw]:
        states, memories = self.network.read_on([w.tokens for w in writing], [w.memory for w in writing])
        for reply, memory in zip(writing, memories, strict=True):
            reply.memory = memory
        luck = [reply.request.rng.random() for reply in writing]
        questions = [reply.scripted_question() for reply in writing]
        if greedy := [row for row, reply in enumerate(writing) if reply.request.greedy]:
            coldly = [replace(questions[row], temperature=0) for row in greedy]
            for row, best in zip(greedy, draw(self.network.head, states[greedy], coldly, luck), strict=True):
                questions[row] = replace(questions[row], scripted=best.token)
        return draw(self.network.head, states, questions, luck)

    def _finish(self, reply: _Writing) -> Answer:
        tokens, request = tuple(reply.draft.tokens), reply.request
        context = self.chat.answer(reply.asked, tokens, reply.memory)
        for_update = reply.memory if self.network.frozen or self.network.tapped else None
        turn = Turn(reply.asked.tokens, tokens, tuple(reply.draft.choices), for_update)
        return Answer(request.step(context.messages[-1], tokens, self.prompt.frame), turn, context)
