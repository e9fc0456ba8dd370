"""Turning the original's files into a catalogue that opens at once."""

import json
import random
import sqlite3
from array import array
from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import lru_cache
from pathlib import Path
from typing import TypeVar

import numpy as np
from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn

from ...common.atomic import made_once
from ...common.digests import short_digest
from ..base import SPLITS
from ..cache import cache_folder
from ..splits import split_of
from .analysis import searchable_text
from .catalogue import COLOURS, DATABASE, GOALS_A_PRODUCT, Catalogue, keys_file
from .files import ShopFiles, read_colours, read_human_requests, read_products
from .goals import KINDS, count_goals, draw_price_cap, make_goal, winning_options
from .pages import option_names
from .records import Product, ShopRequest
from .reward import PurchaseGrader
from .search import IndexWriter

T = TypeVar("T")

FORMAT = 1  # raise it whenever the same files would give another catalogue
SPLIT_RULES = ("product", "original")
_SHUFFLE_SEED = 233  # the original's
_ORIGINAL_SPLITS = {"test": slice(500), "validation": slice(500, 1500), "train": slice(1500, None)}
_SCHEMA = """
    PRAGMA journal_mode = OFF;
    CREATE TABLE products (row INTEGER PRIMARY KEY, record TEXT);
    CREATE TABLE ids (row INTEGER PRIMARY KEY, asin TEXT UNIQUE);
    CREATE TABLE requests (kind TEXT, row INTEGER, requests TEXT, caps TEXT, PRIMARY KEY (kind, row));
    CREATE TABLE terms (term TEXT PRIMARY KEY, start INTEGER, stop INTEGER) WITHOUT ROWID;
"""


def open_catalogue(files: ShopFiles) -> Catalogue:
    """Index the files if they are new or have changed. A process opens each catalogue once."""
    # Not by path, so that moving a folder keeps its index.
    stamps = [
        (stat.st_ino, stat.st_size, stat.st_mtime_ns) for stat in (path.stat() for path in files if path)
    ]
    folder = cache_folder("webshop-indexes") / short_digest(json.dumps([FORMAT, stamps]))
    return _opened(made_once(folder, lambda draft: _index(files, draft)))


_opened = lru_cache(maxsize=8)(Catalogue)


def _index(files: ShopFiles, folder: Path) -> None:
    folder.mkdir()
    colours = read_colours(files.colours)
    (folder / COLOURS).write_text(json.dumps(colours))
    # The original leaves prices and caps unseeded. These are the ones it draws after `random.seed(0)`.
    draws = random.Random(0)
    with closing(sqlite3.connect(folder / DATABASE)) as database, database:
        database.executescript(_SCHEMA)
        _store_products(files, draws, database, IndexWriter(folder))
        after_prices = draws.getstate()
        for kind in KINDS:
            draws.setstate(after_prices)
            _store_splits(_draw_goals(kind, draws, database, PurchaseGrader(colours)), folder, kind)


def _store_products(
    files: ShopFiles, draws: random.Random, database: sqlite3.Connection, index: IndexWriter
) -> None:
    human = read_human_requests(files.human_requests) if files.human_requests else {}
    for row, (product, synthetic) in enumerate(_counted(read_products(files, draws), "Indexing products")):
        database.execute("INSERT INTO products VALUES (?, ?)", (row, json.dumps(product)))
        database.execute("INSERT INTO ids VALUES (?, ?)", (row, product.asin))
        for kind, requests in {"synthetic": synthetic, "human": human.get(product.asin)}.items():
            if requests:
                database.execute(
                    "INSERT INTO requests VALUES (?, ?, ?, NULL)", (kind, row, json.dumps(requests))
                )
        index.add(searchable_text(product))
    by_id = [row for (row,) in database.execute("SELECT row FROM ids ORDER BY asin")]
    database.executemany("INSERT INTO terms VALUES (?, ?, ?)", index.finish(tie_order=by_id))


def _draw_goals(
    kind: str, draws: random.Random, database: sqlite3.Connection, grader: PurchaseGrader
) -> Iterator[tuple[int, str | None]]:
    """Draw the price caps. Yields each goal's key and its product's split, or None if it can't be won."""
    rows = database.execute("SELECT row FROM requests WHERE kind = ? ORDER BY row", (kind,)).fetchall()
    for (row,) in _counted(rows, f"Checking {kind} goals"):
        select = "SELECT record, requests FROM products JOIN requests USING (row) WHERE kind = ? AND row = ?"
        record, stored = map(json.loads, database.execute(select, (kind, row)).fetchone())
        product, requests = Product(*record), [ShopRequest(*each) for each in stored]
        caps = [draw_price_cap(product.price, draws) for _ in requests]
        database.execute(
            "UPDATE requests SET caps = ? WHERE kind = ? AND row = ?", (json.dumps(caps), kind, row)
        )
        names, split = option_names(product), split_of(product.asin)
        fits: dict[tuple[str, ...], bool] = {}  # options aside; hundreds of goals can share the answer
        for number in range(count_goals(product, requests)):
            goal = make_goal(product, requests, caps, number)
            attributes = tuple(goal.attributes)
            if attributes not in fits:
                fits[attributes] = grader.score(goal._replace(options=[]), product, []) == 1
            winnable = fits[attributes] and winning_options(goal, grader, names) is not None
            yield row * GOALS_A_PRODUCT + number, split if winnable else None


def _store_splits(goals: Iterator[tuple[int, str | None]], folder: Path, kind: str) -> None:
    all_keys, all_splits = array("q"), array("b")
    for key, split in goals:
        all_keys.append(key)
        all_splits.append(SPLITS.index(split) if split else -1)
    order = array("q", range(len(all_keys)))
    random.Random(_SHUFFLE_SEED).shuffle(order)
    keys, splits = np.asarray(all_keys)[order], np.asarray(all_splits)[order]
    for position, split in enumerate(SPLITS):
        np.save(keys_file(folder, kind, "product", split), keys[splits == position])
        np.save(keys_file(folder, kind, "original", split), keys[_ORIGINAL_SPLITS[split]])


def _counted(items: Iterable[T], label: str) -> Iterator[T]:
    """The full catalogue takes minutes, so a terminal shows how far it has got."""
    console = Console(stderr=True)
    columns = (f"{label}: {{task.completed:,.0f}}", TimeElapsedColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        yield from progress.track(items)
