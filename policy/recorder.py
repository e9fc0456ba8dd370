"""Taking signals from a policy as it answers, out of the states that it has already computed."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import takewhile
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..common.errors import InputError, did_you_mean
from ..episodes.records import Provenance
from ..episodes.signals import KINDS, Signals
from ..episodes.turns import Turn
from .decoding.alignment import FindFields, field_tokens
from .exchange import Answer, Request
from .loading import precision
from .policy import Policy

_LENS_ROWS = 256  # Rows at a time, since each has logits over the whole vocabulary.


class Recorder:
    """A policy whose answers carry signals. It answers just as the policy alone would."""

    def __init__(
        self,
        policy: Policy,
        kinds: Sequence[str],
        layers: Sequence[int] = (),
        samples: int = 4,
        find_fields: FindFields = lambda _: {},
    ) -> None:
        depth = len(policy.network.layers)
        check_kinds(kinds)
        if outside := [layer for layer in layers if not 0 <= layer < depth]:
            raise InputError(f"The model has no layer {outside[0]}. Its layers are 0 to {depth - 1}.")
        self.policy, self._kinds, self._samples = policy, kinds, samples
        self._find_fields = find_fields
        self.layers = tuple(layers or [2 * depth // 3]) if "hidden" in kinds else ()
        policy.network.tap(range(depth) if "lens" in kinds else self.layers)
        self.seconds: Counter[str] = Counter()  # The time spent on each kind of signal.

    def provenance(self, env: str = "", split: str = "") -> Provenance:
        return self.policy.provenance(env, split)

    def answer(self, requests: Sequence[Request]) -> Iterator[tuple[int, Answer]]:
        answers = self.policy.answer(requests)
        batched = "lens" in self._kinds or "agreement" in self._kinds
        for batch in [list(answers)] if batched else ([each] for each in answers):
            found = self._signals([requests[index] for index, _ in batch], [answer for _, answer in batch])
            for (index, answer), signals in zip(batch, found, strict=True):
                yield index, replace(answer, signals=signals)

    @torch.inference_mode()
    def _signals(self, requests: list[Request], answers: list[Answer]) -> list[Signals]:
        found: list[dict[str, Any]] = [
            {"action": a.step.action, "stated": a.step.confidence} for a in answers
        ]
        readers = {
            "logprobs": lambda: [self._logprobs(answer.turn) for answer in answers],
            "hidden": lambda: [self._hidden(answer) for answer in answers],
            "lens": lambda: self._lens(answers),
            "agreement": lambda: self._agreement(requests, answers),
            "fields": lambda: [self._fields(answer) for answer in answers],
        }
        for kind in self._kinds if answers else ():
            with self._timing(kind):
                found = [so_far | taken for so_far, taken in zip(found, readers[kind](), strict=True)]
        return [Signals(**fields) for fields in found]

    def _logprobs(self, turn: Turn) -> dict[str, Any]:
        before = list(takewhile(lambda choice: choice.role != "number", turn.choices))
        # A free reply with no action is all tags, and must not pass for one in which every token was forced.
        choices = [choice for choice in before if choice.role != "tag"] or before
        if not all(choice.options for choice in choices):
            # Free text may end on a tag that the model wrote or on one written for it. Neither counts.
            closing = self.policy.grammar.closing_tokens(turn.reply)
            choices = [choice for choice in choices if choice.replaced is None]
            choices = [choice for choice in choices if choice.options or choice.index not in closing]
        return {
            "logprobs": tuple(choice.logprob for choice in choices),
            "entropies": tuple(choice.entropy for choice in choices),
            "in_action": tuple(choice.role == "action" for choice in choices),
        }

    def _hidden(self, answer: Answer) -> dict[str, Any]:
        return {"layers": self.layers, "hidden": self._states(answer, [self._before_number(answer.turn)])[0]}

    def _before_number(self, turn: Turn) -> int:
        """The number's place in the reply. With none, the end of the action, since later text may hint at one."""
        if not self.policy.writes_number:
            return len(turn.reply)
        numbers = [choice.index for choice in turn.choices if choice.role == "number"]
        actions = [choice.index for choice in turn.choices if choice.role == "action"]
        return min(numbers) if numbers else max(actions, default=0)

    def _fields(self, answer: Answer) -> dict[str, Any]:
        reply, chat = answer.turn.reply, self.policy.chat
        if not self._find_fields(answer.step.action):
            return {}
        prefixes = [chat.decode(reply[:count]) for count in range(len(reply) + 1)]
        places = field_tokens(prefixes, self.policy.prompt.frame, self._find_fields, chat.template.thinking)
        edges = [edge for tokens in places.values() for edge in (tokens.start, tokens.stop)]
        states = iter(self._states(answer, edges) if self.layers else ())
        fields = {}
        for name, tokens in places.items():
            choices = [choice for choice in answer.turn.choices if choice.index in tokens]
            fields[name] = Signals(
                logprobs=tuple(choice.logprob for choice in choices),
                entropies=tuple(choice.entropy for choice in choices),
                in_action=(True,) * len(choices),
                layers=self.layers,
                hidden=next(states, None),
                hidden_after=next(states, None),
                action=chat.decode(reply[tokens.start : tokens.stop]),
            )
        return {"fields": fields}

    def _states(self, answer: Answer, places: Sequence[int]) -> np.ndarray:
        """[places, layers that were asked for, hidden size]"""
        wanted = [self.policy.network.tapped.index(layer) for layer in self.layers]
        return self._outputs(answer, places)[:, wanted].float().cpu().numpy()

    def _lens(self, answers: list[Answer]) -> list[dict[str, Any]]:
        """The logit lens: each layer's output through the final norm and the head, where the action was written."""
        base, chat = self.policy.base, self.policy.chat
        outputs = [self._outputs(a, self.policy.grammar.action_tokens(a.turn.reply)) for a in answers]
        # Attempts that agree so far have the very same states.
        rows, places = torch.cat(outputs).flatten(0, 1).unique(dim=0, return_inverse=True)
        norm, head = final_norm(base), base.get_output_embeddings()
        with precision(base):
            likeliest = torch.cat([head(norm(part)).argmax(-1) for part in rows.split(_LENS_ROWS)])
        tokens = likeliest[places].view(-1, outputs[0].shape[1]).split([len(each) for each in outputs])
        return [{"lens": tuple(chat.decode(layer).strip() for layer in each.T.tolist())} for each in tokens]

    def _agreement(self, requests: list[Request], answers: list[Answer]) -> list[dict[str, Any]]:
        again = [
            # Spawning leaves the episode's own random stream as it was.
            replace(
                request,
                context=replace(request.context, kv=answer.context.kv),
                rng=rng,
                script=(),
                greedy=False,
            )
            for request, answer in zip(requests, answers, strict=True)
            for rng in request.rng.spawn(self._samples)
        ]
        agreeing = np.zeros(len(answers))
        for index, sample in self.policy.answer(again):
            agreeing[index // self._samples] += (
                sample.step.action == answers[index // self._samples].step.action
            )
        return [{"agreement": count / self._samples} for count in agreeing.tolist()]

    def _outputs(self, answer: Answer, places: Sequence[int]) -> Tensor:
        """The tapped layers' outputs just before these tokens of the reply."""
        turn = answer.turn
        tokens = np.array(turn.prompt + turn.reply[: max(places, default=0)])
        positions = np.array(places, dtype=np.int64) + len(turn.prompt) - 1
        return self.policy.network.tapped_outputs(tokens, positions, answer.context.kv)

    @contextmanager
    def _timing(self, kind: str) -> Iterator[None]:
        began = perf_counter()
        yield
        self.seconds[kind] += perf_counter() - began  # type: ignore


def check_kinds(kinds: Sequence[str]) -> None:
    for kind in set(kinds) - set(KINDS):
        raise InputError(f"There is no signal {kind!r}. {did_you_mean(kind, KINDS)}")


def final_norm(base: Any) -> torch.nn.Module:
    """The last norm that stands outside the stack of layers."""
    norms = [module for module in base.get_decoder().children() if "norm" in type(module).__name__.lower()]
    if not norms:
        raise InputError(f"The logit lens finds no final norm in {type(base).__name__}. Leave out MICE.")
    return norms[-1]
