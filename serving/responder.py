"""Answering a batch of chat requests with one agent."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from ..common.errors import InputError
from ..episodes.records import Step
from ..policy.decoding.chat import Context
from ..policy.decoding.markers import escape_tags
from ..policy.engine.tree import shared_length
from ..policy.exchange import Answer, NoAnswer, Request
from ..rollouts.escalation import HistoryRequest, answer_by_key, is_escalated, refuses
from ..rollouts.player import Player
from .conversations import ConversationCache, KeptConversation, with_own_reply
from .protocol import ChatReply, ChatRequest, PastTurn


class Responder:
    """A reply depends on its request alone. The cache, of `cache_tokens` in all, only saves reading it again."""

    def __init__(self, player: Player, cache_tokens: int) -> None:
        self._player, self._prompt = player, player.local.prompt
        self.cache = ConversationCache(cache_tokens)
        self.provenance = player.policy.provenance()  # Taken once, since it hashes the weights.

    def describe(self) -> dict[str, Any]:
        """What a client needs to know of the agent, for the list of models."""
        gate = self._player.uses.gate
        return {
            "provenance": asdict(self.provenance),
            "max_steps": self._prompt.max_steps,
            "gate": gate.promise() if gate else None,
        }

    def check(self, chat: ChatRequest) -> None:
        """Refuse a request under which the confidence or the gate would mean something else."""
        if len(chat.past) >= self._prompt.max_steps:
            raise InputError(
                f"This conversation has used its {self._prompt.max_steps} steps, which the confidence counts on. "
                "Begin another."
            )
        uses, own = self._player.uses, self._player.local.sampling.temperature
        is_bound = uses.gate or uses.best_of > 1 or self._player.has_estimators
        if chat.temperature not in (None, own) and (is_bound or chat.temperature != 0):
            raise InputError(
                f"This agent plays at temperature {own:g}, and the request asks for {chat.temperature:g}. "
                "Leave it out, or start the server with --temperature."
            )

    def respond(self, chats: Sequence[ChatRequest]) -> Iterator[tuple[int, ChatReply | NoAnswer]]:
        """Yield each request's index and reply as soon as that is written."""
        kept = [self.cache.lookup(chat.past) for chat in chats]
        requests = [self._request(chat, *found) for chat, found in zip(chats, kept, strict=True)]
        contexts = self._read_missing_turns(chats, requests, [depth for depth, _ in kept])
        requests = [replace(each, context=context) for each, context in zip(requests, contexts, strict=True)]
        for index, answer in self._player.policy.answer(requests):
            if isinstance(answer, NoAnswer):
                yield index, answer
                continue
            turn = self._turn(answer)
            self.cache.store((*chats[index].past, turn), KeptConversation(answer.context, turn.played_by))
            handoff = refuses(self._player.uses.gate, requests[index], answer.step)
            prompt = answer.turn.prompt
            cached = _cached_length(kept[index][1].context, prompt)
            yield index, ChatReply(turn, answer.step, handoff, len(prompt), cached)

    def _request(self, chat: ChatRequest, depth: int, kept: KeptConversation) -> HistoryRequest:
        """The request, with the context of the `depth` turns that were kept."""
        rng = np.random.default_rng(None if chat.seed is None else chat.seed % 2**64)
        steps = [self._step(turn, rng) for turn in chat.past]
        context = kept.context
        played_by = kept.played_by or next((turn.played_by for turn in chat.past if turn.played_by), "")
        if played_by and self._player.uses.escalate:
            steps[-1] = replace(steps[-1], played_by=played_by)
            if depth < len(chat.past) or not kept.played_by:
                context = Context()  # The stronger agent reads the steps by itself.
        return HistoryRequest(
            context,
            chat.observation,
            chat.admissible,
            self._prompt.max_steps - len(steps),
            rng,
            greedy=chat.temperature == 0,
            steps=tuple(steps),
        )

    def _step(self, turn: PastTurn, rng: np.random.Generator) -> Step:
        step = Request(Context(), turn.observation, turn.admissible, 0, rng).step(
            turn.reply, (), self._prompt.frame
        )
        return step if turn.action is None else replace(step, action=turn.action, confidence=None)

    def _read_missing_turns(
        self, chats: Sequence[ChatRequest], requests: Sequence[HistoryRequest], known: Sequence[int]
    ) -> list[Context]:
        """Each request's context, with the turns after the `known` ones added."""
        local, contexts = self._player.local, [request.context for request in requests]
        own = [index for index, request in enumerate(requests) if not is_escalated(request.steps)]
        for depth in range(max(len(chat.past) for chat in chats)):
            steps_left, given = self._prompt.max_steps - depth, {}
            for index in (index for index in own if known[index] <= depth < len(chats[index].past)):
                turn, context = chats[index].past[depth], contexts[index]
                if turn.action is None:
                    asked = local.ask(context, turn.observation, turn.admissible, steps_left)
                    contexts[index] = with_own_reply(local, asked, turn)
                else:
                    rng = np.random.default_rng(0)  # Nothing is drawn: only the likeliest number is written.
                    given[index] = Request(
                        context, turn.observation, turn.admissible, steps_left, rng, action=turn.action
                    )
            for index, answer in answer_by_key(local, given):
                assert isinstance(answer, Answer)
                contexts[index] = answer.context
        return contexts

    def _turn(self, answer: Answer) -> PastTurn:
        step, frame = answer.step, self._prompt.frame
        if step.played_by:
            # Only its action is shown, since its own number could pass for the first agent's.
            reply = f"{frame.opening}{escape_tags(step.action)}{frame.closing}"
            return PastTurn(step.observation, step.admissible, reply, played_by=step.played_by)
        read_later = answer.context.tokens[len(answer.turn.prompt) :]
        return PastTurn(step.observation, step.admissible, step.reply, token_ids=read_later)


def _cached_length(context: Context, prompt: tuple[int, ...]) -> int:
    return shared_length(context.kv.tokens, np.array(prompt)) if context.kv else 0
