"""How long ranks wait for each other on uneven episodes, and what more of them would give.

torchrun --nproc-per-node 2 -m benchmarks.ranks
"""

from statistics import fmean
from typing import Any

import numpy as np
import typer

from foresay.common.ranks import Ranks, plan_moves
from foresay.rl.online import OnlineSource
from foresay.rl.trainer import Trainer
from foresay.rollouts.env_pool import EnvPool
from foresay.scripts.options import set_up_libraries

from .iteration import Words, Work, make_policy


def lengths(rng: np.random.Generator, turns: int, shape: tuple[int, ...]) -> np.ndarray:
    """Turns in each episode: a task's attempts, along the last axis, last from half of its own length to all."""
    of_task = rng.uniform(0.1, 1, (*shape[:-1], 1))
    return np.ceil(turns * of_task * rng.uniform(0.5, 1, shape)).astype(int)


class Tasks(Words):
    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[str, dict]:
        opening = super().reset(seed=seed)
        self.left = int(lengths(np.random.default_rng(seed), self.turns, (8,))[self.number % 8])
        return opening


def measure(work: Work, ranks: Ranks, even_out: bool) -> str:
    settings, Words.begun = work.settings, 0
    settings = settings.model_copy(update={"env": settings.env.model_copy(update={"name": "__main__:Tasks"})})
    with EnvPool(settings.env, settings.compute) as envs:
        trainer = Trainer(OnlineSource(settings, ranks, envs), make_policy(work, settings, ranks))
        if not even_out:
            trainer.learner._evened_out = list  # type: ignore
        _warming_up, *rows = [trainer.iterate(number)[1] for number in range(1 + work.iterations)]
    seconds, waiting = (fmean(row[key] for row in rows) for key in ("seconds", "waiting_seconds"))
    return f"{seconds:.2f} s an iteration, {waiting / seconds:.0%} of it waiting"


def busy_shares(gpus: int, tasks: int, work: Work) -> tuple[float, float, float]:
    """On paper: of a rollout that lasts as long as its longest episode, and of an update as it is and evened out."""
    turns = lengths(np.random.default_rng(0), work.turns, (50, gpus, tasks, 8))
    tokens = (work.prompt + turns * (work.observation + work.reply)).reshape(50, gpus, -1)
    evened = tokens.sum(axis=2)
    for loads, costs in zip(evened, tokens, strict=True):
        for (source, place), target in plan_moves(costs.tolist()).items():
            loads[[source, target]] += costs[source, place] * np.array([-1, 1])
    rollout, update, evened = (
        float(each.mean() / each.max(axis=1).mean())
        for each in (turns.max(axis=(2, 3)), tokens.sum(axis=2), evened)
    )
    return rollout, update, evened


def main(shape: str = "tiny", tasks: int = 2, attempts: int = 8, iterations: int = 12) -> None:
    set_up_libraries()
    ranks, work = Ranks(), Work(shape, tasks, attempts, iterations, reply=4)
    lines = [
        f"{name}: {measure(work, ranks, even)}" for name, even in (("as played", False), ("evened out", True))
    ]
    for gpus, each in ((8, 1), (8, 8), (64, 1), (64, 8)):
        shares = busy_shares(gpus, each, Work(shape, tasks, attempts, iterations))
        lines.append(
            "{} GPUs, {} tasks each: busy for {:.0%} of the rollout, {:.0%} of the update, {:.0%} evened out".format(
                gpus, each, *shares
            )
        )
    if ranks.is_main:
        print("\n".join(lines))


if __name__ == "__main__":
    typer.run(main)
