import io

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from polars.testing import assert_frame_equal
from xopen import xopen

from foresay.common import sources
from foresay.common.errors import InputError
from foresay.episodes.read import read_log

HEADER = "task_id,attempt,step,confidence,success\n"
CLEAN = HEADER + "a,0,0,0.85,1\na,0,1,0.7,1\na,1,0,,0\nb,0,0,0.123,0\n"


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")

    def read(content, name="steps.csv", **options):
        with xopen(folder / name, "wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
        return read_log(folder / name, **options)

    return read


def assert_clean(log):
    expected = {
        "task_id": ["a", "a", "a", "b"],
        "attempt": ["0", "0", "1", "0"],
        "step": [0, 1, 0, 0],
        "success": [True, True, False, False],
        "score:stated": [0.85, 0.7, None, 0.123],
    }
    assert_frame_equal(log.rows.select(*expected), pl.DataFrame(expected), check_exact=True)


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(CLEAN, id="clean"),
        pytest.param(CLEAN.rstrip(), id="no last newline"),
        pytest.param(CLEAN.replace(",", "\t"), id="tabs"),
        pytest.param(CLEAN.replace(",", ";").replace(".", ","), id="semicolons and decimal commas"),
        pytest.param(CLEAN.replace("0.85", '"0,85"'), id="quoted decimal comma"),
        pytest.param("sep=;\n" + CLEAN.replace(",", ";"), id="separator line"),
        pytest.param("\ufeff" + CLEAN.replace("\n", "\r\n"), id="BOM and CRLF"),
        pytest.param(CLEAN.replace("\n", "\r"), id="CR"),
        pytest.param("\n" + CLEAN.replace("\n", "\n\n,,,,\n \n"), id="blank rows"),
        pytest.param('Success, by step\n"Run 4",a,b,c,d,e,f\n\n' + CLEAN, id="title"),
        pytest.param(CLEAN.replace(",", " , "), id="padding"),
        pytest.param(CLEAN.replace("\n", ",,\n"), id="empty columns"),
        pytest.param(CLEAN.replace(HEADER, "Task ID,Attempt,STEP,Confidence,Success\n"), id="letter case"),
        pytest.param(CLEAN.replace(",1\n", ",TRUE\n").replace(",0\n", ",no\n"), id="words"),
        pytest.param(CLEAN.replace(",1\n", ",1.0\n").replace("0,1,", "0.0,1.0,"), id="floats"),
        pytest.param(
            CLEAN.replace("0.85", "85%").replace("0.123", "12.3 %").replace(",,", ",N/A,"), id="percent"
        ),
        pytest.param(
            CLEAN.replace("confidence", "confidence (%)")
            .replace("0.85", "85")
            .replace("0.7", "70%")
            .replace("0.123", "12.3"),
            id="percent header",
        ),
        pytest.param(HEADER + "".join(reversed(CLEAN.splitlines(keepends=True)[1:])), id="shuffled"),
        pytest.param(HEADER + "a,0,1,0.85,1\na,0,2,0.7,1\na,1,1,,0\nb,0,1,0.123,0\n", id="steps from 1"),
    ],
)
def test_files_as_people_save_them_read_as_the_clean_one(read, text):
    assert_clean(read(text))


@pytest.mark.parametrize("suffix", ["", ".gz", ".bz2", ".xz", ".zst"])
def test_every_format_reads_the_same_compressed_or_not(read, suffix):
    table, parquet = pl.read_csv(CLEAN.encode()), io.BytesIO()
    table.cast({"confidence": pl.Float32, "success": pl.Boolean}).with_columns(more=[1]).write_parquet(
        parquet
    )
    assert_clean(read(CLEAN, f"steps.csv{suffix}"))
    assert_clean(read(parquet.getvalue(), f"steps[1].parquet{suffix}"))
    assert_clean(read(table.write_ndjson(), f"steps.jsonl{suffix}"))
    assert_clean(read(table.write_json(), f"steps.json{suffix}"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "a,0,1,0.2,1\n", r":6: task 'a', attempt '0' has step 1 twice: here and at line 3"),
        (CLEAN + "b,0,1,0.2,1\n", r":6: task 'b', attempt '0' has two outcomes.* line 5"),
        (CLEAN + "b,0,1,0.", r":6: the last line is cut off"),
        ("success,task_id,confidence\n1,a,0.5\n0,b", r":3: the last line is cut off"),
        (CLEAN + 'b,0,1,"0.', r":6: a quote is unmatched, or the file is cut off"),
        (CLEAN.replace("0.7", "0,7"), r":3: this row has more cells"),
        (CLEAN.replace("0.7", "70"), r":3: 'confidence' is '70', which is not between 0 and 1"),
        (CLEAN.replace("0.7", "high"), r":3: 'confidence' is 'high'"),
        (CLEAN.replace("0.7,1", "0.7,0.5"), r":3: 'success' is '0.5', which is not an outcome"),
        (CLEAN.replace("0.7,1", "0.7,"), r":3: 'success' is ''"),
        (CLEAN.replace("a,0,1", "a,0,-1"), r":3: 'step' is '-1'"),
        (CLEAN.replace("a,0,1", "a,0,1700000000"), r":3: 'step' is '1700000000'"),
        (CLEAN.replace("a,0,1", ",0,1"), r":3: 'task_id' is empty"),
        (
            "Title\n\n" + CLEAN.replace("a,0,0", '"a\n\nz",0,0').replace("0.7", "7"),
            r":7: 'confidence' is '7'",
        ),
        (CLEAN.replace("success", "won"), r"no column 'success'.*'won'.*--column success=NAME"),
        (CLEAN.replace("confidence", "p"), r"--column confidence=NAME"),
        (CLEAN.replace("task_id", "game"), r"--column task_id=NAME"),
        (CLEAN.replace("attempt", "step"), r"2 columns named 'step'"),
        ('success,score_x\n1,"-1,234"\n', r":2: .*thousands or decimals"),
        (CLEAN.encode("utf-16"), r":1: this is not UTF-8"),
        (CLEAN.replace("b", "\xe9").encode("cp1252"), r":5: this is not UTF-8"),
        (HEADER, r"holds no episode"),
        ("", r"has no header"),
    ],
)
def test_a_fault_is_named_with_its_line(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


def test_without_the_first_three_columns_each_row_is_a_task(read):
    log = read("confidence,correct\n0.5,1\n0.5,1\n0.2,0\n", columns={"success": "correct"})
    assert (len(log.task_ids), len(log.starts)) == (3, 3)


def test_with_only_a_task_each_row_is_an_attempt(read):
    log = read("task_id,confidence,success\na,0.5,1\na,0.4,0\nb,0.2,0\n")
    assert (len(log.task_ids), len(log.starts)) == (2, 3)
    assert "whole attempt" in log.notes[0]


def test_ids_that_look_alike_are_one_and_a_mistyped_one_is_noted(read):
    rows = HEADER + "caf\xe9 1,0,0,0.5,1\ncafe\u0301\xa01,0,1,0.5,1\n"
    assert (read(rows).task_ids.to_list(), read(rows).notes) == (["caf\xe9 1"], ())
    assert "missing, such as the one before line 4" in read(rows + "cafe 1,0,2,0.5,1\n").notes[0]


def test_other_scores_are_found_by_prefix_or_by_name(read):
    log = read(
        "confidence,success,Score Probe,lp,tokens,score_note\n0.5,1,0.9,-2.5,7,good\n", scores=["lp", "probe"]
    )
    assert {name: kind.probability for name, kind in log.kinds.items()} == {
        "stated": True,
        "lp": False,
        "probe": True,
    }


@pytest.mark.parametrize("name", ["steps.csv.gz", "steps.csv.xz", "steps.csv.zst", "steps.parquet"])
def test_a_cut_off_archive_is_refused(tmp_path, name):
    path = tmp_path / name
    with xopen(path, "wb") as file:
        file.write(CLEAN.encode())
    path.write_bytes(path.read_bytes()[:-12])
    with pytest.raises(InputError, match=r"cut off|not a whole"):
        read_log(path)


def test_input_past_a_limit_is_refused_however_small_it_packs(read, monkeypatch):
    monkeypatch.setattr(sources, "MAX_WHOLE_BYTES", 1 << 20)
    monkeypatch.setattr(sources, "MAX_LINE_BYTES", 1 << 20)
    for name in ("steps.csv", "steps.csv.gz", "steps.jsonl.gz", "steps.json", "steps.json.gz"):
        with pytest.raises(InputError, match="1 MiB"):
            read(b"0" * (2 << 20), name)


@given(
    st.lists(st.tuples(st.integers(0, len(CLEAN)), st.text('",;\t\r\n\x00 a1.%{', max_size=3)), max_size=4)
)
def test_a_mangled_table_is_read_or_refused_and_never_crashes(read, edits):
    text = CLEAN
    for place, inserted in edits:
        text = text[:place] + inserted + text[place + 1 :]
    try:
        log = read(text)
    except InputError as error:
        assert "steps.csv" in str(error)
    else:
        assert log.rows["success"].null_count() == 0
