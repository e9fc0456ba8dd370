"""A trained agent, for the user's own loop."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ..common.errors import InputError
from ..episodes.messages import as_observation
from ..episodes.records import Provenance, Step
from ..gate.gate import Gate
from ..policy.decoding.chat import Context
from ..policy.exchange import Answer, NoAnswer
from .escalation import ActionFunction, HistoryRequest, is_escalated, refuses
from .player import Player, Uses, as_gate, load_player

Observation = str | Sequence[Mapping[str, Any]]  # Text, or chat messages.


class Agent:
    """One loaded model. `reset` and `act` play an episode at a time, and `start` and `act_many` any number.

    Attributes:
        max_steps: The most steps that an episode may have. The prompt counts down from it.
        conversation: The episode that `act` plays.
    """

    def __init__(self, player: Player, seed: int | None = None) -> None:
        self._player, self.max_steps = player, player.local.prompt.max_steps
        self._rng = np.random.default_rng(seed)
        self._lock = threading.Lock()  # The KV cache takes one batch at a time.
        self.reset()

    @classmethod
    def load(
        cls,
        path: str | Path,
        *,
        estimators: Sequence[str | Path] = (),
        gate: str | Path | Gate | None = None,
        best_of: int = 1,
        choose: str = "stated",
        escalate: str | Path | ActionFunction | None = None,
        escalate_model: str | None = None,
        temperature: float | None = None,
        device: str | None = None,
        model: str | None = None,
        seed: int | None = None,
    ) -> "Agent":
        """Load an agent with the prompt and the decoding that it was trained with.

        Args:
            path: A run, its adapter, a checkpoint, an export, or an export's name on the Hugging Face Hub.
            estimators: Files or folders that `baselines` saved. Each adds its score to the steps' `scores`.
            gate: A gate or its file. A step that it refuses sets the conversation's `handoff`.
            best_of: Write this many candidates at each step, and take one of them.
            choose: The score that picks the candidate, or "vote" for the commonest action.
            escalate: The agent that takes an episode over when the gate refuses: a run, a server's URL, a
                function or its `module:name`.
            escalate_model: The model's name on that server, if it has several.
            temperature: By default, the one that the gate was fitted at, or else training's. 0 is greedy.
            device: A torch device. By default, the GPU if there is one.
            model: Where the base model is, if it has moved since training.
            seed: Makes the sampled actions repeatable.
        """
        uses = Uses(as_gate(gate), best_of, choose, escalate, escalate_model)
        return cls(load_player(path, uses, estimators, temperature, device, model), seed)

    @property
    def provenance(self) -> Provenance:
        """What a gate checks."""
        return self._player.policy.provenance()

    def reset(self) -> None:
        """Begin a new episode for `act`."""
        self.conversation = Conversation(self, self._rng)

    def act(self, observation: Observation, admissible: Sequence[str] | None = None) -> Step:
        """`Conversation.act`, on the episode that `reset` began."""
        return self.conversation.act(observation, admissible)

    def replace_action(self, action: str) -> Step:
        """`Conversation.replace_action`, on the episode that `reset` began."""
        return self.conversation.replace_action(action)

    def start(self, seed: int | None = None) -> "Conversation":
        """Begin one more episode. Its draws come from `seed` if that is given, whatever it is batched with."""
        return Conversation(self, self._rng.spawn(1)[0] if seed is None else np.random.default_rng(seed))

    def act_many(
        self,
        conversations: Sequence["Conversation"],
        observations: Sequence[Observation],
        admissible: Sequence[Sequence[str] | None] | None = None,
    ) -> list[Step]:
        """Take a step in each conversation, all in one batch. If it raises, none of them has moved.

        Args:
            conversations: Episodes that this agent's `start` began, each at most once.
            observations: One for each conversation.
            admissible: For each conversation, its admissible actions or None.
        """
        admissible = [None] * len(conversations) if admissible is None else admissible
        distinct = {each for each in conversations if each._agent is self}
        if not len(distinct) == len(conversations) == len(observations) == len(admissible):
            raise InputError(
                "act_many takes conversations that this agent started, each once, and for each of them one "
                "observation and one list of admissible actions."
            )
        asked = zip(conversations, observations, admissible, strict=True)
        return self._answer(conversations, [each._request(seen, actions) for each, seen, actions in asked])

    def _answer(
        self, conversations: Sequence["Conversation"], requests: Sequence[HistoryRequest]
    ) -> list[Step]:
        answers: dict[int, Answer] = {}
        with self._lock:
            for index, answer in self._player.policy.answer(requests):
                if isinstance(answer, NoAnswer):
                    raise ConnectionError(f"The stronger agent's server gave no answer: {answer.error}")
                answers[index] = answer
        for index, (conversation, request) in enumerate(zip(conversations, requests, strict=True)):
            conversation._take(request, answers[index])
            conversation.handoff = refuses(self._player.uses.gate, request, answers[index].step)
        return [conversation.steps[-1] for conversation in conversations]


class Conversation:
    """One episode of an `Agent`. Its part of the KV cache is freed when it is dropped.

    Attributes:
        steps: The steps so far.
        handoff: Whether the gate refused the last step, whose action should then not run.
    """

    def __init__(self, agent: Agent, rng: np.random.Generator) -> None:
        self.steps: tuple[Step, ...] = ()
        self.handoff = False
        self._agent, self._rng, self._context = agent, rng, Context()
        self._last_request: HistoryRequest | None = None

    @property
    def escalated(self) -> bool:
        """Whether the stronger agent has taken over."""
        return is_escalated(self.steps)

    def act(self, observation: Observation, admissible: Sequence[str] | None = None) -> Step:
        """The next step: its `action`, and the `confidence` that the episode will succeed (None if unreadable).

        Args:
            observation: Text, or a list of chat messages.
            admissible: The actions to choose from, if the environment lists them.
        """
        return self._agent.act_many([self], [observation], [admissible])[0]

    def replace_action(self, action: str) -> Step:
        """Say that `action` runs in place of the last step's. Later turns read it as the agent's own.

        Returns the step that replaces the last one, with the agent's confidence after this action.
        """
        if self._last_request is None or not isinstance(action, str):
            raise InputError("replace_action takes the text of an action, after act() has given a step.")
        return self._agent._answer([self], [replace(self._last_request, action=action)])[0]

    def _request(self, observation: Observation, admissible: Sequence[str] | None) -> HistoryRequest:
        steps_left = self._agent.max_steps - len(self.steps)
        if steps_left < 1:
            raise InputError(
                f"This episode has used its {self._agent.max_steps} steps, which the confidence counts on. "
                "Call reset() or start() to begin another."
            )
        observation = as_observation(observation)
        return HistoryRequest(self._context, observation, admissible, steps_left, self._rng, steps=self.steps)

    def _take(self, request: HistoryRequest, answer: Answer) -> None:
        step = answer.step if request.action is None else replace(answer.step, action=request.action)
        self.steps, self._context = (*request.steps, step), answer.context
        self._last_request = replace(request, admissible=step.admissible)  # The caller may reuse its list.
