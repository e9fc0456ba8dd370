"""Excel workbooks as tables."""

import gzip
from datetime import date

import pytest
from openpyxl import Workbook

from foresay import InputError
from foresay.common import sources
from foresay.episodes.read import read_log, read_texts
from tests.evaluation.simulate import simulate

STEPS = simulate(6, 2)
HEADER = ["task_id", "Confidence (%)", "success"]


def workbook(**sheets):
    book = Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    return book


@pytest.fixture
def saved(tmp_path):
    def saved(book):
        book.save(tmp_path / "steps.xlsx")
        return tmp_path / "steps.xlsx"

    return saved


def test_a_workbook_with_notes_a_title_and_blank_rows_equals_the_csv(saved, tmp_path):
    STEPS.write_csv(tmp_path / "steps.csv")
    header, rows = [None, *STEPS.columns, "action"], [[None, *row, "go"] for row in STEPS.rows()]
    path = saved(
        workbook(Notes=[["Read me"]], Steps=[["Title"], [], header, *rows[:3], [], header, *rows[3:]])
    )
    expected = read_log(tmp_path / "steps.csv").rows.drop("line")
    assert read_log(path).rows.drop("line").equals(expected)
    assert read_texts(path, {4}) == {4: [("", "go")]}
    (tmp_path / "steps.xlsx.gz").write_bytes(gzip.compress(path.read_bytes()))
    assert read_log(tmp_path / "steps.xlsx.gz").rows.drop("line").equals(expected)


@pytest.mark.parametrize(
    ("value", "shown"), [(0.853, "0.0%"), (85.3, '0.0"%"'), (85.3, "0.0\\%"), (85.3, "0.0")]
)
def test_a_percentage_means_what_it_shows(saved, value, shown):
    book = workbook(Steps=[HEADER, ["a", value, True]])
    book["Steps"]["B2"].number_format = shown
    assert read_log(saved(book)).score("stated").tolist() == [0.853]


@pytest.mark.parametrize("value", ["#DIV/0!", date(2026, 1, 2)])
def test_an_error_or_a_date_is_refused_with_its_row(saved, value):
    with pytest.raises(InputError, match=r"steps\.xlsx, row 3: .*not a finite number"):
        read_log(saved(workbook(Steps=[HEADER, ["a", 50, True], ["b", value, False]])))


def test_one_of_two_tables_is_never_picked(saved):
    book = workbook(Old=[HEADER, ["a", 10, True]], New=[[*HEADER, "step"], ["a", 20, True, 0]])
    with pytest.raises(InputError, match="'Old', 'New'"):
        read_log(saved(book))
    book["Old"].sheet_state, book.active = "hidden", 1
    assert read_log(saved(book)).score("stated").tolist() == [0.2]


def test_a_workbook_that_is_cut_off_or_too_large_is_refused(saved, monkeypatch):
    path = saved(workbook(Steps=[HEADER, *[["x" * 99 + str(n), 50, True] for n in range(1000)]]))
    monkeypatch.setattr(sources, "MAX_WHOLE_BYTES", 100_000)
    with pytest.raises(InputError, match="the limit"):
        read_log(path)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match="as an Excel workbook"):
        read_log(path)
