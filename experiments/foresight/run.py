"""Forking episodes to find the true chance at a step, after the agent's own action and after a mistake."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from statistics import fmean

import numpy as np

from ...common.errors import InputError
from ...common.progress import progress
from ...common.ranks import Ranks
from ...config.loading import Overrides
from ...config.runs import open_run
from ...config.settings import Settings
from ...envs.base import StepResult
from ...envs.runner import Past
from ...episodes.turns import Attempt
from ...policy.exchange import Answer, Request
from ...policy.policy import Policy
from ...rollouts.env_pool import EnvPool, Split
from ...rollouts.play import EpisodeRunner, play
from ...rollouts.scorer import Scorer
from ...rollouts.seeds import Purpose, Seed, judged_tasks
from ...rollouts.setup import load_policy, prepare_tasks
from .analysis import Foresight, Forked, Moment, judge_foresight


def foresight(
    source: str | Path | Settings,
    overrides: Overrides | None = None,
    *,
    split: str = "test",
    tasks: int = 20,
    attempts: int = 4,
    steps: Sequence[int] = (0, 1, 2),
    forks: int = 32,
    estimators: Sequence[str | Path] = (),
) -> Foresight:
    """Continue each of these steps 2 x `forks` times, and a forced mistake in its place `forks` times."""
    if forks < 2 or min(tasks, attempts) < 1 or min(steps, default=-1) < 0:
        raise InputError(
            "foresight needs 2 or more --forks, 1 or more --tasks and --attempts, and --steps from 0."
        )
    opened = open_run(source, overrides)
    settings, ranks = opened.settings, Ranks()
    with EnvPool(settings.env, settings.compute) as envs:
        played = envs.split(split)
        policy = load_policy(settings, played, ranks, prompt=opened.prompt)
        forker = _Forker(policy, Scorer.over(policy, estimators), envs, played, forks)
        chosen = judged_tasks(forker.scorer.unseen(played.task_ids), settings.seed, tasks)
        prepare_tasks(envs, played, [task_id for task_id, _ in chosen], ranks)
        moments = [
            moment
            for task_id, seed in progress(chosen, "forks", len(chosen))
            for moment in forker.moments(task_id, seed, attempts, steps)
        ]
    if not moments:
        raise InputError(
            f"No episode reached step {min(steps)} ({forker.lost} were lost). Choose earlier --steps."
        )
    kinds = {name: kind.probability for name, kind in forker.scorer.kinds.items()}
    return judge_foresight(moments, kinds, forks, forker.lost)


class _Trunk(EpisodeRunner):
    """An episode that keeps each step's request and answer, and with them its place in the cache."""

    def __init__(self, split: Split, task_id: str, attempt: int, seed: Seed) -> None:
        super().__init__(split, task_id, attempt, seed)
        self.requests: list[Request] = []
        self.kept: list[Answer] = []

    def request(self, scene: StepResult) -> Request:
        self.requests.append(super().request(scene))
        return self.requests[-1]

    def take(self, answer: Answer) -> None:
        self.kept.append(answer)
        super().take(answer)

    def past(self, step: int) -> Past:
        taken = [(answer.step.observation, answer.step.action) for answer in self.kept[:step]]
        return [*taken, (self.kept[step].step.observation, None)]


class _Fork(EpisodeRunner):
    """Goes on from just after `answer`, which stands at `step` of the trunk."""

    def __init__(self, trunk: _Trunk, step: int, answer: Answer, number: int, seed: Seed) -> None:
        super().__init__(trunk.split, trunk.task_id, number, seed)
        self.context, self.answers = answer.context, [*trunk.answers[:step], answer]
        self._start = trunk.env_seed, trunk.past(step), answer.step.action

    def open(self) -> None:
        self.env.send("fork", self.split.name, self.task_id, *self._start, self.env_seed)


@dataclass
class _Forker:
    policy: Policy
    scorer: Scorer
    envs: EnvPool
    split: Split
    forks: int
    lost: int = 0

    def moments(self, task_id: str, seed: Seed, attempts: int, steps: Sequence[int]) -> Iterator[Moment]:
        trunks = [_Trunk(self.split, task_id, attempt, seed) for attempt in range(attempts)]
        results = list(play(self.scorer, self.envs, self.split, trunks, attempts))
        success = {r.episode.attempt: r.episode.success for r in results if isinstance(r, Attempt)}
        self.lost += attempts - len(success)
        places = [(t, step) for t in trunks if t.attempt in success for step in steps if step < len(t.kept)]
        own = self._continue([(t, step, t.kept[step]) for t, step in places], 2 * self.forks, (*seed, 0))
        mistakes = self._mistakes(places, seed)
        wrong = self._continue(
            [(*places[at], answer) for at, answer in mistakes.items()], self.forks, (*seed, 1)
        )
        after_mistake = dict(zip(mistakes, wrong, strict=True))
        for at, ((trunk, step), forked) in enumerate(zip(places, own, strict=True)):
            if forked:
                yield Moment(
                    task_id, trunk.attempt, step, success[trunk.attempt], forked, after_mistake.get(at)
                )

    def _mistakes(self, places: list[tuple[_Trunk, int]], seed: Seed) -> dict[int, Answer]:
        """By place: the model made to write an admissible action that is neither its own nor the oracle's."""
        rng = np.random.default_rng((*seed, Purpose.FORK))
        calls = [(self.split.name, trunk.task_id, trunk.env_seed, trunk.past(step)) for trunk, step in places]
        requests: dict[int, Request] = {}
        for at, ((trunk, step), best) in enumerate(
            zip(places, list(self.envs.each("advise", calls)), strict=True)
        ):
            request, answer = trunk.requests[step], trunk.kept[step]
            if others := [
                action for action in request.admissible or () if action not in (best, answer.step.action)
            ]:
                thought, action = self.policy.grammar.script(
                    others[rng.integers(len(others))], request.admissible
                )
                context = replace(request.context, kv=answer.context.kv)
                requests[at] = replace(request, context=context, rng=rng, script=thought + action)
        answers = sorted(self.scorer.answer(list(requests.values())), key=lambda pair: pair[0])
        return {
            at: answer
            for at, (_, answer) in zip(requests, answers, strict=True)
            if isinstance(answer, Answer)
        }

    def _continue(
        self, starts: list[tuple[_Trunk, int, Answer]], count: int, seed: Seed
    ) -> list[Forked | None]:
        games = (
            _Fork(trunk, step, answer, number, (*seed, Purpose.FORK, trunk.attempt, step))
            for trunk, step, answer in starts
            for number in range(count)
        )
        results = play(self.policy, self.envs, self.split, games, together=count)
        found: list[Forked | None] = []
        for _, step, answer in starts:
            ended = [result.episode for result in islice(results, count) if isinstance(result, Attempt)]
            self.lost += count - len(ended)
            later = [
                c
                for episode in ended
                for s in episode.steps[step + 1 : step + 2]
                if (c := s.confidence) is not None
            ]
            scores = {"stated": answer.step.confidence, **answer.step.scores}
            wins = tuple(episode.success for episode in ended)
            found.append(
                Forked(answer.step.action, scores, wins, fmean(later) if later else None)
                if len(wins) > 1
                else None
            )
        return found
