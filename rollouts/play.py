"""Playing many episodes at once: the model answers a batch of observations, and each environment steps."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from ..envs.base import StepResult
from ..envs.runner import EnvFailure, ReplayFailure
from ..episodes.records import Episode, LostEpisode, Provenance
from ..episodes.turns import Attempt, Group
from ..policy.decoding.chat import Context
from ..policy.exchange import Answer, Answerer, NoAnswer, Request
from .env_pool import EnvPool, Split
from .seeds import Seed
from .stragglers import StragglerPolicy

Result = Attempt | LostEpisode


class EpisodeRunner:
    """An episode under way. Gated, replayed and forked episodes each change a method or two.

    `play` calls `open`, then `look`, `request` and `take` at each step, and `episode` at the end.

    Args:
        split: The split that the task is in.
        task_id: The task to play.
        attempt: Which of the task's episodes this is.
        seed: With `attempt`, it decides every random draw of the model and the environment.
        draw_number: Sample the confidence, where otherwise the likeliest is stated.
    """

    def __init__(
        self, split: Split, task_id: str, attempt: int, seed: Seed, draw_number: bool = False
    ) -> None:
        self.split, self.task_id, self.attempt = split, task_id, attempt
        self.rng = np.random.default_rng((*seed, attempt))
        self.env_seed = int(self.rng.integers(2**31))
        self.context, self._draw_number = Context(), draw_number
        self.answers: list[Answer] = []
        self.rewards: dict[int, float] = {}  # By step, where the environment is graded.
        self.env: Any = None  # The pool's runner, which `play` lends to this episode.

    def open(self) -> None:
        """Begin the environment's reset."""
        self.env.send("reset", self.split.name, self.task_id, self.env_seed)

    def look(self) -> StepResult:
        """Wait for the result of the reset or of the last action."""
        result = self.env.receive()
        if result.reward is not None:
            self.rewards[len(self.answers) - 1] = result.reward
        return result

    def request(self, result: StepResult, /) -> Request:
        """What to ask of the policy, given the environment's latest result."""
        steps_left = self.split.max_steps - len(self.answers)
        return Request(
            self.context, result.text, result.admissible, steps_left, self.rng, draw_number=self._draw_number
        )

    def take(self, answer: Answer) -> None:
        """Keep the policy's answer, and act on it."""
        self.context = answer.context
        # It is kept without its context, whose text and cache would pile up turn after turn.
        self.answers.append(replace(answer, context=Context()))
        self.act(answer.step.action)

    def act(self, action: str) -> None:
        """Begin the environment's step."""
        self.env.send("step", action)

    def episode(self, last: StepResult, provenance: Provenance, /) -> Episode:
        """The record of the episode, which ended with `last`."""
        steps = tuple(answer.step for answer in self.answers)
        return Episode(
            self.task_id,
            self.attempt,
            bool(last.success),
            steps,
            truncated=last.truncated,
            provenance=provenance,
            error=last.error,
        )


def play(
    policy: Answerer, envs: EnvPool, split: Split, runners: Iterable[EpisodeRunner], together: int = 1
) -> Iterator[Result]:
    """Play the episodes, and yield their results in the order of `runners`.

    An environment that breaks after the agent has acted fails the episode. Only a failed reset or a model
    server's outage gives a `LostEpisode`.

    Args:
        policy: What answers the observations.
        envs: As many episodes run at once as it has runners.
        split: The split that is played.
        runners: One for each episode.
        together: Episodes begin this many at a time, so that attempts at a task can share their prompt.
    """
    for finished in _play(policy, envs, split, runners, together):
        yield from _with_rewards([finished])


def runners_for(
    split: Split, tasks: Sequence[tuple[str, Seed]], attempts: int, draw_number: bool = False
) -> Iterator[EpisodeRunner]:
    """`attempts` episodes of each task, task by task."""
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
    """Play each task, given with its seed, `attempts` times, and yield a group for each in order."""
    finished = _play(policy, envs, split, runners_for(split, tasks, attempts, draw_number), attempts)
    while results := _with_rewards(list(islice(finished, attempts))):
        yield Group(
            attempts=tuple(result for result in results if isinstance(result, Attempt)),
            lost=tuple(result for result in results if isinstance(result, LostEpisode)),
        )


_Finished = tuple[Result, dict[int, float]]  # With the rewards that the environment paid, by step.


def _play(
    policy: Answerer, envs: EnvPool, split: Split, runners: Iterable[EpisodeRunner], together: int
) -> Iterator[_Finished]:
    """The rollout loop: start episodes on free environments, collect observations, and answer them in a batch."""
    provenance = policy.provenance(split.version, split.name)
    waiting, free_envs = enumerate(runners), deque(envs.runners)
    together = min(together, len(free_envs))
    stragglers = StragglerPolicy()
    running: dict[int, EpisodeRunner] = {}
    finished: dict[int, _Finished] = {}
    next_to_yield = 0

    def finish(number: int, ending: StepResult | LostEpisode) -> None:
        runner = running.pop(number)
        free_envs.appendleft(runner.env)
        if isinstance(ending, LostEpisode):
            finished[number] = ending, {}
        else:
            turns = tuple(answer.turn for answer in runner.answers)
            signals = tuple(answer.signals for answer in runner.answers)
            finished[number] = Attempt(runner.episode(ending, provenance), turns, signals), runner.rewards

    while True:
        for number, runner in islice(waiting, len(free_envs) // together * together):
            running[number], runner.env = runner, free_envs.popleft()
            runner.open()
        if not running:
            return

        late = stragglers.wait(runner.env for runner in running.values()) if split.can_stall else set()
        if late:
            envs.warn_once(
                "straggler",
                "Some environments are slow to answer, so the other episodes go on without them. Batches then "
                "depend on timing, and a repeat of this run can differ by rounding.",
            )
        requests: dict[int, Request] = {}
        for number, runner in list(running.items()):
            if runner.env in late:
                continue
            result = _next_result(runner, envs)
            if isinstance(result, LostEpisode) or result.done:
                finish(number, result)
            else:
                requests[number] = runner.request(result)

        # Each environment steps as soon as its action is written, while the model is still at the others.
        numbers = list(requests)
        for index, answer in policy.answer(list(requests.values())):
            runner = running[numbers[index]]
            if isinstance(answer, NoAnswer):
                finish(numbers[index], LostEpisode(runner.task_id, runner.attempt, answer.error))
            else:
                runner.take(answer)

        while next_to_yield in finished:
            yield finished.pop(next_to_yield)
            next_to_yield += 1


def _next_result(runner: EpisodeRunner, envs: EnvPool) -> StepResult | LostEpisode:
    """The environment's next result. A crash after an action is a failure, since dropping it would flatter."""
    try:
        return runner.look()
    except EnvFailure as failure:
        has_acted = bool(runner.answers) and not isinstance(failure, ReplayFailure)
        if has_acted:
            what = "after an action. Such episodes count as failures"
        else:
            what = "before the agent had acted. Such episodes are counted as lost, and not scored"
        envs.warn_once(
            what,
            f"The environment broke on task {runner.task_id!r} {what}. Each is saved with its error, and "
            f"this is the first:\n{failure.details}",
        )
        if has_acted:
            return StepResult("", done=True, error=str(failure))
        return LostEpisode(runner.task_id, runner.attempt, str(failure))


def _with_rewards(group: Sequence[_Finished]) -> list[Result]:
    """The results, with each step's reward recorded if any of them was paid more than plain success.

    It is all of a group or none, since its episodes are compared with each other.
    """
    if not any(isinstance(result, Attempt) and _is_graded(result.episode, paid) for result, paid in group):
        return [result for result, _ in group]
    results: list[Result] = []
    for result, paid in group:
        if isinstance(result, Attempt):
            steps = enumerate(result.episode.steps)
            rewarded = tuple(replace(step, reward=paid.get(index, 0.0)) for index, step in steps)
            result = replace(result, episode=replace(result.episode, steps=rewarded))
        results.append(result)
    return results


def _is_graded(episode: Episode, paid: dict[int, float]) -> bool:
    """Whether it was paid anything other than nothing at all, or 1 at the end for a success."""
    nonzero = {index: reward for index, reward in paid.items() if reward}
    plain_success = episode.success and nonzero == {len(episode.steps) - 1: 1.0}
    return bool(nonzero) and not plain_success
