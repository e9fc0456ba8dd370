"""A file's episodes as one checked table, whatever format they came in."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from hashlib import sha256
from typing import Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from ...common.errors import InputError, did_you_mean
from ...common.sources import Source
from ..records import Provenance, ScoreKind

STATED = "stated"
MAX_STEP = 100_000  # The highest number that a step may have.
MAX_ROWS = 12_000_000  # Evaluating this many steps takes about 3 GB.
EPISODE = ("group", "task_id", "attempt")
LOST_SCHEMA = {"group": pl.String, "task_id": pl.String}


def score_column(name: str) -> str:
    return f"score:{name}"


@dataclass(frozen=True)
class Log:
    """The steps of a file, without their text.

    `rows` has a row for each step, sorted by episode and step. Its columns are line, group, task_id, attempt,
    step, success, withheld, crashed, prompt_cut, reply_cut, tokens (the reply's count, or null), and a
    `score_column` for each score.
    """

    source: Source
    rows: pl.DataFrame
    kinds: Mapping[str, ScoreKind]  # The keys are the scores' names.
    provenances: tuple[Provenance, ...] = ()  # Each distinct one is listed once.
    # A row for each episode with no step, and so no outcome that a score could be judged on.
    lost: pl.DataFrame = field(default_factory=lambda: pl.DataFrame(schema=LOST_SCHEMA))
    notes: tuple[str, ...] = ()  # Whatever the reader had to assume.

    @cached_property
    def task_ids(self) -> pl.Series:
        return self.rows["task_id"].unique(maintain_order=True)

    @cached_property
    def task(self) -> NDArray[np.intp]:
        """Each step's place in `task_ids`."""
        return self.rows["task_id"].rle_id().to_numpy().astype(np.intp)

    @cached_property
    def starts(self) -> NDArray[np.intp]:
        """The row at which each episode begins."""
        return np.flatnonzero(self.rows.select(~_same_as_previous(*EPISODE)).to_series().to_numpy())

    @cached_property
    def episode(self) -> NDArray[np.intp]:
        """Each step's place in `starts`."""
        return np.repeat(np.arange(len(self.starts)), np.diff(self.starts, append=len(self.rows)))

    @property
    def step(self) -> NDArray[np.int64]:
        return self.rows["step"].to_numpy()

    @cached_property
    def success(self) -> NDArray[np.bool_]:
        return self.rows["success"].to_numpy()

    @cached_property
    def withheld(self) -> NDArray[np.bool_]:
        return self.rows["withheld"].to_numpy()

    @cached_property
    def expected_step(self) -> NDArray[np.int64]:
        """The number that each step would have if none were missing just before it."""
        expected = np.roll(self.step, 1) + 1
        expected[self.starts] = 0
        return expected

    def score(self, name: str) -> NDArray[np.float64]:
        """The score of each step, which is NaN where the step has none."""
        if name not in self.kinds:
            advice = did_you_mean(name, self.kinds) if self.kinds else "It has no scores at all."
            raise InputError(f"{self.source.path} has no score {name!r}. {advice}")
        return self.rows[score_column(name)].to_numpy()

    def where(self, keep: pl.Expr) -> Self:
        return replace(self, rows=self.rows.filter(keep))


def checked(log: Log) -> Log:
    """Put a reader's rows in order, and refuse those that contradict each other."""
    rows, source = log.rows, log.source
    if rows.is_empty():
        lost = f" ({len(log.lost)} were lost)" if len(log.lost) else ""
        raise InputError(f"{source.path} holds no episode with a step{lost}.")
    if rows["task_id"].is_null().all():
        rows = _a_task_each(rows, log.kinds)
    if (row := first_where(rows, pl.col("task_id").is_null())) is not None:
        raise source.error(row["line"], "there is no task_id here, though there is elsewhere. Fill it in.")
    rows = rows.sort(*EPISODE, "step", "line").with_columns(earlier=pl.col("line").shift())
    for clash, message in (
        (_same_as_previous(*EPISODE, "step"), "has step {step} twice: here and at {earlier}"),
        (
            _same_as_previous(*EPISODE) & ~_same_as_previous("success"),
            "has two outcomes: one here and the other at {earlier}",
        ),
    ):
        if (row := first_where(rows, clash)) is not None:
            fault = message.format(step=row["step"], earlier=f"{source.unit} {row['earlier']}")
            raise source.error(
                row["line"],
                f"task {row['task_id']!r}, attempt {row['attempt']!r} {fault}. Remove the wrong one, "
                "or tell them apart with --column attempt=NAME, --column step=NAME or --by NAME.",
            )
    notes = log.notes
    if rows["step"].min() == 1:
        rows = rows.with_columns(pl.col("step") - 1)
        notes += ("Steps are numbered from 1, so step 1 is taken as the first.",)
    if rows["withheld"].any():  # A table may mark only the step at which the gate stopped the episode.
        rows = rows.with_columns(pl.col("withheld").any().over(*EPISODE))
    log = replace(log, rows=rows.drop("earlier").rechunk())
    if len(after_a_gap := log.rows["line"].filter(log.step != log.expected_step)):
        notes += (
            f"Some steps are missing, such as the one before {source.unit} {after_a_gap.min()}. Check the ids.",
        )
    return replace(log, notes=notes)


def check_row_count(count: int, source: Source) -> None:
    if count > MAX_ROWS:
        raise InputError(
            f"{source.path} has more than {MAX_ROWS:,} steps, the limit. Keep a random sample of its tasks."
        )


def guess_kind(scores: pl.Series) -> ScoreKind:
    """A score that its file doesn't describe is a probability if all its values lie in 0 to 1."""
    return ScoreKind(probability=bool(scores.drop_nans().is_between(0, 1).all()))


def refuse_reserved(scores: Container[str], source: Source) -> None:
    if STATED in scores:
        raise InputError(f"{source.path} has a score named {STATED!r}, the confidence's own name. Rename it.")


def first_where(rows: pl.DataFrame, fault: pl.Expr) -> dict | None:
    """The earliest row in the file that has the fault."""
    faulty = rows.filter(fault)
    return None if faulty.is_empty() else faulty.bottom_k(1, by="line").row(0, named=True)


def _same_as_previous(*columns: str) -> pl.Expr:
    return pl.all_horizontal(pl.col(name).eq_missing(pl.col(name).shift()) for name in columns)


def _a_task_each(rows: pl.DataFrame, kinds: Mapping[str, ScoreKind]) -> pl.DataFrame:
    """Make each record a task, named after the file's content.

    A shuffled copy of the file then has the same tasks, and an unrelated file has none of them.
    """
    content = ["success", *map(score_column, kinds)]
    rows = rows.sort("group", "step", *content, "line")
    digest = sha256(rows.select(content).cast(pl.Float64).to_numpy().tobytes()).hexdigest()[:8]
    task_id = pl.format(f"{digest}-{{}}", pl.min("place").over("line"))
    return rows.with_row_index("place").with_columns(task_id=task_id).drop("place")
