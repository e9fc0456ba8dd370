"""Cells of text as outcomes, step numbers and scores, in the spellings that people save."""

import re
from dataclasses import dataclass

import polars as pl

from ...common.sources import Source
from .log import MAX_STEP, first_where

OUTCOMES = {
    **dict.fromkeys(("true", "yes", "y", "t", "pass", "passed", "success", "correct"), 1.0),
    **dict.fromkeys(("false", "no", "n", "f", "fail", "failed", "failure", "incorrect"), 0.0),
}
MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "-")
_PERCENT_HEADER = re.compile(r"%|pct|percent", re.IGNORECASE)


@dataclass(frozen=True)
class Column:
    source: Source
    name: str  # As the file spells it.
    rows: pl.DataFrame  # Its columns are `line` and `text`.

    @property
    def text(self) -> pl.Series:
        return self.rows["text"]

    def is_measurement(self) -> bool:
        """Whether it holds numbers with fractions, which name nothing."""
        numbers = self._numbers().fill_nan(None)
        all_numbers = (numbers.is_not_null() | self._is_missing()).all()
        return all_numbers and (numbers != numbers.round()).any()

    def has_numbers(self) -> bool:
        return self._numbers().is_not_null().any()

    def labels(self) -> pl.Series:
        """Spellings that look alike are one label: 7 and 7.0, a space and a no-break space."""
        self._refuse(pl.col("text") == "", "is empty. Fill it in on every row")
        return self.tidied()

    def tidied(self) -> pl.Series:
        """As `labels`, with empty cells allowed."""
        spelt = self.text.unique()
        tidy = spelt.str.normalize("NFC").str.replace_all(r"\s+", " ").str.replace(r"^(\d+)\.0$", "$1")
        return self.text if tidy.equals(spelt) else self.text.replace(spelt, tidy)

    def booleans(self, optional: pl.Series | bool = False) -> pl.Series:
        """An empty cell is false on the rows where the value is `optional`, and is refused on the rest."""
        words = self.text.str.to_lowercase().replace_strict(OUTCOMES, default=None)
        values = self._numbers().fill_nan(None).fill_null(words)
        readable = values.is_in([0.0, 1.0]).fill_null(False) | (self._is_missing() & optional)
        self._refuse(
            ~pl.lit(readable), "is {text!r}, which is not an outcome. Write 1 or 0, true or false, yes or no"
        )
        return (values == 1).fill_null(False)

    def outcomes(self) -> pl.Series:
        """As `booleans`, with null for an empty cell."""
        return self.booleans(optional=True).set(self._is_missing(), None)

    def steps(self) -> pl.Series:
        steps = self.text.str.extract(r"^(\d+)(?:[.,]00?)?$").cast(pl.Int64, strict=False)
        self._refuse(
            (pl.lit(steps) > MAX_STEP).fill_null(True),
            f"is {{text!r}}. Write a whole number from 0 to {MAX_STEP}, in plain digits",
        )
        return steps

    def counts(self) -> pl.Series:
        """Whole numbers, which are null wherever a cell holds anything else."""
        return self.text.str.extract(r"^(\d+)(?:[.,]00?)?$").cast(pl.UInt32, strict=False)

    def confidences(self) -> pl.Series:
        values = self._scores()
        if _PERCENT_HEADER.search(self.name):
            marked = self.text.str.ends_with("%")
            self._refuse_fractions(values.set(marked, None))
            values = values.zip_with(marked, (values / 100).round(14))
        self._refuse(
            ~pl.lit(values).is_between(0, 1),
            "is {text!r}, which is not between 0 and 1. Write 0.85 or 85%, or put a % in the header",
        )
        return values

    def scores(self) -> pl.Series:
        grouped = pl.col("text").str.contains(r"^[-+]?[1-9]\d{0,2},\d{3}$")
        if self.rows.filter(pl.col("text").str.contains(",") & ~grouped).is_empty():
            self._refuse(
                grouped, "is {text!r}, where the comma could mark thousands or decimals. Use a point"
            )
        return self._scores()

    def _refuse_fractions(self, bare: pl.Series) -> None:
        """Under a percent header, 0.85 is 0.85% only beside numbers such as 12.3, which show the scale."""
        above_one = bare.filter(bare > 1)
        if above_one.is_empty():
            doubtful = bare > 0
        elif (above_one == above_one.round()).all():
            doubtful = (bare > 0) & (bare < 1)
        else:
            return
        self._refuse(
            pl.lit(doubtful),
            "is {text!r}, which looks like a fraction, though the header says percent. "
            "Take the percent out of the header, or put a % after the number",
        )

    def _is_missing(self) -> pl.Series:
        return self.text.str.to_lowercase().is_in(MISSING)

    def _scores(self) -> pl.Series:
        values = self._numbers().fill_nan(None)
        self._refuse(
            ~pl.lit(values.is_finite().fill_null(False) | self._is_missing()),
            "is {text!r}, which is not a finite number. Leave the cell empty if there is none",
        )
        return values

    def _numbers(self) -> pl.Series:
        text = self.text.str.replace_many([",", "\N{MINUS SIGN}"], [".", "-"])
        values = text.str.strip_suffix("%").str.strip_chars_end().cast(pl.Float64, strict=False)
        # Rounded so that 85.3% is the same float as 0.853.
        return (values / 100).round(14).zip_with(text.str.ends_with("%"), values)

    def _refuse(self, fault: pl.Expr, message: str) -> None:
        if (row := first_where(self.rows, fault)) is not None:
            raise self.source.error(row["line"], f"{self.name!r} {message.format(text=row['text'][:60])}.")
