"""Cells of text as outcomes, step numbers and scores, in the spellings that people save."""

from dataclasses import dataclass

import polars as pl

from .log import MAX_STEP, first
from .source import Source

OUTCOMES = {
    **dict.fromkeys(("true", "yes", "y", "t", "pass", "success"), 1.0),
    **dict.fromkeys(("false", "no", "n", "f", "fail", "failure"), 0.0),
}
MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "-")


@dataclass(frozen=True)
class Column:
    source: Source
    name: str  # as the file has it
    rows: pl.DataFrame  # line, text

    def has_numbers(self) -> bool:
        return self._numbers().is_not_null().any()

    def labels(self) -> pl.Series:
        """Spellings that look alike are one label: 7 and 7.0, a space and a no-break space."""
        self._refuse(pl.col("text") == "", "is empty. Fill it in on every row")
        spelt = self.rows["text"].unique()
        tidy = spelt.str.normalize("NFC").str.replace_all(r"\s+", " ").str.replace(r"^(\d+)\.0$", "$1")
        return self.rows["text"] if tidy.equals(spelt) else self.rows["text"].replace(spelt, tidy)

    def outcomes(self) -> pl.Series:
        words = self.rows["text"].str.to_lowercase().replace_strict(OUTCOMES, default=None)
        values = self._numbers().fill_null(words)
        self._refuse(
            ~pl.lit(values).is_in([0.0, 1.0]).fill_null(False),
            "is {text!r}, which is not an outcome. Write 1 or 0, true or false, yes or no",
        )
        return values == 1

    def steps(self) -> pl.Series:
        steps = self.rows["text"].str.extract(r"^(\d+)(?:[.,]00?)?$").cast(pl.Int64, strict=False)
        self._refuse(
            (pl.lit(steps) > MAX_STEP).fill_null(True),
            f"is {{text!r}}. Write a whole number from 0 to {MAX_STEP}, in plain digits",
        )
        return steps

    def confidences(self) -> pl.Series:
        values = self._scores()
        if "%" in self.name:
            values = values.zip_with(self.rows["text"].str.ends_with("%"), (values / 100).round(14))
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

    def _scores(self) -> pl.Series:
        values = self._numbers().fill_nan(None)
        self._refuse(
            ~pl.lit(values).is_finite().fill_null(False) & ~pl.col("text").str.to_lowercase().is_in(MISSING),
            "is {text!r}, which is not a finite number. Leave the cell empty if there is none",
        )
        return values

    def _numbers(self) -> pl.Series:
        text = self.rows["text"].str.replace_many([",", "\N{MINUS SIGN}"], [".", "-"])
        values = text.str.strip_suffix("%").str.strip_chars_end().cast(pl.Float64, strict=False)
        # Rounded so that 85.3% is the same float as 0.853.
        return (values / 100).round(14).zip_with(text.str.ends_with("%"), values)

    def _refuse(self, fault: pl.Expr, message: str) -> None:
        if (row := first(self.rows, fault)) is not None:
            raise self.source.error(row["line"], f"{self.name!r} {message.format(text=row['text'][:60])}.")
