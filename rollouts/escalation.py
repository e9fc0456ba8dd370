"""Handing an episode, with its history, to a stronger agent once the gate refuses a step."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, TypeVar

from ..common.errors import InputError
from ..envs.base import StepResult
from ..episodes.records import Provenance, Step
from ..episodes.turns import Turn
from ..gate.gate import Gate
from ..policy.decoding.chat import Context
from ..policy.exchange import Answer, Answerer, NoAnswer, Request
from .play import EpisodeRunner
from .scorer import score_of

Key = TypeVar("Key")
ActionFunction = Callable[[tuple[Step, ...], str, Sequence[str] | None], str]
"""Gets the steps that have run, the new observation and its admissible actions. Gives the action to run."""

NO_TURN = Turn((), (), ())  # For a reply whose tokens are not ours.


@dataclass(frozen=True)
class HistoryRequest(Request):
    """A request that also has the steps that have run, so that another agent can take the episode over."""

    steps: tuple[Step, ...] = ()


class HistoryRunner(EpisodeRunner):
    """An episode whose requests have its history."""

    def request(self, result: StepResult, /) -> HistoryRequest:
        steps = tuple(answer.step for answer in self.answers)
        return HistoryRequest(**vars(super().request(result)), steps=steps)


def is_escalated(steps: Sequence[Step]) -> bool:
    """Whether a stronger agent has taken over. It then plays to the end of the episode."""
    return bool(steps) and bool(steps[-1].played_by)


def answer_by_key(
    policy: Answerer, requests: Mapping[Key, Request]
) -> Iterator[tuple[Key, Answer | NoAnswer]]:
    """`policy.answer` for requests that have keys of their own."""
    keys = list(requests)
    if keys:
        for index, answer in policy.answer(list(requests.values())):
            yield keys[index], answer


class StrongerAgent(Protocol):
    @property
    def name(self) -> str: ...

    def take_over(self, requests: Mapping[int, HistoryRequest]) -> Iterator[tuple[int, Answer | NoAnswer]]:
        """Answer each request. One with an empty context is of an episode that this agent has not seen yet."""
        ...


@dataclass(frozen=True)
class StrongerModel:
    """A run or a server. It reads the earlier steps under its own prompt, as if it had taken those actions."""

    name: str
    policy: Answerer

    def take_over(self, requests: Mapping[int, HistoryRequest]) -> Iterator[tuple[int, Answer | NoAnswer]]:
        contexts = {key: request.context for key, request in requests.items()}
        new = {key: request for key, request in requests.items() if request.context == Context()}
        for depth in range(max((len(request.steps) for request in new.values()), default=0)):
            earlier = {
                key: _earlier_request(request, depth, contexts[key])
                for key, request in new.items()
                if depth < len(request.steps)
            }
            for key, answer in answer_by_key(self.policy, earlier):
                assert isinstance(answer, Answer)  # No server is called for an action that is given.
                contexts[key] = answer.context
        caught_up = {key: replace(request, context=contexts[key]) for key, request in requests.items()}
        yield from answer_by_key(self.policy, caught_up)


def _earlier_request(request: HistoryRequest, depth: int, context: Context) -> Request:
    step, steps_left = request.steps[depth], request.steps_left + len(request.steps) - depth
    return Request(context, step.observation, step.admissible, steps_left, request.rng, action=step.action)


@dataclass(frozen=True)
class StrongerFunction:
    """The user's own function, which may call any model or ask a person."""

    name: str
    function: ActionFunction

    def take_over(self, requests: Mapping[int, HistoryRequest]) -> Iterator[tuple[int, Answer | NoAnswer]]:
        for key, request in requests.items():
            action = request.action
            if action is None:
                action = self.function(request.steps, request.observation, request.admissible)
            if not isinstance(action, str):
                raise InputError(
                    f"--escalate: {self.name} returned {action!r:.60}. Return the action as text."
                )
            yield key, Answer(replace(request.step(""), action=action), NO_TURN, Context())


class Escalator:
    """A policy whose episodes go to `stronger` from the first step that `gate` refuses.

    Its requests have to be `HistoryRequest`s.
    """

    def __init__(self, policy: Answerer, gate: Gate, stronger: StrongerAgent) -> None:
        self._policy, self._gate, self._stronger = policy, gate, stronger

    def provenance(self, env: str = "", split: str = "") -> Provenance:
        return self._policy.provenance(env, split)

    def answer(self, requests: Sequence[Request]) -> Iterator[tuple[int, Answer | NoAnswer]]:
        own: dict[int, HistoryRequest] = {}
        handed: dict[int, HistoryRequest] = {}
        for index, request in enumerate(requests):
            assert isinstance(request, HistoryRequest)
            (handed if is_escalated(request.steps) else own)[index] = request

        refused: dict[int, Answer] = {}
        for index, answer in answer_by_key(self._policy, own):
            if isinstance(answer, Answer) and refuses(self._gate, own[index], answer.step):
                refused[index], handed[index] = answer, replace(own[index], context=Context())
            else:
                yield index, answer

        for index, answer in self._stronger.take_over(handed):
            yield index, self._marked(answer, refused.get(index)) if isinstance(answer, Answer) else answer

    def _marked(self, answer: Answer, refused: Answer | None) -> Answer:
        """The stronger agent's answer, without whatever could pass for the first agent's."""
        theirs = answer.step
        step = Step(
            theirs.observation,
            theirs.action,
            confidence=None,
            reply=theirs.reply,
            admissible=theirs.admissible,
            prompt_cut=theirs.prompt_cut,
            reply_cut=theirs.reply_cut,
            played_by=self._stronger.name,
        )
        if refused is None:
            return Answer(step, NO_TURN, answer.context)
        ours = refused.step
        step = replace(step, confidence=ours.confidence, scores=ours.scores, refused_action=ours.action)
        return Answer(step, NO_TURN, answer.context, refused.signals)


def refuses(gate: Gate | None, request: HistoryRequest, step: Step) -> bool:
    """Whether the gate refuses the step. It judges only the first agent's own actions."""
    if gate is None or request.action is not None or step.played_by:
        return False
    return not gate.passes(score_of(step, gate.score), len(request.steps))
