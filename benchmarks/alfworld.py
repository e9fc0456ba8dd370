"""ALFWorld beside the stock environment, and what a long run leaves behind.

python -m benchmarks.alfworld speed DATA     DATA holds json_2.1.1
python -m benchmarks.alfworld growth DATA
"""

import gc
import json
import os
import random
import tempfile
import time
from pathlib import Path

import psutil
import typer
from alfworld.agents.environment.alfred_tw_env import AlfredDemangler
from textworld import EnvInfos
from textworld.envs import PddlEnv

from foresay.envs.alfworld import engine
from foresay.envs.alfworld.env import ALFWorldEnv

SPLITS = ("train", "valid_seen", "valid_unseen", "valid_train")
MIB = 2**20
app = typer.Typer(help=__doc__, add_completion=False, rich_markup_mode=None)

Trajectory = list[tuple[str, list[str], bool]]


def play_stock(
    stock: AlfredDemangler, path: Path, steps: int, draws: random.Random
) -> tuple[list[str], Trajectory]:
    """Random admissible commands. Returns them with what the game said."""
    stock.load(str(path))
    states, actions = [stock.reset()], []
    while len(actions) < steps and not states[-1]["won"]:
        actions.append(draws.choice(states[-1]["admissible_commands"]))
        states.append(stock.step(actions[-1])[0])
    return actions, [(state.feedback, state["admissible_commands"], state["won"]) for state in states]


def play_ours(envs: list[ALFWorldEnv], scripts: dict[str, list[str]]) -> dict[str, Trajectory]:
    """As many episodes at once as there are environments, their steps taken in turn."""
    transcripts: dict[str, Trajectory] = {task: [] for task in scripts}
    tasks = list(scripts)
    for first in range(0, len(tasks), len(envs)):
        batch = list(zip(envs, tasks[first:], strict=False))
        for turn in range(-1, max(map(len, scripts.values()))):
            for env, task in batch:
                if turn < len(scripts[task]):
                    text, *_, info = (
                        env.step(scripts[task][turn]) if turn >= 0 else env.reset(options={"task_id": task})
                    )
                    transcripts[task].append((text, info["admissible"], info["success"]))
    return transcripts


@app.command()
def speed(data: Path, games: int = 24) -> None:
    """Whole episodes in CPU time, loads and resets included. Both sides must give the same transcripts."""
    stock = AlfredDemangler(PddlEnv(EnvInfos(won=True, admissible_commands=True)))
    envs = [ALFWorldEnv(data=data) for _ in range(8)]
    draws = random.Random(0)
    tasks = draws.sample(envs[0].task_ids, games)
    for steps in (10, 50):
        start, scripts, expected = time.process_time(), {}, {}
        for task in tasks:
            path = data / "json_2.1.1" / "train" / task / "game.tw-pddl"
            scripts[task], expected[task] = play_stock(stock, path, steps, draws)
        stock_time, total = time.process_time() - start, sum(map(len, scripts.values()))
        print(f"{steps}-step episodes, stock: {total / stock_time:.0f} steps/s")
        with tempfile.TemporaryDirectory() as os.environ["FORESAY_CACHE"]:
            for case, width in (("first play", 1), ("translated before", 1), ("8 games in turn", 8)):
                engine._load_game.cache_clear()
                start = time.process_time()
                transcripts = play_ours(envs[:width], scripts)
                taken = time.process_time() - start
                assert transcripts == expected
                print(f"  {case}: {total / taken:.0f} steps/s, {stock_time / taken:.1f}x")


@app.command()
def growth(data: Path, episodes: int = 1000) -> None:
    """Go round every game, playing its own walkthrough and the oracle by turns."""
    envs = {split: ALFWorldEnv(data=data, split=split) for split in SPLITS}
    tasks = [(split, task) for split, env in envs.items() for task in env.task_ids]
    random.Random(0).shuffle(tasks)
    process, won = psutil.Process(), {"walkthrough": set(), "oracle": set()}
    with tempfile.TemporaryDirectory() as scratch:
        tempfile.tempdir = os.environ["TMPDIR"] = scratch
        for episode in range(1, episodes + 1):
            lap, position = divmod(episode - 1, len(tasks))
            split, task = tasks[position]
            env, player = envs[split], "oracle" if lap % 2 else "walkthrough"
            game = json.loads((data / "json_2.1.1" / split / task / "game.tw-pddl").read_bytes())
            env.reset(options={"task_id": task})
            for action in iter(env.oracle, None) if player == "oracle" else game["walkthrough"]:
                if env.step(action)[-1]["success"]:
                    won[player].add(task)
                    break
            if episode % (episodes // 10) == 0:
                gc.collect()
                files = len(list(Path(scratch).rglob("*")))
                copies = sum("libdownward" in area.path for area in process.memory_maps())
                memory = process.memory_info().rss / MIB
                print(
                    f"{episode} episodes: {memory:.0f} MiB, {files} temporary files, {copies} library copies"
                )
    print(f"Of {len(tasks)} games, won by", {player: len(games) for player, games in won.items()})


if __name__ == "__main__":
    app()
