"""Playing many episodes at once, turn by turn."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np

from ..envs.base import StepResult
from ..envs.runner import EnvFailure
from ..episodes.records import Episode, LostEpisode, Provenance
from ..episodes.turns import Attempt, Group
from ..policy.decoding.chat import Context
from ..policy.exchange import Answer, Answerer, NoAnswer, Request
from .env_pool import EnvPool, Split
from .seeds import Seed

Result = Attempt | LostEpisode


class EpisodeRunner:
    """An episode under way. Gated, replayed and forked episodes each change a method or two."""

    def __init__(
        self, split: Split, task_id: str, attempt: int, seed: Seed, draw_number: bool = False
    ) -> None:
        self.split, self.task_id, self.attempt = split, task_id, attempt
        self.rng = np.random.default_rng((*seed, attempt))
        self.env_seed = int(self.rng.integers(2**31))
        self.context, self._draw_number = Context(), draw_number
        self.answers: list[Answer] = []
        self.env: Any = None

    def open(self) -> None:
        self.env.send("reset", self.split.name, self.task_id, self.env_seed)

    def look(self) -> StepResult:
        return self.env.receive()

    def request(self, scene: StepResult) -> Request:
        steps_left = self.split.max_steps - len(self.answers)
        return Request(
            self.context, scene.text, scene.admissible, steps_left, self.rng, draw_number=self._draw_number
        )

    def take(self, answer: Answer) -> None:
        self.context = answer.context
        # Without its context, whose text and cache would pile up turn after turn.
        self.answers.append(Answer(answer.step, answer.turn, Context(), answer.signals))
        self.act(answer.step.action)

    def act(self, action: str) -> None:
        self.env.send("step", action)

    def episode(self, scene: StepResult, provenance: Provenance) -> Episode:
        steps = tuple(answer.step for answer in self.answers)
        return Episode(
            self.task_id, self.attempt, bool(scene.success), steps, scene.timed_out, provenance=provenance
        )


def play(
    policy: Answerer, envs: EnvPool, split: Split, games: Iterable[EpisodeRunner], together: int = 1
) -> Iterator[Result]:
    """Results in the order of `games`. They begin `together` at a time, so that they can share a prompt."""
    provenance = policy.provenance(split.version, split.name)
    waiting, free = enumerate(games), deque(envs.runners)
    together = min(together, len(free))
    live: dict[int, EpisodeRunner] = {}
    results: dict[int, Result] = {}
    due = 0

    def end(number: int, outcome: StepResult | str) -> None:
        game = live.pop(number)
        free.appendleft(game.env)
        if isinstance(outcome, str):
            results[number] = LostEpisode(game.task_id, game.attempt, outcome)
        else:
            turns = tuple(answer.turn for answer in game.answers)
            signals = tuple(answer.signals for answer in game.answers)
            results[number] = Attempt(game.episode(outcome, provenance), turns, signals)

    while True:
        for number, game in islice(waiting, len(free) // together * together):
            live[number], game.env = game, free.popleft()
            game.open()
        if not live:
            return

        requests: dict[int, Request] = {}
        for number, game in list(live.items()):
            try:
                scene = game.look()
            except EnvFailure as error:
                end(number, str(error))
                continue
            if scene.over:
                end(number, scene)
            else:
                requests[number] = game.request(scene)

        # Each environment steps as soon as its action is written, while the model is still at the others.
        numbers = list(requests)
        for index, answer in policy.answer(list(requests.values())):
            if isinstance(answer, NoAnswer):
                end(numbers[index], answer.error)
            else:
                live[numbers[index]].take(answer)

        while due in results:
            yield results.pop(due)
            due += 1


def runners_for(
    split: Split, tasks: Sequence[tuple[str, Seed]], attempts: int, draw_number: bool = False
) -> Iterator[EpisodeRunner]:
    return (
        EpisodeRunner(split, task_id, attempt, seed, draw_number)
        for task_id, seed in tasks
        for attempt in range(attempts)
    )


def play_groups(
    policy: Answerer,
    envs: EnvPool,
    split: Split,
    tasks: Sequence[tuple[str, Seed]],
    attempts: int,
    draw_number: bool = False,
) -> Iterator[Group]:
    results = play(policy, envs, split, runners_for(split, tasks, attempts, draw_number), together=attempts)
    while group := list(islice(results, attempts)):
        yield Group(
            attempts=tuple(result for result in group if isinstance(result, Attempt)),
            lost=tuple(result for result in group if isinstance(result, LostEpisode)),
        )
