"""Playing many episodes at once, turn by turn."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np

from ..envs.base import Scene
from ..envs.seat import SeatLost
from ..episodes.records import Episode, LostEpisode, Provenance, Step
from ..episodes.turns import Attempt, Group, Turn
from ..policy.chat import Context
from ..policy.policy import Answer, Policy, Request
from .arena import Arena, Split
from .seeds import Seed

Result = Attempt | LostEpisode


@dataclass
class Game:
    """An episode under way."""

    task_id: str
    attempt: int
    seed: Seed
    context: Context = field(default_factory=Context)
    steps: list[Step] = field(default_factory=list)
    turns: list[Turn] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.rng = np.random.default_rng((*self.seed, self.attempt))
        self.env_seed = int(self.rng.integers(2**31))

    def open(self, seat: Any, split: Split) -> None:
        seat.send("reset", split.name, self.task_id, self.env_seed)

    def take(self, answer: Answer, seat: Any) -> None:
        self.context = answer.context
        self.steps.append(answer.step)
        self.turns.append(answer.turn)
        seat.send("step", answer.step.action)

    def finish(self, scene: Scene, provenance: Provenance) -> Attempt:
        episode = Episode(
            self.task_id,
            self.attempt,
            bool(scene.success),
            tuple(self.steps),
            scene.timed_out,
            provenance=provenance,
        )
        return Attempt(episode, tuple(self.turns))


def play(
    policy: Policy, arena: Arena, split: Split, games: Iterable[Game], together: int = 1
) -> Iterator[Result]:
    """Results in the order of `games`. They begin `together` at a time, so that they can share a prompt."""
    provenance = policy.provenance(split.version, split.name)
    waiting, free = enumerate(games), deque(arena.seats)
    together = min(together, len(free))
    live: dict[int, tuple[Game, Any]] = {}
    results: dict[int, Result] = {}
    due = 0
    while True:
        for number, game in islice(waiting, len(free) // together * together):
            live[number] = game, free.popleft()
            game.open(live[number][1], split)
        if not live:
            return

        requests: dict[int, Request] = {}
        for number, (game, seat) in list(live.items()):
            try:
                scene: Scene = seat.receive()
            except SeatLost as error:
                results[number] = LostEpisode(game.task_id, game.attempt, str(error))
            else:
                if not scene.over:
                    steps_left = split.max_steps - len(game.steps)
                    requests[number] = Request(
                        game.context, scene.text, scene.admissible, steps_left, game.rng
                    )
                    continue
                results[number] = game.finish(scene, provenance)
            free.appendleft(live.pop(number)[1])

        # Each environment steps as soon as its action is written, while the model is still at the others.
        asked = [live[number] for number in requests]
        for index, answer in policy.answer(list(requests.values())):
            game, seat = asked[index]
            game.take(answer, seat)

        while due in results:
            yield results.pop(due)
            due += 1


def play_groups(
    policy: Policy, arena: Arena, split: Split, tasks: Sequence[tuple[str, Seed]], attempts: int
) -> Iterator[Group]:
    games = (Game(task_id, attempt, seed) for task_id, seed in tasks for attempt in range(attempts))
    results = play(policy, arena, split, games, together=attempts)
    while group := list(islice(results, attempts)):
        yield Group(
            attempts=tuple(result for result in group if isinstance(result, Attempt)),
            lost=tuple(result for result in group if isinstance(result, LostEpisode)),
        )
