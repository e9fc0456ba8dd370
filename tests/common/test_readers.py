"""The readers of JSON and of tables that logs, calls and questions share."""

import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from xopen import xopen

from foresay import InputError
from foresay.calls.files import read_records as read_calls
from foresay.common import sources
from foresay.common.json_files import read_records
from foresay.common.tables import read_table
from foresay.envs.rows import read_rows

RECORDS = [{"question": "What is ]\n[ or }{?", "answer": [1, {"a": None}]}, {"question": "é", "answer": 2.5}]


@pytest.fixture(scope="module")
def save(tmp_path_factory):
    folder = tmp_path_factory.mktemp("readers")

    def save(name, text):
        with xopen(folder / name, "wb", threads=0) as file:
            file.write(text.encode())
        return folder / name

    return save


@pytest.mark.parametrize("name", ["r.json", "r.jsonl", "r.JSON.gz"])
@pytest.mark.parametrize(
    ("text", "numbers"),
    [
        pytest.param("\n\n".join(map(json.dumps, RECORDS)), [1, 3], id="lines"),
        pytest.param("".join(f"\ufeff{json.dumps(each)}\r\n" for each in RECORDS), [1, 2], id="joined files"),
        pytest.param(json.dumps(RECORDS), [1, 2], id="list"),
        pytest.param(json.dumps(RECORDS, indent=1), [1, 2], id="indented list"),
        pytest.param("\n".join(json.dumps([each]) for each in RECORDS), [1, 2], id="joined lists"),
        pytest.param("\n".join(json.dumps(each, indent=1) for each in RECORDS), [1, 10], id="as jq prints"),
    ],
)
def test_json_gives_the_same_records_however_it_is_laid_out(save, name, text, numbers):
    assert list(read_records(save(name, text))[1]) == list(zip(numbers, RECORDS, strict=True))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[{"a": 1},\n{"a": 2}', ":2: .*cut off"),
        ('[{"a": 1},\n{"a": 2},\n', ":2: .*cut off"),
        ('[{"a": 1}\n{"a": 2}]', ":2: .*expected `,`"),
        ('[{"a": 1},\n{"a":\n oops}]', ":3: this is not valid JSON"),
        ('{"a": 1}\n{"a": 1, "a": 2}', ":2: .*duplicate key"),
        ('{"a": 1}{"a": 2}', ":1: .*one record a line"),
        ('[{"a": 1}, 7]', ", item 2: expected an object"),
    ],
)
def test_a_fault_in_json_is_named_with_its_place(save, text, message):
    with pytest.raises(InputError, match=rf"r\.json{message}"):
        list(read_records(save("r.json", text))[1])


CELLS = st.text('ab1.,;\t"\n []', max_size=6).map("x{}".format)


@given(st.lists(st.tuples(CELLS, CELLS), max_size=5), st.sampled_from(",;\t|"))
def test_cells_come_back_as_they_were_written_with_their_lines(save, rows, separator):
    csv.writer(text := io.StringIO(), delimiter=separator).writerows([("left", "right"), *rows])
    header, found = read_table(save("t.csv", text.getvalue()), {"left", "right"}.__contains__)
    expected, line = [], 2
    for row in rows:
        expected.append((line, list(row)))
        line += 1 + "".join(row).count("\n")
    assert (header, list(found)) == (["left", "right"], expected)


@given(st.lists(st.tuples(CELLS, CELLS), max_size=5), st.sampled_from(",;\t|"), st.randoms())
def test_spaces_after_a_closing_quote_change_no_cell(save, rows, separator, rng):
    def quoted(cell):
        return '"' + cell.replace('"', '""') + '"' + rng.choice(["", "", " ", " \xa0"])

    rows = [("left", "right"), *rows, ('a" ,b', '" \n" ;')]
    text = "".join(separator.join(map(quoted, row)) + "\n" for row in rows)
    header, found = read_table(save("t.csv", text), {"left", "right"}.__contains__)
    assert [tuple(header), *(tuple(cells) for _, cells in found)] == rows


@pytest.mark.parametrize("row", ['"a" "b",c', '"a" b,c', '"a"b,c'])
def test_more_text_after_a_closing_quote_is_refused(save, row):
    with pytest.raises(InputError, match=r"t\.csv:3: a quote is unmatched"):
        list(read_table(save("t.csv", f'left,right\n"x" ,y\n{row}\n'), {"left"}.__contains__)[1])


def test_a_questions_cells_are_handed_over_whole_and_as_text(save):
    passage = "word " * 100_000
    table = f"question,answer,context\nYear?,1969.0,{passage}\nA 5\" nail?,\"['a', 'b']\",\n"
    assert [row.fields for row in read_rows(save("q.csv", table + "\ufeff" + table))] == 2 * [
        {"question": "Year?", "answer": "1969.0", "passage": passage},
        {"question": 'A 5" nail?', "answer": "['a', 'b']", "passage": ""},
    ]


@pytest.mark.parametrize("name", ["q.jsonl", "q.jsonl.gz"])
def test_what_is_held_in_memory_has_one_limit_and_a_corpus_has_none(save, monkeypatch, name):
    monkeypatch.setattr(sources, "MAX_WHOLE_BYTES", 1 << 20)
    questions = save(name, (json.dumps({"question": "?" * 1000, "answer": 1}) + "\n") * 2000)
    for read in (read_rows, read_calls):
        with pytest.raises(InputError, match="more than 1 MiB"):
            next(read(questions))
    assert len(list(read_rows(save(name, (json.dumps({"text": "?" * 1000}) + "\n") * 2000)))) == 2000
