"""WebShop's speed, its cost at the full catalogue's size, and what its default noun finder changes.

python -m benchmarks.webshop speed DATA      DATA holds the 1,000-product files
python -m benchmarks.webshop nouns DATA      also needs spaCy's en_core_web_sm
python -m benchmarks.webshop scale SCRATCH   writes about 9 GB there
"""

import json
import os
import random
import resource
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import Manager, get_context
from pathlib import Path
from threading import Barrier

import numpy as np
import psutil
import typer

from foresay.envs.webshop.env import WebShopEnv
from foresay.envs.webshop.generated import make_product
from foresay.envs.webshop.nouns import spacy_nouns
from foresay.envs.webshop.reward import PurchaseGrader

GIB = 2**30
app = typer.Typer(help=__doc__, add_completion=False, rich_markup_mode=None)


def steps_per_second(env: WebShopEnv, episodes: int, seed: int = 0) -> float:
    """In CPU time, resets included. A shopper searches for the request, looks at a hit and buys it."""
    draws, steps, start = random.Random(seed), 0, time.process_time()
    for index in draws.sample(range(len(env.task_ids)), episodes):
        text, _ = env.reset(options={"task_id": env.task_ids[index]})
        *_, info = env.step(f"search[{text.split(' [SEP] ')[2]}]")
        *_, info = env.step(draws.choice(info["admissible"][2:]))
        rest = ["click[Features]", "click[< Prev]", *info["admissible"][6:][-1:], "click[Buy Now]"]
        for action in rest:
            env.step(action)
        steps += 2 + len(rest)
    return steps / (time.process_time() - start)


@app.command()
def speed(data: Path) -> None:
    for name, env in {"1,000 real products": WebShopEnv(data=data), "generated": WebShopEnv()}.items():
        print(f"{name}: {steps_per_second(env, 1000):,.0f} steps/s")


@app.command()
def nouns(data: Path) -> None:
    """Score each goal product's first ten search hits both ways, with the goal's options taken as met."""
    catalogue = WebShopEnv(data=data).catalogue
    plain, tagged = (
        PurchaseGrader(catalogue.colours),
        PurchaseGrader(catalogue.colours, spacy_nouns()),
    )
    splits = (WebShopEnv(data=data, split=split).task_ids for split in ("train", "validation", "test"))
    numbers = dict(tasks.locate(task) for tasks in splits for task in tasks)
    tally: Counter[str] = Counter()
    for row, number in numbers.items():
        goal = catalogue.goal("synthetic", row, number)._replace(options=[])
        for hit in catalogue.search(goal.text)[:10]:
            ours, theirs = (grader.score(goal, catalogue.product(hit), []) for grader in (plain, tagged))
            tally["purchases"] += 1
            tally["rewards that differ"] += ours != theirs
            tally["successes by spaCy"] += theirs == 1
            tally["successes gained"] += ours == 1 > theirs
            tally["successes lost"] += theirs == 1 > ours
    print(dict(tally))


def write_large_shop(folder: Path, products: int) -> None:
    """Texts of lifelike length, from a million words with Zipf's frequencies. Ten goals a product."""
    rng = np.random.default_rng(0)
    letters = rng.integers(ord("a"), ord("z") + 1, (1_000_000, 7), np.uint8)
    vocabulary = np.array(
        [row.tobytes().decode()[: 3 + rank % 5] for rank, row in enumerate(letters)], object
    )
    cumulative = np.cumsum(1 / (np.arange(len(vocabulary)) + 30))
    labels = {}
    with (folder / "items_shuffle.json").open("w") as file:
        for number in range(products):
            listing, label = make_product(number)
            words = vocabulary[cumulative.searchsorted(rng.random(285) * cumulative[-1])].tolist()
            listing["name"] += " " + " ".join(words[:15])
            listing["full_description"] = " ".join(words[15:125])
            listing["small_description"] += [
                " ".join(words[start : start + 30]) for start in range(125, 275, 30)
            ]
            listing["small_description"].reverse()
            if number % 5 < 2:
                label["instruction"] += " for " + " ".join(words[:10])
                values = [{"value": word} for word in words[275:]]
                listing["customization_options"] = {"style": values[:5], "pattern": values[5:]}
            else:
                del label["instruction"]
            labels[listing["asin"]] = label
            file.write(("," if number else "[") + json.dumps(listing))
        file.write("]")
    (folder / "color_words.json").write_text('["black", "blue", "red"]')
    (folder / "items_ins_v2.json").write_text(json.dumps(labels))


def index(folder: Path) -> str:
    start = time.process_time()
    env = WebShopEnv(data=folder)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    size = sum(path.stat().st_size for path in env.catalogue.folder.iterdir())
    return (
        f"indexed in {time.process_time() - start:.0f} s of CPU, at a peak of {peak / GIB:.1f} GiB; "
        f"{size / GIB:.1f} GiB on disk; {len(env.task_ids):,} training goals"
    )


def work(folder: Path, seed: int, all_done: Barrier) -> tuple[float, float, int]:
    start = time.perf_counter()
    envs = [WebShopEnv(data=folder) for _ in range(16)]
    opening = time.perf_counter() - start
    rate = steps_per_second(envs[0], 1000, seed)
    all_done.wait()
    memory = psutil.Process().memory_full_info().pss  # a shared page is divided among those that map it
    all_done.wait()
    return opening, rate, memory


@app.command()
def scale(scratch: Path, products: int = 1_181_436, workers: int = 4) -> None:
    folder = scratch / f"shop-{products}"
    folder.mkdir(parents=True, exist_ok=True)
    os.environ["FORESAY_CACHE"] = str(scratch / "cache")
    if not (folder / "items_ins_v2.json").exists():
        write_large_shop(folder, products)
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        print(f"{products:,} products {pool.submit(index, folder).result()}", flush=True)
    with Manager() as manager, ProcessPoolExecutor(workers, get_context("spawn")) as pool:
        all_done = manager.Barrier(workers)
        jobs = [pool.submit(work, folder, seed, all_done) for seed in range(workers)]
        openings, rates, memories = zip(*(job.result() for job in jobs), strict=True)
    print(
        f"{workers} workers of 16 environments: open in {max(openings):.2f} s, {np.mean(rates):,.0f} steps/s "
        f"each, {sum(memories) / GIB:.2f} GiB in all after 1,000 episodes each"
    )


if __name__ == "__main__":
    app()
