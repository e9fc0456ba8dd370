"""`foresay evaluate`, start to finish, against 100 calls of scikit-learn's AUROC on the same rows.

    python -m benchmarks.evaluation [--steps 1000000] [--ten-times]

Times are CPU seconds, summed over threads, so they hold on a busy machine.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl
from sklearn.metrics import roc_auc_score

from tests.evaluation.simulate import simulate

STEPS_A_TASK = 40  # about, with four attempts

# A child's ru_maxrss starts from its parent's, so the command reports its own high-water mark.
MEASURED = """
import atexit, sys
from foresay.scripts.cli import main
peak = lambda: open("/proc/self/status").read().split("VmHWM:")[1].split()[0]
atexit.register(lambda: print(peak(), file=sys.stderr))
main()
"""


def run(*arguments: object) -> tuple[float, float]:
    """A command's CPU seconds and its peak memory in MiB."""
    before = os.times()
    done = subprocess.run(
        [sys.executable, "-c", MEASURED, *map(str, arguments)], capture_output=True, text=True
    )
    after = os.times()
    if done.returncode:
        sys.exit(done.stderr)
    seconds = after.children_user + after.children_system - before.children_user - before.children_system
    return seconds, int(done.stderr.split()[-1]) / 1024


def hundred_aurocs(steps: pl.DataFrame) -> float:
    """From the fastest of five calls."""
    success, confidence = steps["success"].to_numpy(), steps["confidence"].to_numpy()
    seconds = []
    for _ in range(5):
        start = time.process_time()
        roc_auc_score(success, confidence)
        seconds.append(time.process_time() - start)
    return 100 * min(seconds)


def write(steps: pl.DataFrame, path: Path) -> Path:
    if path.suffix == ".csv":
        steps.write_csv(path)
    elif path.suffix == ".parquet":
        steps.write_parquet(path)
    else:
        step = pl.struct(
            "confidence", observation=pl.lit("You are in a room. " * 10), action=pl.lit("go east")
        )
        episodes = steps.group_by("task_id", "attempt").agg(pl.first("success") == 1, steps=step)
        episodes.write_ndjson(path)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--ten-times", action="store_true", help="also time ten times as many steps")
    options = parser.parse_args()

    steps = simulate(options.steps // STEPS_A_TASK)
    distinct = steps.with_columns(
        pl.col("confidence") * 0.99 + np.random.default_rng(0).random(len(steps)) / 100
    )
    cases = [
        ("small", simulate(40, 6), ".csv", ()),
        ("two-digit scores", steps, ".csv", ()),
        ("two-digit scores", steps, ".jsonl", ()),
        ("all scores distinct", distinct, ".parquet", ()),
        ("each row its own task", distinct.select("confidence", "success"), ".csv", ()),
        ("with --report", steps, ".csv", ("--report",)),
    ]
    if options.ten_times:
        cases.append(("ten times the steps", simulate(10 * options.steps // STEPS_A_TASK), ".csv", ()))
    print("| input | format | steps | CPU s | of 100 AUROC calls | peak MiB |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for name, rows, suffix, report in cases:
            path = write(rows, Path(folder, f"steps{suffix}"))
            seconds, memory = run("evaluate", path, *(report and (*report, Path(folder, "report.html"))))
            share = f"{seconds / hundred_aurocs(rows):.2f}" if len(rows) > 10_000 else ""
            print(
                f"| {name} | {suffix} | {len(rows):,} | {seconds:.1f} | {share} | {memory:,.0f} |", flush=True
            )


if __name__ == "__main__":
    main()
