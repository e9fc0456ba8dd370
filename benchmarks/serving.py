"""`foresay serve` with many clients, against `rollout` on the same greedy episodes, and the server's memory.

python -m benchmarks.serving RUN [--clients 32] [--tasks 64] [--rounds 4]

Each round plays other tasks, so the server finds nothing of an earlier one in its cache.
"""

import json
import re
import subprocess
import sys
from pathlib import Path
from time import perf_counter, process_time
from typing import Annotated

import psutil
import typer

from foresay.config.loading import parse_overrides
from foresay.config.runs import open_run
from foresay.policy.exchange import Answerer
from foresay.rollouts.session import Session, Tasks, open_session
from foresay.scripts.options import set_up_libraries


def timed(session: Session, policy: Answerer, tasks: Tasks) -> tuple[list[list[str]], float, float]:
    """Each episode's actions, the seconds, and this process's CPU seconds."""
    results = session.play(policy, tasks, 1, "play")
    began, cpu = perf_counter(), process_time()
    actions = [[step.action for step in result.episode.steps] for result in results]
    return actions, perf_counter() - began, process_time() - cpu


def main(
    run: str,
    clients: int = 32,
    tasks: int = 64,
    rounds: int = 4,
    split: str = "train",
    cache_tokens: int = 2**17,
    assignments: Annotated[list[str] | None, typer.Option("--set")] = None,
) -> None:
    set_up_libraries()
    overrides = {
        "sampling.temperature": 0,
        "compute.batch_episodes": clients,
        "compute.server_requests": clients,
    }
    command = [
        Path(sys.executable).with_name("foresay"),
        "serve",
        run,
        "--port=0",
        f"--cache-tokens={cache_tokens}",
    ]
    with (
        subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server,
        open_session(open_run(run, overrides | parse_overrides(assignments)), split) as session,
    ):
        try:
            url = next(found[0] for line in server.stderr if (found := re.search(r"http://\S+/v1", line)))
            process, local, served = psutil.Process(server.pid), session.load_policy(), session.connect(url)
            chosen, rows = session.choose_tasks(tasks * rounds + clients), []
            if len(chosen) < tasks * rounds + clients:
                raise SystemExit(f"The split has only {len(chosen)} tasks. Lower --tasks or --rounds.")
            for policy in (local, served):  # This starts the workers and warms both models.
                timed(session, policy, chosen[-clients:])
            for start in range(0, tasks * rounds, tasks):
                actions, seconds, cpu = timed(session, local, chosen[start : start + tasks])
                server_cpu = -sum(process.cpu_times()[:2])
                served_actions, served_seconds, client_cpu = timed(
                    session, served, chosen[start : start + tasks]
                )
                server_cpu += sum(process.cpu_times()[:2])
                steps, served_steps = sum(map(len, actions)), sum(map(len, served_actions))
                rows.append(
                    {
                        "rollout_steps_a_second": steps / seconds,
                        "share_of_throughput": (served_steps / served_seconds) / (steps / seconds),
                        "cpu_ms_a_step": {
                            "rollout": 1000 * cpu / steps,
                            "server": 1000 * server_cpu / served_steps,
                            "client": 1000 * client_cpu / served_steps,
                        },
                        "same_episodes": sum(a == b for a, b in zip(actions, served_actions, strict=True))
                        / tasks,
                        "server_mib": process.memory_info().rss / 2**20,
                    }
                )
        finally:
            server.terminate()
    print(json.dumps(rows, indent=2))


if __name__ == "__main__":
    typer.run(main)
