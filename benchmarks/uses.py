"""What the number buys on unseen tasks: choosing among candidates, and escalating to a stronger agent.

python -m benchmarks.uses RUN --tasks 200 --best-of 4 --stronger oracle|STRONGER_RUN [--json]

Every arm plays each task once, from the same seed, and both agents are otherwise greedy. No model is asked the
same thing twice: arms share their steps for as long as they agree. The first agent plays each task once for all
thresholds, and the stronger one takes over only at the steps where some threshold would hand over.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import typer

from foresay.common.errors import InputError
from foresay.common.progress import progress
from foresay.config.loading import parse_overrides
from foresay.config.runs import open_run
from foresay.envs.base import StepResult, TaskEnv
from foresay.episodes.records import Episode, Provenance, Step
from foresay.episodes.turns import Attempt
from foresay.evaluation.report.section import Section, print_sections
from foresay.evaluation.resampling import Draws, Estimate, Floats, ratio
from foresay.evaluation.result import as_json
from foresay.policy.exchange import Answer, Answerer, Request
from foresay.rollouts.best_of import VOTE, candidate_requests, choose_candidate
from foresay.rollouts.escalation import HistoryRequest, StrongerModel
from foresay.rollouts.play import EpisodeRunner, play
from foresay.rollouts.player import load_local
from foresay.rollouts.scorer import Scorer, score_of
from foresay.rollouts.seeds import Seed
from foresay.rollouts.session import Session, Tasks, open_session
from foresay.scripts.options import set_up_libraries

GREEDY, STATED, RANDOM, ORACLE = "greedy", "stated", "random", "oracle"
HANDOFF_SCORES = (STATED, "logprob-mean", "logprob-sum", RANDOM)
BUDGETS = (0.15, 1 / 3, 0.6)  # Shares of the steps that the stronger agent takes when it plays alone.


class Memo:
    """A policy that answers each distinct request once. Sampled ones are alike only under the same seed."""

    def __init__(self, policy: Answerer) -> None:
        self._policy, self._provenance = policy, policy.provenance()
        self.answers: dict[Any, Any] = {}
        self.asked = 0  # The replies that the model has written.

    def provenance(self, env: str = "", split: str = "") -> Provenance:
        return self._provenance

    def answer(self, requests: Sequence[Request]) -> Iterator[tuple[int, Any]]:
        keys = list(map(self._key, requests))
        new = {key: request for key, request in zip(keys, requests, strict=True) if key not in self.answers}
        new_keys = list(new)
        for index, answer in self._policy.answer(list(new.values())) if new else ():
            self.answers[new_keys[index]] = answer
        self.asked += len(new)
        yield from enumerate(self.answers[key] for key in keys)

    @staticmethod
    def _key(request: Request) -> Any:
        is_sampled = not request.greedy and request.action is None
        seed = repr(request.rng.bit_generator.state) if is_sampled else None
        asked = request.observation, tuple(request.admissible or ()), request.steps_left, request.action
        return request.context.tokens, *asked, seed


@dataclass(frozen=True)
class ArmRequest(Request):
    arm: str = GREEDY


class ArmRunner(EpisodeRunner):
    def __init__(self, session: Session, task_id: str, seed: Seed, arm: str) -> None:
        super().__init__(session.split, task_id, 0, seed)
        self.arm = arm

    def request(self, result: StepResult, /) -> Request:
        return ArmRequest(**vars(super().request(result)), arm=self.arm)


@dataclass(frozen=True)
class Arms:
    """`BestOf` for every arm in one batch. The greedy arm is the best of one."""

    memo: Memo
    best_of: int

    def provenance(self, env: str = "", split: str = "") -> Provenance:
        return self.memo.provenance()

    def answer(self, requests: Sequence[Any]) -> Iterator[tuple[int, Answer]]:
        groups = [candidate_requests(each, 1 if each.arm == GREEDY else self.best_of) for each in requests]
        answers = iter(
            [answer for _, answer in self.memo.answer([each for group in groups for each in group])]
        )
        for index, (request, group) in enumerate(zip(requests, groups, strict=True)):
            candidates = [next(answers) for _ in group]
            choose = STATED if request.arm == GREEDY else request.arm
            yield index, candidates[choose_candidate([each.step for each in candidates], choose)]


class TakeOverRunner(EpisodeRunner):
    """Runs the first agent's `earlier` steps again with no model, and then asks the stronger agent."""

    def __init__(self, session: Session, task_id: str, seed: Seed, earlier: Sequence[Step]) -> None:
        super().__init__(session.split, task_id, 0, seed)
        self.earlier = tuple(earlier)

    def look(self) -> StepResult:
        result = super().look()
        if not self.answers:
            for step in self.earlier:
                _check_repeats(self.task_id, step, result.text)
                self.act(step.action)
                result = self.env.receive()
        return result

    def request(self, result: StepResult, /) -> Request:
        steps = (*self.earlier, *(answer.step for answer in self.answers))
        steps_left = self.split.max_steps - len(steps)
        return HistoryRequest(
            self.context, result.text, result.admissible, steps_left, self.rng, greedy=True, steps=steps
        )


@dataclass(frozen=True)
class TakingOver:
    memo: Memo

    def provenance(self, env: str = "", split: str = "") -> Provenance:
        return self.memo.provenance()

    def answer(self, requests: Sequence[Any]) -> Iterator[tuple[int, Any]]:
        return StrongerModel("stronger", self.memo).take_over(dict(enumerate(requests)))


Outcome = tuple[bool, int]  # Success, and the stronger agent's steps.


@dataclass(frozen=True)
class TaskResult:
    success: dict[str, bool]  # By arm.
    scores: dict[str, list[float]]  # Of the greedy arm's steps, by name.
    taken_over: dict[int, Outcome]  # By the step at which the stronger agent began.


def handoff_steps(scores: Sequence[float]) -> list[int]:
    """The steps that are the first below some threshold: those with a lower score than all before them."""
    return [step for step, score in enumerate(scores) if step == 0 or score < min(scores[:step])]


def play_tasks(
    session: Session,
    tasks: Tasks,
    first: Memo,
    stronger: Memo | TaskEnv | None,
    arms: Sequence[str],
    best_of: int,
) -> Iterator[TaskResult]:
    """Tasks on which any episode was lost are left out."""
    runners = [ArmRunner(session, task_id, seed, arm) for task_id, seed in tasks for arm in arms]
    played: dict[str, dict[str, Episode]] = defaultdict(dict)
    results = play(Arms(first, best_of), session.envs, session.split, runners, len(arms))
    for runner, result in zip(runners, results, strict=True):
        if isinstance(result, Attempt):
            played[runner.task_id][runner.arm] = result.episode
    first.answers.clear()
    whole = [(task_id, seed) for task_id, seed in tasks if len(played[task_id]) == len(arms)]

    scores, takeovers = {}, []
    for task_id, seed in whole:
        steps = played[task_id][GREEDY].steps
        scores[task_id] = _handoff_scores(steps, seed)
        starts = sorted({step for each in scores[task_id].values() for step in handoff_steps(each)})
        takeovers += [TakeOverRunner(session, task_id, seed, steps[:start]) for start in starts if stronger]
    outcomes: dict[str, dict[int, Outcome | None]] = defaultdict(dict)
    for runner, outcome in zip(takeovers, _take_over(session, takeovers, stronger), strict=True):
        outcomes[runner.task_id][len(runner.earlier)] = outcome

    for task_id, _ in whole:
        if None not in outcomes[task_id].values():
            success = {arm: episode.success for arm, episode in played[task_id].items()}
            yield TaskResult(success, scores[task_id], outcomes[task_id])  # type: ignore


def _handoff_scores(steps: Sequence[Step], seed: Seed) -> dict[str, list[float]]:
    """A score that is missing hands over, as it does under a gate."""
    scores = {
        name: [-np.inf if (score := score_of(step, name)) is None else score for step in steps]
        for name in HANDOFF_SCORES
    }
    return scores | {RANDOM: np.random.default_rng((*seed, 1, 1)).random(len(steps)).tolist()}


def _take_over(
    session: Session, runners: Sequence[TakeOverRunner], stronger: Memo | TaskEnv | None
) -> list[Outcome | None]:
    if not isinstance(stronger, Memo):
        return [_oracle_takes_over(stronger, runner) for runner in runners] if stronger else []
    results = list(play(TakingOver(stronger), session.envs, session.split, runners))
    stronger.answers.clear()
    return [(r.episode.success, len(r.episode.steps)) if isinstance(r, Attempt) else None for r in results]


def _oracle_takes_over(env: TaskEnv, runner: TakeOverRunner) -> Outcome:
    """Where the oracle knows no way to win, the episode fails at that step."""
    observation, _ = env.reset(seed=runner.env_seed, options={"task_id": runner.task_id})
    for step in runner.earlier:
        _check_repeats(runner.task_id, step, observation)
        observation, *_ = env.step(step.action)
    steps = 1
    while (action := env.oracle()) is not None:
        _, _, terminated, truncated, info = env.step(action)
        if terminated or truncated:
            return bool(info["success"]), steps
        steps += 1
    return False, steps


def _check_repeats(task_id: str, step: Step, observation: str) -> None:
    if observation != step.observation:
        raise InputError(f"Task {task_id!r} went another way under the same seed and actions.")


def gain_at_budgets(results: Sequence[TaskResult], score: str, draws: Draws) -> Floats:
    """[draws, budgets]: the share of the stronger agent's gain, where a threshold gives it that share of its steps.

    Raising the threshold past a step's score moves the handoff to that step. The curve over all thresholds is
    the running sum of those moves. Thresholds are chosen by their cost alone, never by an outcome.
    """
    moves = []  # The score, the task, and the change in success and in the stronger agent's steps.
    for task, result in enumerate(results):
        before = np.array([result.success[GREEDY], 0], dtype=float)
        for step in reversed(handoff_steps(result.scores[score])):
            after = np.array(result.taken_over[step], dtype=float)
            moves.append((result.scores[score][step], task, *(after - before)))
            before = after
    values, tasks, gains, costs = np.array(sorted(moves)).T
    weights = draws.weights[:, draws.block[tasks.astype(int)]]
    last_of_value = np.append(values[1:] != values[:-1], True)  # No threshold parts equal scores.
    gain, cost = ((weights * each).cumsum(axis=1)[:, last_of_value] for each in (gains, costs))
    shares = []
    for gained, spent in zip(gain, cost, strict=True):
        spent_share = np.maximum.accumulate(np.append(0, spent / spent[-1]))
        at_budgets = np.interp(BUDGETS, spent_share, np.append(0, gained))
        shares.append(ratio(at_budgets, np.array(max(gained[-1], 0.0))))
    return np.array(shares)


def summarise(results: Sequence[TaskResult], best_of: int) -> list[Section]:
    draws = Draws.of_tasks(len(results), 1000, seed=0)
    success = {arm: draws.mean([each.success[arm] for each in results]) for arm in results[0].success}
    sections = []
    if best_of > 1:
        rows = {
            arm: [
                Estimate.of_share(draws, np.array([each.success[arm] for each in results])),
                *("" if other == arm else Estimate.of(own - success[other]) for other in (GREEDY, VOTE)),
            ]
            for arm, own in success.items()
        }
        note = f"The best of {best_of} candidates a step, by each rule, on {len(results)} tasks."
        sections.append(Section("Choosing", ["success", "less greedy", "less vote"], rows, note))
    if results[0].taken_over:
        alone = draws.mean([each.taken_over[0][0] for each in results])
        note = (
            f"Success alone: {Estimate.of(success[GREEDY])} for the first agent and {Estimate.of(alone)} for the "
            f"stronger, on {len(results)} tasks. Handing whole episodes over at random gains the share that it spends."
        )
        gains = {name: gain_at_budgets(results, name, draws) for name in HANDOFF_SCORES}
        leads = {f"stated less {name}": gains[STATED] - gains[name] for name in HANDOFF_SCORES[1:]}
        rows = {name: list(map(Estimate.of, each.T)) for name, each in (gains | leads).items()}
        title = "Escalating: share of the stronger agent's gain, by share of its steps"
        sections.append(Section(title, [f"{budget:.0%}" for budget in BUDGETS], rows, note))
    return sections


def main(
    run: str,
    tasks: int = 200,
    split: str = "test",
    best_of: Annotated[int, typer.Option(help="Candidates a step. 1 leaves choosing out.")] = 4,
    stronger: Annotated[
        str | None, typer.Option(help="A run, or `oracle`. Unset leaves escalating out.")
    ] = None,
    assignments: Annotated[list[str] | None, typer.Option("--set")] = None,
    json_output: Annotated[bool, typer.Option("--json")] = False,
) -> None:
    set_up_libraries()
    opened = open_run(run, parse_overrides(assignments))
    if best_of > 1 and opened.settings.sampling.temperature == 0:
        raise InputError("At a temperature of 0, all candidates would be alike. Raise it.")
    arms = [GREEDY, STATED, VOTE] if best_of > 1 else [GREEDY]
    with open_session(opened, split) as session, closing(opened.settings.env.recipe().make(split)) as env:
        first = Memo(Scorer.over(session.load_policy(), signals=["logprobs"] if stronger else []))
        second = env if stronger == ORACLE else Memo(load_local(stronger)) if stronger else None
        chosen = session.choose_tasks(tasks)
        session.prepare(chosen)
        # The memos hold their answers' KV caches, so tasks are played a batch at a time.
        size, results = max(1, len(session.envs.runners) // 3), []
        starts = range(0, len(chosen), size)
        for start in progress(starts, "batches", len(starts)):
            results += play_tasks(session, chosen[start : start + size], first, second, arms, best_of)
    if not results:
        raise InputError("Every task lost an episode.")
    counts = Counter(
        tasks=len(results), tasks_left_out=len(chosen) - len(results), first_agent_replies=first.asked
    )
    if isinstance(second, Memo):
        counts["stronger_agent_replies"] = second.asked
    sections = summarise(results, best_of)
    if json_output:
        print(json.dumps({"counts": counts, "tables": as_json(sections)}, indent=2))
    else:
        print_sections(
            sections, [", ".join(f"{name.replace('_', ' ')}: {n:,}" for name, n in counts.items())]
        )


if __name__ == "__main__":
    typer.run(main)
