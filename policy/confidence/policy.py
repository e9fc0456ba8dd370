"""A policy whose number comes from the confidence adapter, on a side branch that later turns never read."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ...episodes.records import Episode, Provenance, Step
from ...episodes.reply import CONF, END_CONF
from ...episodes.turns import Turn
from ..decoding.chat import Context
from ..engine.network import KVHandles, Sequences
from ..exchange import Answer, Request
from ..policy import Policy
from .adapter import ConfidenceAdapter
from .number import NumberTokens, Tokens


class ConfidencePolicy(Policy):
    """It acts as the policy alone would. Only the number in its steps depends on `confidence`."""

    confidence: ConfidenceAdapter
    keeps_contexts = False  # Whether each turn holds on to its KV cache, for the adapter to be trained on.

    def __init__(self, *arguments: Any, writes_number: bool = False) -> None:
        """With `writes_number`, the policy goes on writing its own number into its history, as it was trained to."""
        super().__init__(*arguments)
        self.writes_number = writes_number
        self.number = NumberTokens(self.chat, self.prompt.frame)

    def provenance(self, env: str = "", split: str = "") -> Provenance:
        provenance = super().provenance(env, split)
        return replace(provenance, model="+".join(filter(None, [provenance.model, self.confidence.digest])))

    def answer(self, requests: Sequence[Request]) -> Iterator[tuple[int, Answer]]:
        """Write every reply, and then add all their numbers in one batch. So none is yielded early."""
        if not (written := dict(super().answer(requests))):
            return
        contexts = [self.branch_context(answer.turn) for answer in written.values()]
        percents, handles = self.state_numbers(contexts, [answer.context.kv for answer in written.values()])
        if self.network.tapped:  # A probe reads the policy's own state at the tag.
            replies = [np.array(a.turn.prompt + a.turn.reply) for a in written.values()]
            with torch.inference_mode():
                _, handles = self.network.forward_cached(replies, handles)
        for (index, answer), percent, kv in zip(written.items(), percents, handles, strict=True):
            yield index, self._finished(answer, percent, kv)

    def branch_context(self, turn: Turn) -> np.ndarray:
        """The tokens that a turn's side branch follows."""
        return np.array(turn.prompt + self.number.before_invocation(turn.reply))

    def recorded_turns(self, episode: Episode) -> list[Turn]:
        """The turns of an episode that this policy played, token for token, without running the model."""
        context, turns = Context(), []
        for index, step in enumerate(episode.steps):
            asked = self.ask(context, step.observation, step.admissible, self.prompt.max_steps - index)
            turns.append(Turn(asked.tokens, step.tokens, ()))
            context = self.chat.answer(asked, self.as_history(step.tokens))
        return turns

    def as_history(self, reply: Tokens) -> Tokens:
        """What later turns read of a reply."""
        return reply if self.writes_number else self.number.without_tag(reply)

    @torch.no_grad()
    def state_numbers(self, contexts: Sequences, handles: KVHandles) -> tuple[list[int], KVHandles]:
        """The likeliest percentage after each context, and the contexts' new handles."""
        number, adapter = self.number, self.confidence
        tokens, percents = np.tile(number.invocation, (len(contexts), 1)), np.zeros(len(contexts), dtype=int)
        for unit in (10, 1) if number.is_split else (1,):
            branches, handles = self.network.side_branches(
                contexts, handles, tokens, adapter.lowest, once=True
            )
            places = np.empty_like(percents)
            for rows, states in branches.states(adapter.activate):
                places[rows] = adapter.likeliest(states[:, -1]).cpu().numpy()
            percents += unit * places
            tokens = np.column_stack([tokens, np.array(number.options)[places]])
        return percents.tolist(), handles

    def restate(self, episodes: Sequence[Episode]) -> list[Episode]:
        """Episodes that this policy played, with the numbers that its adapter states now."""
        contexts = [
            self.branch_context(turn) for episode in episodes for turn in self.recorded_turns(episode)
        ]
        percents = iter(self.state_numbers(contexts, [None] * len(contexts))[0] if contexts else ())
        restated = []
        for episode in episodes:
            played = episode.provenance or Provenance("", "")
            steps = tuple(self.with_number(step, next(percents)) for step in episode.steps)
            restated.append(
                replace(episode, steps=steps, provenance=self.provenance(played.env, played.split))
            )
        return restated

    def _finished(self, answer: Answer, percent: int, kv: Any) -> Answer:
        assert answer.asked is not None
        turn = answer.turn
        return replace(
            answer,
            step=self.with_number(answer.step, percent),
            turn=replace(
                turn,
                kv=kv
                if (self.keeps_contexts and self.network.cache.stays_for_updates) or turn.kv is not None
                else None,
            ),
            context=self.chat.answer(answer.asked, self.as_history(turn.reply), kv),
        )

    def with_number(self, step: Step, percent: int) -> Step:
        """The step with this number in its reply, and in its tokens too if the policy stopped at `<conf>`."""
        tokens, ending = step.tokens, self.number.spell(percent) + self.chat.encode(END_CONF)
        # The tokens either stop at the tag or, in a step that is stated again, end on an earlier number.
        for written in () if self.writes_number else (tokens, tokens[: -len(ending)]):
            if self.number.ends_on_tag(written):
                tokens = written + ending
        reply = f"{self.number.text_before_tag(step.reply)}{CONF}{percent:02d}{END_CONF}"
        return replace(step, confidence=percent / 100, reply=reply, tokens=tokens)
