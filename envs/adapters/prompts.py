"""A data set of prompts, split once and kept in a database from which each worker reads only its rows."""

import json
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing
from datetime import date, time
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import Any

from ...common.atomic import made_once
from ...common.digests import short_digest
from ...common.errors import InputError
from ...episodes.messages import as_observation, observation_text
from ..base import SPLITS
from ..cache import cache_folder
from ..content import content_digest
from ..split_files import SPLIT_NAMES, files_by_split
from ..splits import check_split, split_of
from .hub import local_copy
from .prompt_files import is_readable, read_columns

MAX_PROMPTS = 2_000_000  # Every worker holds their ids.
_FORMAT = 2  # Raise it whenever the same files would give another table.
_SCHEMA = """
    PRAGMA journal_mode = OFF;
    CREATE TABLE tasks (id TEXT PRIMARY KEY, digest TEXT, wording TEXT, split INTEGER, row TEXT);
    CREATE TABLE facts (facts TEXT);
"""


class PromptTable:
    """One split of the user's data set.

    Args:
        data: A file, a folder or a Hub data set.
        split: The split whose tasks are listed.
        subset: A Hub data set's configuration.
        prompt_column: The column that holds each task's text or chat messages.
        prompt_is_task: Whether the prompt is all that the agent is told, so that it is required, and rows that
            share one belong in one split. Otherwise whole rows tell tasks apart.
    """

    def __init__(
        self,
        data: str | Path,
        split: str,
        subset: str | None,
        prompt_column: str,
        prompt_is_task: bool = True,
    ) -> None:
        check_split(split)
        path = local_copy(data, subset)

        def has_prompts(file: Path) -> bool:
            rows = islice(read_columns(file, prompt_column), 1)
            return any(prompt_column in row or not prompt_is_task for _, row in rows)

        files, notes = files_by_split(path, "prompts", is_readable, has_prompts)
        key = content_digest(files), [*files.values()], [file.suffixes for file in files], prompt_column
        database = made_once(
            cache_folder("prompts") / f"{short_digest(ascii((_FORMAT, key, prompt_is_task)))}.sqlite",
            lambda draft: _build(files, prompt_column, prompt_is_task, draft),
        )
        # It is never written again, so it needs no locks.
        self._database = sqlite3.connect(
            f"{database.resolve().as_uri()}?immutable=1", uri=True, check_same_thread=False
        )
        facts = json.loads(self._database.execute("SELECT facts FROM facts").fetchone()[0])
        self.digest: str = facts["digest"]
        self.columns: list[str] = facts["columns"]
        if facts["left_out"]:
            notes.append(
                f"{data}: {facts['left_out']} rows are left out, since they repeat another row or a held-out prompt."
            )
        self.notes = notes
        # In the order of their digests, so that the first few are a sample.
        listed = self._database.execute(
            "SELECT id FROM tasks WHERE split = ? ORDER BY digest", [SPLITS.index(split)]
        )
        self.task_ids = tuple(task_id for (task_id,) in listed)
        if not self.task_ids:
            raise InputError(
                f"{data} has no prompt in the {split} split. Add rows, give them a `split` column, or put a "
                f"file with {split!r} in its name in a folder with the others."
            )

    def row(self, task_id: str) -> dict[str, Any]:
        return json.loads(
            self._database.execute("SELECT row FROM tasks WHERE id = ?", [task_id]).fetchone()[0]
        )

    def close(self) -> None:
        self._database.close()


def _build(files: Mapping[Path, str | None], prompt_column: str, prompt_is_task: bool, path: Path) -> None:
    with closing(sqlite3.connect(path)) as database, database:
        database.executescript(_SCHEMA)
        columns: dict[str, None] = {}
        count = 0
        for count, (place, row, named) in enumerate(_all_rows(files, prompt_column), start=1):
            if count > MAX_PROMPTS:
                raise InputError(f"{place}: this passes the limit of {MAX_PROMPTS:,} prompts. Give a sample.")
            columns |= dict.fromkeys(row)
            stored = _as_json(row, place)
            digest = short_digest(stored)
            prompt = _prompt_text(row, prompt_column, place, required=prompt_is_task)
            task = {key: value for key, value in row.items() if key not in ("id", "split")}
            wording = short_digest(
                " ".join(prompt.casefold().split()) if prompt_is_task else _as_json(task, place)
            )
            values = digest, wording, _given_split(row, named, place), stored
            # Each file of a data set may number its rows from 1.
            own_id = json.dumps(row["id"]).strip('"') if row.get("id") not in (None, "") else digest
            for task_id in (own_id, f"{own_id}-{digest}"):
                earlier = database.execute(
                    "SELECT digest, split FROM tasks WHERE id = ?", [task_id]
                ).fetchone()
                if earlier is None or earlier[0] == digest:
                    if earlier is None or (values[2] or 0) > (earlier[1] or 0):
                        database.execute("REPLACE INTO tasks VALUES (?, ?, ?, ?, ?)", [task_id, *values])
                    break
        _assign_splits(database)
        tasks = database.execute("SELECT digest, split FROM tasks ORDER BY digest").fetchall()
        facts = {"digest": short_digest(ascii(tasks)), "columns": [*columns], "left_out": count - len(tasks)}
        database.execute("INSERT INTO facts VALUES (?)", [json.dumps(facts)])


def _all_rows(
    files: Mapping[Path, str | None], prompt_column: str
) -> Iterator[tuple[str, dict[str, Any], str | None]]:
    for path, named in files.items():
        for place, row in read_columns(path, prompt_column):
            yield place, row, named


def _assign_splits(database: sqlite3.Connection) -> None:
    """A split that the data doesn't give is taken from the training rows. No wording stays in two splits."""
    given = {
        SPLITS[index] for (index,) in database.execute("SELECT DISTINCT split FROM tasks WHERE split > 0")
    }

    def by_hash(wording: str) -> int:
        return 0 if (split := split_of(wording)) in given else SPLITS.index(split)

    database.create_function("by_hash", 1, by_hash)
    database.executescript("""
        CREATE INDEX wordings ON tasks (wording, split);
        DELETE FROM tasks
            WHERE coalesce(split, 0) < (SELECT max(split) FROM tasks AS other WHERE other.wording = tasks.wording);
        UPDATE tasks SET split = by_hash(wording) WHERE coalesce(split, 0) = 0;
        CREATE INDEX listing ON tasks (split, digest, id);
    """)


def _given_split(row: Mapping[str, Any], named: str | None, place: str) -> int | None:
    """The place in `SPLITS` of the split that the row's column gives, or else its file's name."""
    if given := str(row.get("split") or "").strip().lower():
        if given not in SPLIT_NAMES:
            raise InputError(f"{place}: there is no split {given!r}. Choose from: {', '.join(SPLITS)}.")
        named = SPLIT_NAMES[given]
    return None if named is None else SPLITS.index(named)


def _prompt_text(row: Mapping[str, Any], column: str, place: str, required: bool) -> str:
    prompt = row.get(column)
    if prompt is None or (isinstance(prompt, str) and not prompt.strip()):
        if not required:
            return ""
        if column in row:
            raise InputError(f"{place}: the {column} is empty. Fill it in, or remove the row.")
        raise InputError(
            f"{place}: there is no {column!r} here, among {', '.join(row)}. Add it, or name the prompts' column "
            "as env.prompt_column."
        )
    if not isinstance(prompt, str | list):
        raise InputError(f"{place}: the {column} is {prompt!r:.60}. Give text, or a list of chat messages.")
    try:
        return observation_text(as_observation(prompt))
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


def _as_json(row: Mapping[str, Any], place: str) -> str:
    def as_text(value: object) -> str:
        if isinstance(value, date | time | Decimal):
            return str(value)
        raise InputError(
            f"{place}: a column holds {type(value).__name__}, and only text and numbers are read. Remove it."
        )

    return json.dumps(row, sort_keys=True, default=as_text)
