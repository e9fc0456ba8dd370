"""How often a fitted gate breaks its promise, how much it keeps or saves, and what its commands cost.

python -m benchmarks.gate [--trials 1000] [--steps 1000000]
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.evaluation import STEPS_A_TASK, hundred_aurocs, run, write
from foresay.gate.gate import EarlyStop, Guarantee
from tests.evaluation.simulate import fitted_early_stops, fitted_gates, simulate

GUARANTEE = Guarantee(max_risk=0.2, delta=0.1)
AGENTS = {
    "600 tasks x 4 attempts": {"tasks": 600},
    "the same, a task's attempts all ending alike": {"tasks": 600, "alike": True},
    "the same, a weaker score": {"tasks": 600, "drift": 0.005, "noise": 0.15},
    "600 tasks x 4 attempts, 5% of the failures lost": {"tasks": 600, "lost": 0.05},
    "150 tasks x 4 attempts": {"tasks": 150},
    "600 tasks x 1 attempt": {"tasks": 600, "attempts": 1},
}
AIM = EarlyStop(keep_successes=0.9, delta=0.1)
STOPPED_AGENTS = {
    "100 tasks x 4 attempts": {"tasks": 100},
    "300 tasks x 4 attempts": {"tasks": 300},
    "the same, a task's attempts all alike": {"tasks": 300, "alike": True},
    "the same, a weaker score": {"tasks": 300, "clue": 0.12},
    "300 tasks x 1 attempt": {"tasks": 300, "attempts": 1},
}


def promise(trials: int) -> None:
    print("| fitted on | promise broken | of the best coverage |\n|---|---|---|")
    for name, agent in AGENTS.items():
        risk, coverage = fitted_gates(GUARANTEE, trials, population=100_000, **agent)
        print(f"| {name} | {(risk > GUARANTEE.max_risk).mean():.1%} | {coverage.mean():.0%} |", flush=True)


def early_stops(trials: int) -> None:
    print("| fitted on | promise broken | successes kept | tokens saved | by a step limit |")
    print("|---|---|---|---|---|")
    for name, agent in STOPPED_AGENTS.items():
        kept, saved, by_a_limit = fitted_early_stops(AIM, trials, population=10_000, **agent)
        figures = (kept < AIM.keep_successes, kept, saved, by_a_limit)
        print(f"| {name} | {' | '.join(f'{each.mean():.1%}' for each in figures)} |", flush=True)


def speed(steps: int) -> None:
    print("| command | steps | CPU s | of 100 AUROC calls | peak MiB |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        rows = simulate(steps // STEPS_A_TASK)
        validation = write(rows, Path(folder, "validation.csv"))
        test = write(simulate(steps // STEPS_A_TASK, seed=1), Path(folder, "test.csv"))
        gate, reference = Path(folder, "gate.json"), hundred_aurocs(rows)
        for command, *arguments in (
            ("fit", validation, "--out", gate, "--max-risk", 0.2, "--error-cost", 3, "--handoff-cost", 1),
            ("apply", gate, test),
            ("audit", gate, test),
            ("fit --keep-successes 0.9", validation, "--out", gate),
            ("apply", gate, test),
        ):
            seconds, memory = run("gate", *command.split(), *arguments)
            print(
                f"| {command} | {len(rows):,} | {seconds:.1f} | {seconds / reference:.2f} | {memory:,.0f} |"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--steps", type=int, default=1_000_000)
    options = parser.parse_args()
    promise(options.trials)
    print()
    early_stops(options.trials // 4)
    print()
    speed(options.steps)
