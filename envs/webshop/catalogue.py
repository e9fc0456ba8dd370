"""An indexed catalogue, read from disk as it is needed."""

import json
import re
import sqlite3
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from threading import Lock
from typing import Any, overload

import numpy as np

from .goals import make_goal
from .records import Product, ShopGoal, ShopRequest
from .search import Index

DATABASE, COLOURS = "shop.sqlite", "colours.json"
MAX_HITS = 50
GOALS_A_PRODUCT = 2**32  # a task's key is its product's row times this, plus the goal's number


def keys_file(folder: Path, kind: str, split_by: str, split: str) -> Path:
    return folder / f"{kind}-{split_by}-{split}.npy"


class Catalogue:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.colours: list[str] = json.loads((folder / COLOURS).read_bytes())
        # Never written again, so it needs no file locks, and a forked worker can keep the connection.
        self._database = sqlite3.connect(
            f"{(folder / DATABASE).resolve().as_uri()}?immutable=1", uri=True, check_same_thread=False
        )
        self._lock = Lock()
        self._index = Index(
            folder, lambda term: self._one("SELECT start, stop FROM terms WHERE term = ?", term)
        )
        self.product = lru_cache(maxsize=4096)(self._product)
        self.search = lru_cache(maxsize=1024)(self._search)

    def row_of(self, asin: str) -> int | None:
        found = asin.isprintable() and self._one("SELECT row FROM ids WHERE asin = ?", asin)
        return found[0] if found else None

    def asin_of(self, row: int) -> str:
        return self._one("SELECT asin FROM ids WHERE row = ?", row)[0]

    def goal(self, kind: str, row: int, number: int) -> ShopGoal:
        found = self._one("SELECT requests, caps FROM requests WHERE kind = ? AND row = ?", kind, row)
        requests, caps = map(json.loads, found)
        return make_goal(self.product(row), [ShopRequest(*each) for each in requests], caps, number)

    def _product(self, row: int) -> Product:
        return Product(*json.loads(self._one("SELECT record FROM products WHERE row = ?", row)[0]))

    def _search(self, query: str) -> tuple[int, ...]:
        return tuple(self._index.search(query, MAX_HITS))

    def _one(self, sql: str, *values: object) -> Any:
        with self._lock:
            return self._database.execute(sql, values).fetchone()

    def __reduce__(self) -> tuple[Any, ...]:
        return Catalogue, (self.folder,)  # another process opens the same files


class TaskIds(Sequence[str]):
    """A split's ids, `<product>/<kind>-<number>`. They are made on demand, since there can be millions."""

    def __init__(self, catalogue: Catalogue, kind: str, split_by: str, split: str) -> None:
        self._catalogue, self._kind = catalogue, kind
        self._keys = np.asarray(np.load(keys_file(catalogue.folder, kind, split_by, split), mmap_mode="r"))

    def __len__(self) -> int:
        return len(self._keys)

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> list[str]: ...
    def __getitem__(self, index: int | slice) -> str | list[str]:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        row, number = divmod(int(self._keys[index]), GOALS_A_PRODUCT)
        return f"{self._catalogue.asin_of(row)}/{self._kind}-{number}"

    def __contains__(self, task_id: object) -> bool:
        place = self.locate(task_id) if isinstance(task_id, str) else None
        return place is not None and place[0] * GOALS_A_PRODUCT + place[1] in self._keys

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and len(self) == len(other) and list(self) == list(other)

    def locate(self, task_id: str) -> tuple[int, int] | None:
        """The product's row and the goal's number."""
        match = re.fullmatch(rf"(.*)/{self._kind}-(0|[1-9][0-9]{{0,8}})", task_id)
        row = match and self._catalogue.row_of(match[1])
        return None if match is None or row is None else (row, int(match[2]))
