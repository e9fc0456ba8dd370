"""Forking episodes to find the true chance at a step, after the agent's own action and after a mistake."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from statistics import fmean

import numpy as np

from ...common.errors import InputError
from ...common.progress import progress
from ...config.loading import Overrides
from ...config.runs import open_run
from ...config.settings import Settings
from ...envs.base import StepResult
from ...envs.runner import Past
from ...episodes.records import Episode
from ...episodes.turns import Attempt
from ...policy.exchange import Answer, Request
from ...policy.policy import Policy
from ...rollouts.env_pool import EnvPool, Split
from ...rollouts.play import EpisodeRunner, Result, play
from ...rollouts.scorer import Scorer
from ...rollouts.seeds import Purpose, Seed
from ...rollouts.session import open_session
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
    """Estimate the true chance of success at some steps by forking episodes, and judge each score against it.

    Args:
        source: A run, a checkpoint, or a preset, TOML file or settings for an untrained model.
        overrides: Settings to change, by their dotted names.
        split: `train`, `validation` or `test`.
        tasks: Play the split's first so many.
        attempts: Episodes for each task.
        steps: The steps to fork at, counted from 0.
        forks: Each step is continued twice this many times, and a forced mistake in its place this many.
        estimators: Files or folders that `baselines` saved, to judge beside the stated confidence.
    """
    if forks < 2 or min(tasks, attempts) < 1 or min(steps, default=-1) < 0:
        raise InputError(
            "foresight needs 2 or more --forks, 1 or more --tasks and --attempts, and --steps from 0."
        )
    with open_session(open_run(source, overrides), split) as session:
        policy = session.load_policy()
        forker = _Forker(policy, Scorer.over(policy, estimators), session.envs, session.split, forks)
        chosen = session.choose_tasks(tasks, forker.scorer.unseen(session.split.task_ids))
        session.prepare(chosen)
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
    return judge_foresight(moments, kinds, forks, forker.lost, forker.crashed)


class _Trunk(EpisodeRunner):
    """The episode that is forked. It keeps each step's request and answer, and so their KV cache."""

    def __init__(self, split: Split, task_id: str, attempt: int, seed: Seed) -> None:
        super().__init__(split, task_id, attempt, seed)
        self.requests: list[Request] = []
        self.kept: list[Answer] = []

    def request(self, observed: StepResult) -> Request:
        self.requests.append(super().request(observed))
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
    crashed: int = 0

    def moments(self, task_id: str, seed: Seed, attempts: int, steps: Sequence[int]) -> Iterator[Moment]:
        """Play a task's attempts, and fork each of them at `steps`."""
        trunks = [_Trunk(self.split, task_id, attempt, seed) for attempt in range(attempts)]
        played = self._episodes(play(self.scorer, self.envs, self.split, trunks, attempts))
        success = {episode.attempt: episode.success for episode in played}
        places = [(t, step) for t in trunks if t.attempt in success for step in steps if step < len(t.kept)]
        own_starts = [(trunk, step, trunk.kept[step]) for trunk, step in places]
        after_own = self._continue(own_starts, 2 * self.forks, (*seed, 0))
        mistakes = self._mistakes(places, seed)
        wrong_starts = [(*places[at], answer) for at, answer in mistakes.items()]
        after_mistake = dict(zip(mistakes, self._continue(wrong_starts, self.forks, (*seed, 1)), strict=True))
        for at, (trunk, step) in enumerate(places):
            if own := after_own[at]:
                yield Moment(task_id, trunk.attempt, step, success[trunk.attempt], own, after_mistake.get(at))

    def _episodes(self, results: Iterable[Result]) -> list[Episode]:
        """Those that have an outcome, which a crashed one has: it failed. Lost and crashed ones are counted."""
        results = list(results)
        episodes = [result.episode for result in results if isinstance(result, Attempt)]
        self.lost += len(results) - len(episodes)
        self.crashed += sum(bool(episode.error) for episode in episodes)
        return episodes

    def _mistakes(self, places: list[tuple[_Trunk, int]], seed: Seed) -> dict[int, Answer]:
        """By place: the model made to write an admissible action that is neither its own nor the oracle's."""
        rng = np.random.default_rng((*seed, Purpose.FORK))
        calls = [(self.split.name, trunk.task_id, trunk.env_seed, trunk.past(step)) for trunk, step in places]
        requests: dict[int, Request] = {}
        oracle_actions = list(self.envs.each("advise", calls))
        for at, (trunk, step) in enumerate(places):
            request, answer = trunk.requests[step], trunk.kept[step]
            others = [
                a for a in request.admissible or () if a not in (oracle_actions[at], answer.step.action)
            ]
            if others:
                mistake = others[rng.integers(len(others))]
                thought, action = self.policy.grammar.script(mistake, request.admissible)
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
        """Play `count` forks from each start. A start with fewer than two outcomes gives None."""
        runners = (
            _Fork(trunk, step, answer, number, (*seed, Purpose.FORK, trunk.attempt, step))
            for trunk, step, answer in starts
            for number in range(count)
        )
        results = play(self.policy, self.envs, self.split, runners, together=count)
        found: list[Forked | None] = []
        for _, step, answer in starts:
            ended = self._episodes(islice(results, count))
            next_steps = [episode.steps[step + 1] for episode in ended if len(episode.steps) > step + 1]
            stated_next = [each.confidence for each in next_steps if each.confidence is not None]
            scores = {"stated": answer.step.confidence, **answer.step.scores}
            wins = tuple(episode.success for episode in ended)
            forked = Forked(answer.step.action, scores, wins, fmean(stated_next) if stated_next else None)
            found.append(forked if len(wins) > 1 else None)
        return found
