"""`train.staleness = 1`: vLLM plays the next iteration in the background, while this one's update runs.

The background uses only the servers and the environments. All that needs our own model waits for the update.
"""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice

import torch
from torch import Tensor

from ..common.ranks import Ranks
from ..config.settings import Settings
from ..episodes.records import Provenance
from ..episodes.turns import Group
from ..policy.confidence.policy import ConfidencePolicy
from ..policy.engine.vllm_sampler import VllmSampler
from ..policy.exchange import Answer, Request
from ..policy.loading import trainable
from ..policy.policy import Policy
from .advantages import AdvantageEstimator
from .learner import Learner
from .losses import with_truncated_ratio
from .online import OnlineSource
from .oom import economise_update, within_memory

_PLAYED_BY = "played_by/"  # In the checkpointed state: the weights that play the next iteration.


class StaleLearner(Learner):
    """Learns from episodes that the weights before the last update played."""

    def __init__(self, policy: Policy, settings: Settings, ranks: Ranks) -> None:
        super().__init__(policy, settings, ranks)
        if settings.train.epochs == 1:  # Further epochs need their ratio clipped against the sampled one.
            self._policy_loss = with_truncated_ratio(self._policy_loss)


class Actor:
    """The policy as it was when this was made, without its confidence adapter. It never runs our own model."""

    def __init__(self, policy: Policy, sampler: VllmSampler) -> None:
        self._policy, self.sampler, self._provenance = policy, sampler, Policy.provenance(policy)

    def provenance(self, env: str = "", split: str = "") -> Provenance:
        return replace(self._provenance, env=env, split=split)

    def answer(self, requests: Sequence[Request]) -> Iterator[tuple[int, Answer]]:
        policy = self._policy
        for index, answer in policy.write_replies(requests, self.sampler):
            if isinstance(policy, ConfidencePolicy) and answer.asked:
                context = policy.chat.answer(answer.asked, policy.as_history(answer.turn.reply))
                answer = replace(answer, context=context)
            yield index, answer


class OverlappedRollouts:
    def __init__(self, source: OnlineSource, policy: Policy, advantages: AdvantageEstimator) -> None:
        """The weights that play the next iteration go into `advantages.state`, so a resumed run plays the same."""
        self._source, self._policy, self._advantages = source, policy, advantages
        self._weights = {f"{_PLAYED_BY}{name}": weight for name, weight in trainable(policy.model).items()}
        self._thread = ThreadPoolExecutor(1)
        self._ahead: dict[int, Future[list[Group]]] = {}  # By iteration.

    @contextmanager
    def groups(self, iteration: int) -> Iterator[list[Group]]:
        """This rank's groups for an iteration. The next one's are played during the `with` block."""
        source, state = self._source, self._advantages.state
        if ahead := self._ahead.pop(iteration, None):
            groups = source.ranks.run_then_sync(ahead.result)
        else:
            with self._loaded({name: state.get(name, now) for name, now in self._weights.items()}):
                actor = self._actor()
            groups = source.ranks.run_then_sync(partial(source.play_iteration, actor, iteration))
        state |= {name: weight.detach().to("cpu", copy=True) for name, weight in self._weights.items()}
        numbered, economise = (
            partial(self._with_numbers, groups),
            partial(economise_update, self._policy.network),
        )
        with self._playing(iteration + 1):
            yield source.ranks.run_then_sync(partial(within_memory, numbered, economise))

    def _actor(self) -> Actor:
        assert self._source.vllm
        return Actor(self._policy, self._source.vllm.sampler(self._policy))

    @contextmanager
    def _playing(self, iteration: int) -> Iterator[None]:
        """The environments are idle again afterwards, as validation needs. A failure is raised with the result."""
        source = self._source
        if iteration >= source.settings.train.iterations:
            yield
            return
        actor = self._actor()
        future = self._ahead[iteration] = self._thread.submit(source.play_iteration, actor, iteration)
        try:
            yield
            # The weights have changed, so a stop only drops the rollout. The next iteration obeys it.
            while not (future.done() or source.ranks.stop.signal_number):
                wait([future], timeout=0.1)
        finally:
            actor.sampler.cancelled.set()
            if future.exception():
                for env in source.envs.runners:
                    env.close()  # Some are in the middle of a step.

    @contextmanager
    def _loaded(self, weights: Mapping[str, Tensor]) -> Iterator[None]:
        @torch.no_grad()
        def load(values: Mapping[str, Tensor]) -> None:
            for name, weight in self._weights.items():
                weight.copy_(values[name])
            self._policy.network.cache.invalidate()

        present = {name: weight.detach().clone() for name, weight in self._weights.items()}
        load(weights)
        try:
            yield
        finally:
            load(present)

    def _with_numbers(self, groups: list[Group]) -> list[Group]:
        """State each step's number, turn by turn, so that each turn extends the KV cache of the last."""
        policy = self._policy
        if not isinstance(policy, ConfidencePolicy):
            return groups
        attempts = [attempt for group in groups for attempt in group.attempts]
        steps, turns = [list(a.episode.steps) for a in attempts], [list(a.turns) for a in attempts]
        size = len(self._source.envs.runners)
        for start in range(0, len(attempts), size):
            batch = range(len(attempts))[start : start + size]
            for depth in range(max(len(turns[row]) for row in batch)):
                rows = [row for row in batch if depth < len(turns[row])]
                contexts = [policy.branch_context(turns[row][depth]) for row in rows]
                earlier = [turns[row][depth - 1].kv if depth else None for row in rows]
                for row, percent, kv in zip(rows, *policy.state_numbers(contexts, earlier), strict=True):
                    steps[row][depth] = policy.with_number(steps[row][depth], percent)
                    turns[row][depth] = replace(turns[row][depth], kv=kv)
        stated = (
            replace(attempt, episode=replace(attempt.episode, steps=tuple(its_steps)), turns=tuple(its_turns))
            for attempt, its_steps, its_turns in zip(attempts, steps, turns, strict=True)
        )
        return [replace(group, attempts=tuple(islice(stated, len(group.attempts)))) for group in groups]
