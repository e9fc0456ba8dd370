"""The number's final fit: a new confidence adapter, trained on the run's episodes as the final policy reads them.

The adapter that learnt during training has seen each episode once, through weights that have since changed.
"""

import logging
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import asdict, dataclass
from functools import partial
from math import ceil, inf
from pathlib import Path

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from ..common.progress import progress
from ..common.stored import write_json
from ..config.run_folder import RunFolder
from ..episodes.jsonl import read_episodes, write_episodes
from ..episodes.records import Episode
from ..episodes.turns import Attempt
from ..policy.confidence.policy import ConfidencePolicy
from ..rollouts.loading import reset_confidence
from ..rollouts.seeds import Purpose
from .confidence import Batch, ConfidenceLearner
from .losses import ScoreLoss
from .online import OnlineSource

log = logging.getLogger(__name__)

_FEWEST_PASSES, _MOST_PASSES = 6, 25
_ENOUGH_STEPS = 200  # Between those limits, a short run gets enough passes for this many steps.
# The L2 penalty on the log slope and the intercept of Platt scaling. It is added to the summed loss, so it
# matters only when there are few held-out steps.
_L2_PENALTY = 2.5


@dataclass(frozen=True)
class Fit:
    """Where training stopped, and how the logit was then rescaled."""

    steps: int
    slope: float = 1.0
    intercept: float = 0.0
    held_out_loss: float | None = None


def fit_confidence(rollouts: OnlineSource, policy: ConfidencePolicy, run: RunFolder, iterations: int) -> None:
    """Replace the policy's confidence adapter by a new one, stopped early and calibrated on held-out tasks.

    It is trained on the latest `confidence.episodes` of the `iterations` that the run has made. A control only
    plays the held-out tasks, so that an ablation can fit other designs from its episodes.
    """
    settings, ranks = rollouts.settings, rollouts.ranks
    policy.keeps_contexts = False
    tasks, attempts = rollouts.held_out()
    if tasks and not ranks.all_gather(run.held_out.exists())[0]:
        episodes = rollouts.evaluate(policy, rollouts.train, tasks, attempts, "held out")
        if ranks.is_main:
            write_episodes(run.held_out, episodes)
    ranks.barrier()
    if settings.control:
        return

    def batch(episodes: Sequence[Episode], weights: tuple[float, float], age: float = 0.0) -> Batch:
        # Whole tasks go to a rank, since their attempts share tokens.
        mine = set(ranks.shard(list(dict.fromkeys(episode.task_id for episode in episodes))))
        return Batch(partial(_read_again, policy, [e for e in episodes if e.task_id in mine]), weights, age)

    latest = ceil(rollouts.episodes_to_fit / (settings.train.tasks * settings.train.attempts))
    played = {
        n: _episodes(run.training_episodes(n)) for n in range(max(iterations - latest, 0) + 1, iterations + 1)
    }
    batches = [
        batch(episodes, rollouts.outcome_weights(), age=settings.trains_policy * (1 - number / iterations))
        for number, episodes in played.items()
    ]
    held_out = _episodes(run.held_out) if tasks else []
    reset_confidence(policy, settings)
    learner = ConfidenceLearner(policy, settings, ranks, rollouts.envs)
    rng = np.random.default_rng((settings.seed, Purpose.REPLAY))
    checked_on = batch(held_out, rollouts.outcome_weights(held_out)) if held_out else None
    passes = settings.confidence.passes or min(
        max(_FEWEST_PASSES, ceil(_ENOUGH_STEPS / len(batches))), _MOST_PASSES
    )
    fit = _train(learner, batches, checked_on, passes, rng)
    if ranks.is_main:
        counts = {"episodes": sum(map(len, played.values())), "held_out_episodes": len(held_out)}
        write_json(run.confidence_fit, counts | asdict(fit))
        log.info(
            f"The number was fitted on {counts['episodes']:,} episodes, and calibrated on {len(held_out):,} more."
        )


def _episodes(path: Path) -> list[Episode]:
    return [episode for episode in read_episodes(path) if isinstance(episode, Episode)]


def _read_again(policy: ConfidencePolicy, episodes: Sequence[Episode]) -> list[Attempt]:
    return [Attempt(episode, tuple(policy.recorded_turns(episode))) for episode in episodes]


def _train(
    learner: ConfidenceLearner,
    batches: Sequence[Batch],
    held_out: Batch | None,
    passes: int,
    rng: np.random.Generator,
) -> Fit:
    """The adapter soon overfits, so keep the pass with the best held-out loss. With no held-out set, make two."""
    most = (passes if held_out else min(passes, 2)) * len(batches)
    order = np.concatenate([rng.permutation(len(batches)) for _ in range(most // len(batches))])
    best, best_weights = Fit(most), None
    for step, index in enumerate(progress(order, "fit confidence", most), start=1):
        learner.compute_gradients(batches[index], keep=True)
        learner.step(step - 1)
        if held_out is None or step % len(batches):
            continue
        fit = Fit(step, *_recalibration(learner.loss, *learner.logits(held_out), held_out.weights))
        log.debug(fit)
        learner.recalibration = fit.slope, fit.intercept
        if (fit.held_out_loss or 0) < (inf if best.held_out_loss is None else best.held_out_loss):
            with learner.optimizer.ema_loaded():
                best, best_weights = fit, deepcopy(learner.adapter.state_dict())
        elif step >= best.steps + max(2, passes // 3) * len(batches):
            break
    learner.optimizer.load_ema()
    if best_weights:
        learner.adapter.load_state_dict(best_weights)
    learner.adapter.recalibrate(best.slope, best.intercept)
    return best


def _recalibration(
    loss: ScoreLoss, logits: Tensor, successes: Tensor, weights: tuple[float, float]
) -> tuple[float, float, float]:
    """Platt scaling under the design's own score: the slope, the intercept and the mean loss that they reach."""
    # In float64 and to a tight tolerance, so that rounding in the logits hardly moves the answer.
    logits, weight = logits.double(), torch.tensor(weights, dtype=torch.float64)[successes.long()]

    def mean_loss(line: np.ndarray) -> float:
        """`line` holds the log of the slope, and the intercept."""
        total = (loss(np.exp(line[0]) * logits + line[1], successes) @ weight).item()
        return (total + _L2_PENALTY * float(line @ line)) / len(logits)

    options = {"initial_simplex": np.eye(3, 2, -1) / 4, "xatol": 1e-8, "fatol": 1e-12}
    found = minimize(mean_loss, np.zeros(2), method="Nelder-Mead", options=options)
    return float(np.exp(found.x[0])), float(found.x[1]), float(found.fun)
