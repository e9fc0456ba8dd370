"""One iteration of training: collect groups, compute advantages, update.

The policy is trained by GRPO, except that advantages are not divided by a deviation, nor losses by a length.
By default it gets no gradient from the number, which the confidence adapter learns beside it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

from ..common.errors import InputError
from ..episodes.records import Episode, LostEpisode
from ..episodes.turns import Group
from ..policy.confidence.policy import ConfidencePolicy
from ..policy.policy import Policy
from .advantages import AdvantageEstimator
from .confidence import Batch, ConfidenceLearner
from .learner import Learner
from .metrics import Metrics, describe
from .online import OnlineSource
from .optimizer import AdamWWithEMA
from .overlap import OverlappedRollouts, StaleLearner


class Trainer:
    """Holds all that an iteration changes. A frozen policy has no `learner`, and a control no `confidence`."""

    def __init__(self, source: OnlineSource, policy: Policy) -> None:
        self.source, self.policy = source, policy
        settings, ranks = self.settings, self.ranks = source.settings, source.ranks
        self.advantages = AdvantageEstimator(policy.network, settings, ranks)
        is_stale = settings.train.staleness > 0
        self._overlapped = OverlappedRollouts(source, policy, self.advantages) if is_stale else None
        self.learner = None
        if settings.trains_policy:
            self.learner = (StaleLearner if is_stale else Learner)(policy, settings, ranks)
        self.confidence = None
        if isinstance(policy, ConfidencePolicy) and not settings.control:
            self.confidence = ConfidenceLearner(policy, settings, ranks, source.envs)
            policy.keeps_contexts = True

    def iterate(self, iteration: int) -> tuple[list[Episode | LostEpisode], Metrics]:
        """Play one batch of groups and learn from it. Returns every rank's episodes, and the metrics."""
        began, waited = perf_counter(), self.ranks.waited
        with self._groups(iteration) as groups:
            everyone = self.ranks.unshard([group.episodes for group in groups])
            episodes = [episode for group in everyone for episode in group]
            if not (played := sum(isinstance(episode, Episode) for episode in episodes)):
                raise InputError(
                    f"Every episode of iteration {iteration + 1} was lost. The first: {episodes[0]}"
                )
            update_began = perf_counter()
            learnt = self._learn(groups, played, iteration)
            update_seconds = perf_counter() - update_began
        seconds = perf_counter() - began
        return episodes, {
            **describe(everyone),
            "rollout_seconds": seconds - update_seconds,  # Less whatever the update overlapped.
            **learnt,
            "seconds": seconds,
            "waiting_seconds": self.ranks.waited - waited,
        }

    @contextmanager
    def _groups(self, iteration: int) -> Iterator[list[Group]]:
        if self._overlapped:
            with self._overlapped.groups(iteration) as groups:
                yield groups
        else:
            with self.source.sampling(self.policy):  # Offline, the advantages sample replies too.
                yield self.source.collect_groups(self.policy, iteration)

    def _learn(self, groups: list[Group], played: int, iteration: int) -> Metrics:
        metrics: Metrics = {}
        # The number's gradient comes first, while the KV cache still holds the episodes.
        if self.confidence:
            attempts = [attempt for group in groups for attempt in group.attempts]
            batch = Batch(lambda: attempts, self.source.outcome_weights())
            metrics["confidence_loss"] = self.confidence.compute_gradients(batch)
        if self.learner:
            samples = self.source.compute_advantages(self.advantages, self.policy, groups)
            metrics |= self.learner.update(samples, played, iteration)
        # Its step comes last, so that a stop during the policy's update leaves a whole iteration.
        if self.confidence:
            self.confidence.step(iteration)
        return metrics

    @property
    def optimizers(self) -> dict[str, AdamWWithEMA]:
        """By the name of their files in a checkpoint."""
        learners = {"optimizer": self.learner, "confidence-optimizer": self.confidence}
        return {name: learner.optimizer for name, learner in learners.items() if learner}
