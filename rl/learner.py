"""One update: rows in, new weights out."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from math import isfinite
from typing import Any

import torch
from torch import Tensor

from ..common.ranks import Ranks
from ..config.settings import Settings
from ..policy.engine.tree import grow_tree
from ..policy.loading import trainable
from ..policy.policy import Policy
from ..policy.scoring import read_tokens, score
from .advantages import Sample
from .centring import centre_errors
from .judge import AdvantageEstimator
from .losses import clipped_loss, expected_loss, kl_loss, regression_loss
from .oom import economise_update, within_memory
from .optimizer import ShardedAdam


class Learner:
    """The weights that the policy has when this is made are the reference for the KL penalty."""

    def __init__(self, policy: Policy, settings: Settings, ranks: Ranks) -> None:
        self.policy, self.settings, self.ranks = policy, settings, ranks
        self.weights = trainable(policy.model)
        self.optimizer = ShardedAdam(self.weights, ranks)
        self._reference = [weight.detach().clone() for weight in self.weights.values() if settings.train.kl]
        self.judge = AdvantageEstimator(policy.network, settings, ranks)
        if settings.compute.gradient_checkpointing:
            policy.network.enable_checkpointing()

    def learn(self, rows: Sequence[Sample], episodes: int, iteration: int) -> dict[str, float | None]:
        """Update on this process's rows and, through their gradients, the others'. `episodes` counts them all."""
        train = self.settings.train
        rate = train.learning_rate * (1 - 0.9 * min(iteration / (train.decay_iterations or float("inf")), 1))
        if self.settings.regresses_numbers:
            rows = centre_errors(rows, self.settings.reward.entropy, self.ranks)
        rows = self._evened_out(rows) if self.ranks.count > 1 else rows

        tally: Counter[str] = Counter()
        norms = []
        for epoch in range(train.epochs):
            work = partial(self.accumulate, rows, episodes), partial(economise_update, self.policy.network)
            tally.update(self.ranks.apart(partial(within_memory, *work), may_stop=epoch == 0))
            norms.append(self._step(rate, iteration))
        # Early on the mean is of fewer iterations, so that it doesn't keep the first weights.
        self.optimizer.average(max(4 / (iteration + 4), 1 / train.averaging))
        tally = self.ranks.total(tally)

        def per(name: str, count: str) -> float | None:
            return tally[name] / tally[count] if tally[count] else None

        return {
            "loss": tally["loss"] / train.epochs,
            "number_entropy": per("number_entropy", "numbers"),
            "kl": per("kl", "actions") if train.kl else None,
            "clipped": per("clipped", "actions"),
            "logprob_gap": per("logprob_gap", "choices"),
            "grad_norm": max(norms),
            "learning_rate": rate,
        }

    def settle(self) -> None:
        """End training: the policy takes the running mean of its weights."""
        self.optimizer.settle()
        self.policy.network.cache.invalidate()

    def accumulate(self, rows: Sequence[Sample], episodes: int) -> Counter[str]:
        """Leave this process's part of the gradient in the weights' `grad`.

        Every term is divided by the update's number of episodes, however the rows are batched or shared out.
        """
        if not self.policy.network.cache.stays_for_updates:
            self.policy.network.cache.clear()
        self.optimizer.zero_gradients()
        tally: Counter[str] = Counter()
        for batch in self._batches(rows):
            loss, counts = self._loss(batch)
            (loss / episodes).backward()
            tally.update({"loss": loss.item() / episodes, **counts})
        return tally

    def _batches(self, rows: Sequence[Sample]) -> list[list[Sample]]:
        batches = self.policy.network.batches([read_tokens(row.turn) for row in rows])
        return [[rows[index] for index in batch] for batch in batches]

    def _evened_out(self, rows: Sequence[Sample]) -> list[Sample]:
        """A process that played long episodes passes some on, so that the others don't wait for its update."""

        def portable(batch: list[Sample]) -> list[Sample]:
            return [replace(row, turn=replace(row.turn, kv=None)) for row in batch]

        batches = self._batches(rows)
        costs = [
            self.policy.network.cost(grow_tree([read_tokens(r.turn) for r in batch])) for batch in batches
        ]
        return [row for batch in self.ranks.even_out(batches, costs, portable) for row in batch]

    def _loss(self, rows: list[Sample]) -> tuple[Tensor, dict[str, Any]]:
        train, reward = self.settings.train, self.settings.reward
        network, temperature = self.policy.network, self.policy.sampling.temperature
        turns = [row.turn for row in rows]
        reference = None
        if train.kl:
            with self.ranks.stop.obeyed(at_once=False), self._as_reference():
                reference = score(network, turns, temperature).logprobs
        scores = score(network, turns, temperature)

        as_tensor, width = scores.logprobs.new_tensor, scores.options.shape[1]
        sampled = as_tensor([choice.logprob for turn in turns for choice in turn.choices])
        advantages = as_tensor([advantage for row in rows for advantage in row.advantages])
        payoffs = [payoff for row in rows for payoff in row.payoffs]
        is_number = as_tensor([bool(payoff) for payoff in payoffs], dtype=torch.bool)
        acted, numbers = scores.logprobs[~is_number], scores.options[is_number]
        table = as_tensor([payoff + (0.0,) * (width - len(payoff)) for payoff in payoffs if payoff])

        for_actions, clipped = clipped_loss(acted, sampled[~is_number], advantages[~is_number], train.clip)
        number_loss = regression_loss if self.settings.regresses_numbers else expected_loss
        for_numbers = number_loss(numbers, table.view_as(numbers), reward.entropy)
        weights = as_tensor([row.weight for row in rows for payoff in row.payoffs if payoff])
        kl = as_tensor(0.0) if reference is None else kl_loss(acted, reference[~is_number]).sum()
        counts = {
            "choices": len(sampled),
            "actions": len(acted),
            "numbers": len(numbers),
            "logprob_gap": (scores.logprobs - sampled).abs().sum().item(),
            "number_entropy": -(numbers.exp() * numbers).sum().item(),
            "clipped": clipped.sum().item(),
            "kl": kl.item(),
        }
        return for_actions.sum() + reward.weight * (weights @ for_numbers) + train.kl * kl, counts

    def _step(self, learning_rate: float, iteration: int) -> float:
        norm = self.optimizer.step(learning_rate, self.settings.train.max_grad_norm)
        if not isfinite(norm):
            raise FloatingPointError(
                f"The gradient of iteration {iteration + 1} is not finite, so it was not applied and the "
                "checkpoints are sound. Start a run with a lower train.learning_rate, or model.dtype=float32."
            )
        self.policy.network.cache.invalidate()
        return norm

    @contextmanager
    def _as_reference(self) -> Iterator[None]:
        current = [weight.data for weight in self.weights.values()]
        try:
            for weight, reference in zip(self.weights.values(), self._reference, strict=True):
                weight.data = reference
            with torch.no_grad():
                yield
        finally:
            for weight, data in zip(self.weights.values(), current, strict=True):
                weight.data = data
