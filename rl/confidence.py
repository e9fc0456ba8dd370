"""The confidence adapter's update: a proper score of each episode's outcome, at each of its steps."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from math import isfinite

import numpy as np
import torch
from torch import Tensor

from ..common.digests import short_digest
from ..common.ranks import Ranks
from ..config.settings import Settings
from ..episodes.turns import Attempt
from ..policy.confidence.policy import ConfidencePolicy
from ..policy.engine.branches import SideBranches
from ..rewards.designs import Peers
from ..rollouts.env_pool import EnvPool
from .losses import ScoreLoss
from .oom import economise_update, within_memory
from .optimizer import AdamWWithEMA

# The readout's learning rate is multiplied by this over the hidden size, so that an update moves the logit
# equally far in models of any width.
_READOUT_LR_SCALE = 173
_EMA_STEPS = 30  # The adapter that is kept is a running mean over about this many steps.


@dataclass(frozen=True)
class Batch:
    """This rank's share of the episodes of one optimiser step."""

    attempts: Callable[[], Sequence[Attempt]]  # Called whenever they have to be read.
    weights: tuple[float, float] = (1.0, 1.0)  # Of a failure and of a success.
    age: float = 0.0  # Near 1 for the first iteration's episodes, and 0 for those of the present policy.


@dataclass(frozen=True)
class _Steps:
    """Steps whose contexts the model has read."""

    branches: SideBranches
    successes: Tensor
    first_digits: np.ndarray  # The digit that ends each branch, where a number is two tokens.


class ConfidenceLearner:
    """Trains `policy.confidence` on the design's score. The policy's own weights get no gradient."""

    def __init__(self, policy: ConfidencePolicy, settings: Settings, ranks: Ranks, envs: EnvPool) -> None:
        """It reads as many episodes at once as `envs` plays, which is fewer if a rollout ran out of memory."""
        self.policy, self.adapter, self._settings, self._ranks = policy, policy.confidence, settings, ranks
        self._envs = envs
        self.loss = ScoreLoss(
            lambda confidence, success: settings.design.reward(confidence, success, Peers())
        )
        # An offset of the logit for the first iteration's episodes. It is trained and never stated, so
        # the failures of earlier, weaker weights don't pull down the final policy's number.
        self._drift = torch.zeros((), device=self.adapter.bias.device, requires_grad=True)
        weights = dict(self.adapter.named_parameters()) | {"drift": self._drift}
        self._weights = list(weights.values())
        readout_scale = _READOUT_LR_SCALE / len(self.adapter.readout)
        self.optimizer = AdamWWithEMA(weights, ranks, {"readout": readout_scale, "bias": 20, "drift": 20})
        self._kept: dict[Batch, list[_Steps]] = {}
        # The slope and intercept that the logit will be given. The two digits have to agree after that.
        self.recalibration = 1.0, 0.0
        self._free_bytes = settings.compute.replay_memory_gb * 2**30

    def compute_gradients(self, batch: Batch, keep: bool = False) -> float:
        """Leave the gradient in the weights, and return the mean loss over every rank's steps.

        Set `keep` if the batch will come again. Its keys and values are then cached, if there is room.
        """
        work = partial(self._accumulate, batch, keep)
        mine = self._ranks.run_then_sync(partial(within_memory, work, self._economise))
        loss, count = np.sum(self._ranks.all_gather(mine), axis=0).tolist()
        torch._foreach_div_([weight.grad for weight in self._weights], count)  # type: ignore
        return loss / count

    def step(self, number: int) -> None:
        """Apply that gradient and update the EMA. `number` counts the optimiser's steps, from 0."""
        if not isfinite(self.optimizer.step(self._settings.confidence.learning_rate, max_norm=1.0)):
            raise FloatingPointError(
                "The confidence adapter's gradient is not finite, so it was not applied and the checkpoints are "
                "sound. Check that reward.design gives finite scores, or lower confidence.learning_rate."
            )
        self.optimizer.update_ema(number, _EMA_STEPS)

    @torch.no_grad()
    def logits(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Every rank's steps: their logits under the averaged weights, and their outcomes."""

        def read() -> list[tuple[Tensor, Tensor]]:
            return [
                (logits[:, 0].cpu(), steps.successes[rows].cpu())
                for steps in self._read(batch, keep=True)
                for rows, logits in self._forward(steps)
            ]

        with self.optimizer.ema_loaded():
            mine = self._ranks.run_then_sync(partial(within_memory, read, self._economise))
        logits, successes = zip(
            *(pair for part in self._ranks.all_gather(mine) for pair in part), strict=True
        )
        return torch.cat(logits), torch.cat(successes)

    def _economise(self) -> str | None:
        """When the GPU is full, the cached batches go first."""
        if not self._kept:
            return economise_update(self.policy.network)
        self._kept, self._free_bytes = {}, 0
        return "compute.replay_memory_gb=0"

    def _accumulate(self, batch: Batch, keep: bool) -> tuple[float, int]:
        """Run the backward passes, and return this rank's summed loss and its count of steps."""
        self.optimizer.zero_gradients()
        number, total, count = self.policy.number, 0.0, 0
        for steps in self._read(batch, keep):
            for rows, logits in self._forward(steps):
                successes = steps.successes[rows]
                scores = self.loss(logits[:, 0] + self._drift * batch.age**2, successes)
                loss = scores @ scores.new_tensor(batch.weights)[successes.long()]
                total, count = total + loss.item(), count + len(rows)
                if number.is_split:
                    calibrated = self.recalibration[0] * logits + self.recalibration[1]
                    loss = loss + number.second_digit_loss(calibrated, steps.first_digits[rows])
                loss.backward(inputs=self._weights)
        return total, count

    def _forward(self, steps: _Steps) -> Iterator[tuple[np.ndarray, Tensor]]:
        """Yield, for each forward pass, its steps' indices and their logits: [steps, the number's tokens]."""
        first = len(self.policy.number.invocation) - 1
        for rows, states in steps.branches.states(self.adapter.activate):
            yield rows, self.adapter.logit(states[:, first:])

    def _read(self, batch: Batch, keep: bool) -> Iterator[_Steps]:
        """Run the policy over the batch's contexts, and yield micro-batches. A cached batch is not run again."""
        if batch in self._kept:
            yield from self._kept[batch]
            return
        policy, number, read = self.policy, self.policy.number, []
        for attempts in self._micro_batches(batch.attempts()):
            turns = [turn for attempt in attempts for turn in attempt.turns]
            contexts, handles = list(map(policy.branch_context, turns)), [turn.kv for turn in turns]
            tokens = np.tile(number.invocation, (len(turns), 1))
            # A kept branch can't follow the adapter's first digit as that changes, so each gets a random one.
            places = (f"{a.episode.task_id} {step}" for a in attempts for step in range(len(a.turns)))
            digits = np.array([int(short_digest(place), 16) % 10 for place in places])
            if number.is_split:
                tokens = np.column_stack([tokens, np.array(number.options)[digits]])
            branches, handles = policy.network.side_branches(contexts, handles, tokens, self.adapter.lowest)
            successes = [attempt.episode.success for attempt in attempts for _ in attempt.turns]
            yield (steps := _Steps(branches, self._drift.new_tensor(successes), digits))
            keep = keep and sum(each.branches.nbytes for each in (*read, steps)) <= self._free_bytes
            read = [*read, steps] if keep else []
        if keep:
            self._kept[batch] = read
            self._free_bytes -= sum(steps.branches.nbytes for steps in read)

    def _micro_batches(self, attempts: Sequence[Attempt]) -> Iterator[list[Attempt]]:
        """Split the attempts, keeping each whole, within `compute.batch_tokens` and `compute.batch_episodes`."""
        most_steps = self.policy.network.batch_tokens // (len(self.policy.number.invocation) + 1)
        chosen: list[Attempt] = []
        for attempt in attempts:
            steps = sum(len(each.turns) for each in (*chosen, attempt))
            if chosen and (steps > most_steps or len(chosen) == len(self._envs.runners)):
                yield chosen
                chosen = []
            chosen.append(attempt)
        if chosen:
            yield chosen
