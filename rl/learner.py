"""The policy's update: samples in, new weights out."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from math import isfinite
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..common.ranks import Ranks
from ..config.settings import Settings
from ..policy.engine.tree import grow_tree
from ..policy.loading import is_sharded, trainable
from ..policy.policy import Policy
from ..policy.scoring import read_tokens, score
from .advantages import Sample
from .losses import expected_loss, find_policy_loss, kl_loss
from .oom import economise_update, within_memory
from .optimizer import AdamWWithEMA, local, swap_values


class Learner:
    """The weights that the policy has when this is made are the reference for the KL penalty."""

    def __init__(self, policy: Policy, settings: Settings, ranks: Ranks) -> None:
        self.network, self.settings, self.ranks = policy.network, settings, ranks
        self.weights = trainable(policy.model)
        self.optimizer = AdamWWithEMA(self.weights, ranks)
        self._temperature = policy.sampling.temperature
        self._policy_loss = find_policy_loss(settings.train.loss)
        self._reference = [local(weight).clone() for weight in self.weights.values() if settings.train.kl]
        if settings.compute.gradient_checkpointing:
            self.network.enable_checkpointing()
        if is_sharded(policy.model):  # It could not free the KV cache and try again, if memory ran out.
            self.network.cache.stays_for_updates = False

    def update(self, samples: Sequence[Sample], episodes: int, iteration: int) -> dict[str, float | None]:
        """Train on every rank's samples, of which these are this rank's. `episodes` counts those of all ranks."""
        train = self.settings.train
        decayed = min(iteration / train.decay_iterations, 1) if train.decay_iterations else 0
        learning_rate = train.learning_rate * (1 - 0.9 * decayed)
        samples = self._evened_out(samples) if self.ranks.count > 1 else samples

        tally: Counter[str] = Counter()
        norms = []
        backward = partial(self.compute_gradients, samples, episodes)
        within_gpu = partial(within_memory, backward, partial(economise_update, self.network))
        for epoch in range(train.epochs):
            # A stop has to wait once the weights are of no whole iteration, or while the ranks must keep in step.
            may_stop = epoch == 0 and not self.optimizer.is_sharded
            tally.update(self.ranks.run_then_sync(within_gpu, may_stop))
            norms.append(self._step(learning_rate, iteration))
        self.optimizer.update_ema(iteration, train.averaging)
        tally = self.ranks.total(tally)

        def mean(name: str, count: str) -> float | None:
            return tally[name] / tally[count] if tally[count] else None

        return {
            "loss": tally["loss"] / train.epochs,
            "number_entropy": mean("number_entropy", "numbers"),
            "kl": mean("kl", "penalised") if train.kl else None,
            "clipped": mean("clipped", "reinforced"),
            "logprob_gap": mean("logprob_gap", "choices"),
            "grad_norm": max(norms),
            "learning_rate": learning_rate,
        }

    def load_ema(self) -> None:
        """End training: the policy takes the EMA of its weights."""
        self.optimizer.load_ema()
        self.network.cache.invalidate()

    def compute_gradients(self, samples: Sequence[Sample], episodes: int) -> Counter[str]:
        """Leave this rank's part of the gradient in the weights' `grad`.

        Every term is divided by the update's number of episodes, however the samples are batched or sharded.
        """
        if not self.network.cache.stays_for_updates:
            self.network.cache.clear()
        self.optimizer.zero_gradients()
        tally: Counter[str] = Counter()
        batches = self._micro_batches(samples)
        # FSDP2 sums a split weight's gradient in each backward pass, so every rank has to make as many.
        passes = max(self.ranks.all_gather(len(batches))) if self.optimizer.is_sharded else len(batches)
        for batch in batches:
            loss, counts = self._loss(batch)
            (loss / episodes).backward()
            tally.update({"loss": loss.item() / episodes, **counts})
        for _ in range(passes - len(batches)):
            self._blank_pass()
        return tally

    def _blank_pass(self) -> None:
        """The passes of one micro-batch, on two tokens, with a gradient of zero."""
        run = partial(self.network.forward_train, [np.array([1, 1])], [np.array([1])])
        if self.settings.train.kl:
            with self._as_reference():
                run()
        (0 * run().sum()).backward()

    def _loss(self, samples: list[Sample]) -> tuple[Tensor, dict[str, Any]]:
        """The summed loss of one micro-batch, and the sums that the metrics are made of."""
        train, reward = self.settings.train, self.settings.reward
        turns = [sample.turn for sample in samples]
        reference = None
        if train.kl:
            with self.ranks.stop.obeyed(at_once=False), self._as_reference():
                reference = score(self.network, turns, self._temperature).logprobs
        scores = score(self.network, turns, self._temperature)

        # Each of these has one entry for each choice of each turn.
        as_tensor, logprobs = scores.logprobs.new_tensor, scores.logprobs
        choices = [choice for turn in turns for choice in turn.choices]
        sampled = as_tensor([choice.logprob for choice in choices])
        advantages = as_tensor([advantage for sample in samples for advantage in sample.advantages])
        option_rewards = [rewards for sample in samples for rewards in sample.option_rewards]
        weights = as_tensor([sample.weight for sample in samples for _ in sample.advantages])
        exact = as_tensor(list(map(bool, option_rewards)), dtype=torch.bool)
        penalised = as_tensor([choice.role != "number" for choice in choices], dtype=torch.bool)

        for_actions, clipped = self._policy_loss(
            logprobs[~exact], sampled[~exact], advantages[~exact], train.clip
        )
        kl = as_tensor(0.0) if reference is None else kl_loss(logprobs[penalised], reference[penalised]).sum()
        numbers, width = scores.options[exact], scores.options.shape[1]
        table = as_tensor(
            [rewards + (0.0,) * (width - len(rewards)) for rewards in option_rewards if rewards]
        )
        for_numbers = weights[exact] @ expected_loss(numbers, table.view_as(numbers), reward.entropy)
        counts = {
            "choices": len(choices),
            "reinforced": len(for_actions),
            "penalised": penalised.sum().item(),
            "numbers": len(numbers),
            "logprob_gap": (logprobs - sampled).abs().sum().item(),
            "number_entropy": -(numbers.exp() * numbers).sum().item(),
            "clipped": clipped.sum().item(),
            "kl": kl.item(),
        }
        return for_actions.sum() + reward.weight * for_numbers + train.kl * kl, counts

    def _micro_batches(self, samples: Sequence[Sample]) -> list[list[Sample]]:
        batches = self.network.batches([read_tokens(sample.turn) for sample in samples])
        return [[samples[index] for index in batch] for batch in batches]

    def _evened_out(self, samples: Sequence[Sample]) -> list[Sample]:
        """A rank that played long episodes passes some on, so that the others don't wait for its update."""

        def portable(batch: list[Sample]) -> list[Sample]:
            return [replace(sample, turn=replace(sample.turn, kv=None)) for sample in batch]

        batches = self._micro_batches(samples)
        costs = [
            self.network.cost(grow_tree([read_tokens(each.turn) for each in batch])) for batch in batches
        ]
        return [sample for batch in self.ranks.even_out(batches, costs, portable) for sample in batch]

    def _step(self, learning_rate: float, iteration: int) -> float:
        norm = self.optimizer.step(learning_rate, self.settings.train.max_grad_norm)
        if not isfinite(norm):
            raise FloatingPointError(
                f"The gradient of iteration {iteration + 1} is not finite, so it was not applied and the "
                "checkpoints are sound. Start a run with a lower train.learning_rate, or model.dtype=float32."
            )
        self.network.cache.invalidate()
        return norm

    @contextmanager
    def _as_reference(self) -> Iterator[None]:
        def swap() -> None:
            for weight, reference in zip(self.weights.values(), self._reference, strict=True):
                swap_values(local(weight), reference)

        swap()
        try:
            with torch.no_grad():
                yield
        finally:
            swap()
