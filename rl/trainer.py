"""One iteration of training: collect groups, compute advantages, update.

The policy is trained by GRPO, except that advantages are not divided by a deviation, nor losses by a length.
By default it gets no gradient from the number, which the confidence adapter learns beside it.
"""

from time import perf_counter

from ..common.errors import InputError
from ..episodes.records import Episode, LostEpisode
from ..policy.confidence.policy import ConfidencePolicy
from ..policy.policy import Policy
from .advantages import AdvantageEstimator
from .confidence import Batch, ConfidenceLearner
from .learner import Learner
from .metrics import Metrics, describe
from .online import OnlineSource
from .optimizer import ShardedAdam


class Trainer:
    """Holds all that an iteration changes. A frozen policy has no `learner`, and a control no `confidence`."""

    def __init__(self, source: OnlineSource, policy: Policy) -> None:
        self.source, self.policy = source, policy
        settings, ranks = self.settings, self.ranks = source.settings, source.ranks
        self.advantages = AdvantageEstimator(policy.network, settings, ranks)
        self.learner = Learner(policy, settings, ranks) if settings.trains_policy else None
        self.confidence = None
        if isinstance(policy, ConfidencePolicy) and not settings.control:
            self.confidence = ConfidenceLearner(policy, settings, ranks)
            policy.keeps_contexts = True

    def iterate(self, iteration: int) -> tuple[list[Episode | LostEpisode], Metrics]:
        """Play one batch of groups and learn from it. Returns every rank's episodes, and the metrics."""
        began, waited = perf_counter(), self.ranks.waited
        groups = self.source.collect_groups(self.policy, iteration)
        everyone = self.ranks.unshard([group.episodes for group in groups])
        episodes = [episode for group in everyone for episode in group]
        if not (played := sum(isinstance(episode, Episode) for episode in episodes)):
            raise InputError(f"Every episode of iteration {iteration + 1} was lost. The first: {episodes[0]}")
        metrics = describe(everyone) | {"rollout_seconds": perf_counter() - began}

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
        return episodes, metrics | {
            "seconds": perf_counter() - began,
            "waiting_seconds": self.ranks.waited - waited,
        }

    @property
    def optimizers(self) -> dict[str, ShardedAdam]:
        """By the name of their files in a checkpoint."""
        learners = {"optimizer": self.learner, "confidence-optimizer": self.confidence}
        return {name: learner.optimizer for name, learner in learners.items() if learner}
