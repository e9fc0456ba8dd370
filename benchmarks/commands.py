"""Every command, as its Python function and from the shell, on an input and on ten times that input.

The model is tiny, so that the time is foresay's own and not the model's. No download is needed.
"""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import chdir, redirect_stderr
from pathlib import Path
from tempfile import TemporaryDirectory
from time import process_time
from typing import Annotated

import gymnasium
import psutil
import typer

import foresay
from foresay.rl.trainer import Trainer
from foresay.scripts.options import set_up_libraries
from tests import tiny
from tests.caller import request, save_caller
from tests.calls.samples import write
from tests.encoder import save_encoder

Case = tuple[Callable[[], object], str]  # the function's call, and the same as a command


def prepare() -> None:
    tiny.base_model().save_pretrained("model")
    tiny.tokenizer().save_pretrained("model")
    save_encoder(Path("encoder"))
    Path("tiny.toml").write_text("""
model = { name = "model", dtype = "float32", lora_rank = 4 }
env = { name = "tests.toy:Doors", max_steps = 6, rooms = 2 }
train = { iterations = 2, tasks = 4, attempts = 4 }
test = { tasks = 8, attempts = 2, before = false }
baselines = { encoder = "encoder", tasks = 9, attempts = 8, trees = 50 }
compute = { workers = false }
log = { trackers = [] }
""")
    foresay.train("tiny.toml", "run")
    Path("caller").mkdir()
    foresay.train(save_caller(Path("caller").absolute(), "encoder"), "calls")
    foresay.rollout("run", "fitting.jsonl", split="validation", attempts=20)
    foresay.fit_gate("fitting.jsonl", "gate.json", error_cost=1, handoff_cost=0.9)


def cases(n: int) -> Iterator[tuple[str, Case]]:
    """At `n` times the size. A case may read what the function of one before it wrote."""

    def sets(values: dict[str, object]) -> str:
        return " ".join(f"--set {key}={value}" for key, value in values.items())

    played, requests = f"played-{n}.jsonl", f"requests-{n}.jsonl"
    write(Path(requests), map(request, range(60 * n)))
    longer, attempts = {"train.iterations": 4 * n}, {"test.attempts": 4 * n}
    offline = longer | {"offline.data": f"recorded-{n}.jsonl"}
    frozen = longer | {"model.tuning": "frozen"}
    calls = {"env.data": requests, "test.tasks": 20 * n, "baselines.tasks": 20 * n}
    Path(f"recorded-{n}.jsonl").write_bytes(b"".join(map(Path.read_bytes, recordings(n))))
    yield from {
        "making games": (lambda: make_games(n), ""),
        "train": (
            lambda: foresay.train("tiny.toml", f"t{n}", longer),
            f"train tiny.toml --out t {sets(longer)}",
        ),
        "train offline": (
            lambda: foresay.train("tiny.toml", f"o{n}", offline),
            f"train tiny.toml --out o {sets(offline)}",
        ),
        "train frozen": (
            lambda: foresay.train("tiny.toml", f"f{n}", frozen),
            f"train tiny.toml --out f {sets(frozen)}",
        ),
        "rollout": (
            lambda: foresay.rollout("run", played, attempts=40 * n),
            "rollout run --out r.jsonl --attempts 40",
        ),
        "rollout --best-of": (
            lambda: foresay.rollout("run", f"best-{n}.jsonl", attempts=40 * n, best_of=4),
            "rollout run --out best.jsonl --attempts 40 --best-of 4",
        ),
        "rollout --escalate": (
            lambda: foresay.rollout(
                "run", f"up-{n}.jsonl", attempts=40 * n, gate="gate.json", escalate="run"
            ),
            "rollout run --out up.jsonl --attempts 40 --gate gate.json --escalate run",
        ),
        "export": (lambda: foresay.export("run", f"e{n}", episodes=played), "export run --out e"),
        "export --plain": (lambda: foresay.distil(f"t{n}", f"p{n}"), "export t1 --out p --plain"),
        "baselines": (
            lambda: foresay.baselines("run", f"b{n}.jsonl", attempts | {"baselines.attempts": 8 * n}),
            f"baselines run --out b.jsonl {sets(attempts)}",
        ),
        "foresight": (
            lambda: foresay.foresight("run", tasks=2, forks=4 * n),
            "foresight run --tasks 2 --forks 4",
        ),
        "ablate": (
            lambda: foresay.ablate("tiny.toml", f"a{n}", ["brier"], 1, longer),
            f"ablate tiny.toml --out a --designs brier --seeds 1 {sets(longer)}",
        ),
        "calls rerank": (
            lambda: foresay.rerank_calls("calls", f"c{n}", calls),
            f"calls rerank calls --out c {sets(calls)}",
        ),
        "calls grade": (lambda: foresay.grade_calls(requests), f"calls grade {requests}"),
        "evaluate": (lambda: foresay.evaluate(played), f"evaluate {played}"),
        "report": (lambda: foresay.evaluate(played, report="r.html"), f"evaluate {played} --report r.html"),
        "gate fit": (
            lambda: foresay.fit_gate(played, max_risk=0.5),
            f"gate fit {played} --out g --max-risk 0.5",
        ),
        "gate fit --keep-successes": (
            lambda: foresay.fit_gate(played, keep_successes=0.5),
            f"gate fit {played} --out k --keep-successes 0.5",
        ),
        "gate apply": (lambda: foresay.apply_gate("gate.json", played), f"gate apply gate.json {played}"),
        "gate audit": (lambda: foresay.audit_gate("gate.json", played), f"gate audit gate.json {played}"),
    }.items()


def recordings(n: int) -> list[Path]:
    splits = ("train", "test")
    return [
        foresay.rollout("run", f"{split}-{n}.jsonl", split=split, attempts=4 * n).path for split in splits
    ]


def make_games(count: int) -> None:
    os.environ["FORESAY_CACHE"] = str(Path(f"games-{count}").absolute())
    env = gymnasium.make("foresay.envs:foresay/TextWorld-v0", games=count).unwrapped
    for task_id in env.task_ids:
        env.prepare(task_id)


def cpu_seconds(work: Callable[[], object]) -> float:
    """Its children's included, and other programs' not."""
    began = process_time() + sum(os.times()[2:4])
    work()
    return process_time() + sum(os.times()[2:4]) - began


def from_the_shell(command: str) -> float:
    program = [Path(sys.executable).with_name("foresay"), *command.split()]
    environment = os.environ | {"PYTHONPATH": str(Path(tiny.__file__).parents[1])}
    return cpu_seconds(lambda: subprocess.run(program, env=environment, capture_output=True, check=True))


def memory_by_iteration(iterations: int) -> list[float]:
    iterate, held = Trainer.iterate, []

    def watched(*arguments: object) -> object:
        held.append(psutil.Process().memory_info().rss / 2**20)
        return iterate(*arguments)

    Trainer.iterate = watched
    foresay.train("tiny.toml", "long", {"train.iterations": iterations, "model.lora_layers": 2})
    return held


def main(only: Annotated[str, typer.Option(help="Just the commands whose names hold this.")] = "") -> None:
    set_up_libraries()
    with TemporaryDirectory() as scratch, chdir(scratch), Path("log").open("w") as log, redirect_stderr(log):
        prepare()
        if only in "memory":
            held = memory_by_iteration(200)
            print(f"MiB held at iterations 20, 100 and 200: {held[19]:.0f}, {held[99]:.0f}, {held[-1]:.0f}\n")
        print("| CPU seconds | shell | function | ten times the input | ratio |\n|---|---|---|---|---|")
        print(f"| --help | {from_the_shell('--help'):.2f} | | | |")
        for (name, (small, command)), (_, (large, _)) in zip(cases(1), cases(10), strict=True):
            if only in name or name in ("train", "rollout"):  # Later cases read what these two write.
                once, tenfold = cpu_seconds(small), cpu_seconds(large)
                shell = f"{from_the_shell(command):.1f}" if command else ""
                print(f"| {name} | {shell} | {once:.2f} | {tenfold:.2f} | {tenfold / once:.1f} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
