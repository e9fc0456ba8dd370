"""Tables with a row a step: CSV, TSV, Parquet, or flat JSON records."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import polars as pl

from ..common.errors import InputError
from .cells import Column
from .delimited import read_delimited
from .jsonl import Record
from .log import STATED, Log, guess_kind, refuse_reserved, score_column
from .records import Provenance, ScoreKind
from .source import COMPRESSED, Source, read_whole

SCORE_PREFIX = re.compile(r"scores?[_.: ](?=.)", re.IGNORECASE)


def plain(name: str) -> str:
    """`Task ID`, `task-id` and `taskId` are all one name."""
    return re.sub(r"[\W_]", "", name).casefold()


@dataclass(frozen=True)
class Table:
    source: Source
    header: Sequence[str]
    rows: pl.DataFrame  # `line`, then the columns in the header's order
    names: Mapping[str, str]  # ours, to the file's

    @classmethod
    def from_delimited(cls, path: Path, names: Mapping[str, str]) -> Self:
        known = set(map(plain, names.values()))
        header, rows = read_delimited(Source(path), lambda name: plain(name) in known)
        blank = pl.all_horizontal(pl.exclude("line").str.strip_chars().fill_null("") == "")
        return cls(Source(path), header, rows.filter(~blank), names)

    @classmethod
    def from_parquet(cls, path: Path, names: Mapping[str, str]) -> Self:
        try:
            content = read_whole(path) if path.suffix.lower() in COMPRESSED else path.resolve()
            rows = pl.scan_parquet(content, glob=False).select(~pl.selectors.nested()).collect()
        except pl.exceptions.PolarsError as error:
            raise InputError(f"{path} is not a whole Parquet file ({error}). Write it again.") from None
        numbered = rows.rename({name: str(index) for index, name in enumerate(rows.columns)})
        return cls(Source(path, "row"), rows.columns, numbered.with_row_index("line", offset=1), names)

    @classmethod
    def from_records(
        cls, source: Source, records: Iterable[tuple[int, Record]], names: Mapping[str, str]
    ) -> Self:
        lines: list[int] = []
        columns: dict[str, list[str | None]] = {}
        for line, record in records:
            for key in record.keys() - columns.keys():
                columns[key] = [None] * len(lines)
            for key, cells in columns.items():
                cells.append(None if (value := record.get(key)) is None else str(value))
            lines.append(line)
        header = sorted(columns)
        cells = (pl.Series(str(index), columns[key], pl.String) for index, key in enumerate(header))
        return cls(source, header, pl.DataFrame([pl.Series("line", lines, pl.Int64), *cells]), names)

    def find(self, name: str) -> Column | None:
        wanted = self.names.get(name, name)
        found = [index for index, each in enumerate(self.header) if plain(each) == plain(wanted)]
        if len(found) > 1:
            found = [index for index in found if self.header[index] == wanted] or found
        if len(found) > 1:
            raise InputError(f"{self.source.path} has {len(found)} columns named {wanted!r}. Keep one.")
        if not found and wanted != name:
            raise self._no_column(wanted, "Check its spelling in --column.")
        if not found:
            return None
        text = pl.col(str(found[0])).cast(pl.String).str.strip_chars().fill_null("")
        return Column(self.source, self.header[found[0]], self.rows.select("line", text=text))

    def need(self, name: str) -> Column:
        if (column := self.find(name)) is None:
            raise self._no_column(name, f"Say which it is with --column {name}=NAME." * (name in self.names))
        return column

    def as_log(self, by: str | None, scores: Sequence[str]) -> Log:
        success = self.need("success").outcomes()
        task, attempt, step = map(self.find, ("task_id", "attempt", "step"))
        if attempt or step:
            task = self.need("task_id")
        values, notes = self._other_scores(scores, by)
        kinds = {name: guess_kind(column) for name, column in values.items()}
        known = {plain(name) for name in ("", by or "", *self.names.values())}
        if self.find("confidence") or (not values and set(map(plain, self.header)) - known):
            values = {STATED: self.need("confidence").confidences()} | values
            kinds = {STATED: ScoreKind()} | kinds

        rows = self.rows.select(
            "line",
            group=self.need(by).labels() if by else pl.lit(""),
            task_id=task.labels() if task else pl.lit(None, pl.String),
            attempt=attempt.labels() if attempt else pl.lit("0"),
            step=step.steps() if step else pl.lit(0, pl.Int64),
            success=success,
            withheld=False,
            **{score_column(name): column for name, column in values.items()},
        )
        if not task:
            notes.append("There is no task_id column, so each row is taken as a task of its own.")
        elif not attempt and not step and rows.select("group", "task_id").is_duplicated().any():
            rows = rows.with_columns(attempt=pl.int_range(pl.len()).over("group", "task_id").cast(pl.String))
            notes.append("There is no attempt or step column, so each row is taken as a whole attempt.")
        return Log(self.source, rows, kinds, self._provenances(), notes=tuple(notes))

    def texts(self, lines: set[int]) -> dict[int, list[tuple[str, str]]]:
        """The observation and the action on each of these lines."""
        wanted = self.rows["line"].is_in(list(lines))
        observations, actions = (
            column.rows["text"].filter(wanted) if column else [""] * int(wanted.sum())
            for column in map(self.find, ("observation", "action"))
        )
        found = zip(self.rows["line"].filter(wanted), observations, actions, strict=True)
        return {line: [(observation, action)] for line, observation, action in found}

    def _other_scores(self, asked: Sequence[str], by: str | None) -> tuple[dict[str, pl.Series], list[str]]:
        """Those named `score_...` and those asked for, with a note for each that is passed over."""
        values, notes = {}, []
        for name in self.header:
            if SCORE_PREFIX.match(name) and name not in (*asked, *self.names.values(), by):
                if (column := self.need(name)).has_numbers():
                    values[SCORE_PREFIX.sub("", name, count=1).lower()] = column.scores()
                else:
                    notes.append(f"Column {name!r} holds no plain number, so it is not judged as a score.")
        values |= {name: self.need(name).scores() for name in asked if name not in values}
        refuse_reserved(values, self.source)
        return values, notes

    def _provenances(self) -> tuple[Provenance, ...]:
        """A `prompt` that changes from row to row is each task's own text, and says nothing of the agent."""
        models, prompts = (
            column.rows["text"].unique().sort().to_list() if column else [""]
            for column in map(self.find, ("model", "prompt"))
        )
        prompt = prompts[0] if len(prompts) == 1 else ""
        return tuple(Provenance(model, prompt) for model in models if model or prompt)

    def _no_column(self, name: str, fix: str) -> InputError:
        present = ", ".join(repr(each[:40]) for each in self.header[:30])
        return InputError(f"{self.source.path} has no column {name!r}; it has {present}. {fix}".strip())
