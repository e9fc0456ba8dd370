"""Reading the user's questions, and splitting them."""

import csv
import io
import json
import unicodedata
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from xopen import xopen

from foresay.common.errors import InputError
from foresay.envs.base import SPLITS
from foresay.envs.questions import read_questions, unread_files

ROWS = [
    {"question": 'Who wrote "Faust", in 1808?', "answer": "Göthe"},
    {"question": "东京在哪里;\nwhich country?", "answer": "日本"},
    {"question": "What is 1 - 1?", "answer": 0},
]


def as_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def as_table(rows, separator=","):
    writer = csv.DictWriter(text := io.StringIO(), rows[0], delimiter=separator, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def saved(path, text):
    with xopen(path, "wb", threads=0) as file:
        file.write(text if isinstance(text, bytes) else text.encode())
    return path


def numbered(count, start=0):
    return [{"question": f"What follows {n}?", "answer": n + 1} for n in range(start, start + count)]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("q.jsonl.gz", as_lines(ROWS[::-1])),
        ("q.jsonl", "\ufeff" + as_lines(ROWS).replace("\n", "\r\n\r\n")),
        ("q.json.xz", json.dumps(ROWS, indent=2)),
        ("q.CSV", "\ufeff" + as_table(ROWS).replace("\n", "\r\n") + ",\r\n\r\n"),
        ("q.csv.bz2", "My quiz\n\n" + as_table(ROWS, ";").replace("question;answer", " Problem ;ANSWER")),
        ("q.tsv", unicodedata.normalize("NFD", as_table(ROWS, "\t"))),
    ],
)
def test_every_form_of_a_file_gives_the_same_questions(name, text, tmp_path):
    questions = read_questions(saved(tmp_path / name, text))
    assert {each.text: each.answers for each in questions} == {
        r["question"]: (str(r["answer"]),) for r in ROWS
    }
    assert questions == read_questions(saved(tmp_path / "plain.jsonl", as_lines(ROWS)))


def test_squads_shapes_give_every_answer_and_skip_the_unanswerable(tmp_path):
    asked = {
        "id": "a",
        "question": "Who?",
        "answers": [{"text": "Ann"}, {"text": "Ann Lee"}, {"text": "Ann"}],
    }
    impossible = {"id": "b", "question": "Why?", "answers": [], "is_impossible": True}
    nested = {"data": [{"title": "Lee", "paragraphs": [{"context": "Ann Lee.", "qas": [asked, impossible]}]}]}
    flat = asked | {"title": "Lee", "context": "Ann Lee.", "answers": {"text": ["Ann", "Ann Lee"]}}
    (question,) = read_questions(saved(tmp_path / "nested.json", json.dumps(nested)))
    assert (question.id, question.answers, question.passage) == ("a", ("Ann", "Ann Lee"), "Ann Lee.")
    assert read_questions(saved(tmp_path / "flat.jsonl", as_lines([flat]))) == (question,)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("q.jsonl", as_lines(ROWS) + '\n{"question": "Who', r"q.jsonl:5: this is not valid JSON"),
        (
            "q.jsonl",
            as_lines([ROWS[0], {"question": "Who?"}]),
            r"q.jsonl:2: there is no answer.*golden_answers",
        ),
        ("q.jsonl", as_lines([{"question": ["Who?"], "answer": 1}]), r":1: the question is \['Who\?'\]"),
        ("q.jsonl", as_lines([{"question": "Who?", "answer": "so ####"}]), r":1: there is no answer"),
        ("q.jsonl", as_lines([row | {"id": 7} for row in ROWS]), r":2: the id '7' is another question's"),
        ("q.jsonl", as_lines([ROWS[0] | {"split": "tset"}]), r":1: there is no split 'tset'"),
        ("q.jsonl", "[1]\n", r":1: expected an object"),
        pytest.param("q.jsonl", "[" * 100_000, r":1: this JSON is past a limit", id="nested"),
        ("q.jsonl", "\n", "holds no questions"),
        ("q.jsonl", as_lines(ROWS).encode("utf-16"), "not UTF-8"),
        ("q.json", '{"data": [{"paragraphs": [{}]}]}', "item 1: each of `paragraphs` needs"),
        ("q.csv", as_table(ROWS) + "How many?,1,000\n", r"q.csv:6: this row has more cells"),
        ("q.csv", as_table(ROWS) + '"Who?,me\n', r"q.csv:6: a quote is unmatched"),
        ("q.csv", "prompt,answer\nWho?,me\n", r"q.csv:2: there is no question.*problem"),
        ("q.xlsx", "", "Can't tell the format"),
    ],
)
def test_a_fault_is_named_with_its_place(name, text, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read_questions(saved(tmp_path / name, text))


def test_a_cut_off_archive_and_a_missing_file_are_refused(tmp_path):
    path = saved(tmp_path / "q.jsonl.xz", as_lines(numbered(200)))
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(InputError, match=r"Can't read .*q.jsonl.xz"):
        read_questions(path)
    with pytest.raises(InputError, match="no such file"):
        read_questions(tmp_path / "none.csv")


def test_named_files_keep_their_splits_and_a_test_question_leaves_training(tmp_path):
    test = numbered(10, start=95)
    saved(tmp_path / "train.csv", as_table([row | {"id": n} for n, row in enumerate(numbered(100))]))
    saved(tmp_path / "my-test.jsonl", as_lines(row | {"id": n} for n, row in enumerate(test)))
    saved(tmp_path / "notes.json", "{}")
    questions = read_questions(tmp_path)
    assert {each.text for each in questions if each.split == "test"} == {row["question"] for row in test}
    assert len({each.text for each in questions}) == len(questions) == 105
    assert 5 < Counter(each.split for each in questions)["validation"] < 30


def test_an_edited_file_is_read_again_and_moves_no_question(tmp_path):
    before = read_questions(saved(tmp_path / "q.jsonl", as_lines(numbered(50))))
    after = read_questions(saved(tmp_path / "q.jsonl", as_lines(numbered(80))))
    assert set(before) < set(after)
    assert {each.split for each in before} == set(SPLITS)


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 12), st.booleans()), min_size=1, max_size=60))
def test_no_article_or_wording_is_in_two_splits(tmp_path_factory, drawn):
    rows = [
        {"question": (str.upper if shout else str)(f"what  is {n}?"), "answer": n, "title": f"Page {page}"}
        for n, page, shout in drawn
    ]
    questions = read_questions(saved(tmp_path_factory.mktemp("q") / "q.jsonl", as_lines(rows)))
    assert len({(each.title, each.split) for each in questions}) == len({each.title for each in questions})
    assert len({(each.answers, each.split) for each in questions}) == len({n for n, _, _ in drawn})


def test_xquad_splits_by_article_and_gsm8k_keeps_its_own_test(public_data):
    xquad, gsm8k = read_questions(public_data / "xquad"), read_questions(public_data / "gsm8k")
    assert len(xquad) == 1190 and all(each.answers[0] in each.passage for each in xquad)
    assert len({(each.title, each.split) for each in xquad}) == 48
    assert len({each.title for each in xquad[:30]}) > 10
    assert Counter(each.id.partition("/")[0] for each in gsm8k) == {"train": 2000, "test": 500}
    assert all((each.split == "test") == each.id.startswith("test/") for each in gsm8k)
    assert all(each.answers[0].replace(",", "").lstrip("-").isdigit() for each in gsm8k)


@pytest.mark.parametrize(
    ("cell", "answers"),
    [
        ("""['Paris', "Ville d'Paris"]""", ("Paris", "Ville d'Paris")),
        ('["Paris", "Lut\\u00e8ce"]', ("Paris", "Lutèce")),
        ("['Paris'\n 'Lutetia']", ("Paris", "Lutetia")),
        ("{'text': array(['Paris'], dtype=object), 'answer_start': array([3])}", ("Paris",)),
        ("[{'text': 'Paris', 'answer_start': 3}]", ("Paris",)),
        ("[0, 1]", ("[0, 1]",)),
        ("[sic]", ("[sic]",)),
    ],
)
def test_a_list_that_a_data_frame_saved_into_a_cell_gives_each_answer(cell, answers, tmp_path):
    table = as_table([{"question": "Where?", "golden_answers": cell}])
    (question,) = read_questions(saved(tmp_path / "q.csv", table))
    assert question.answers == answers


def test_a_folder_is_read_whole_and_any_file_that_is_not_is_named(tmp_path):
    (tmp_path / "test").mkdir()
    for place, name in enumerate(["train.jsonl", "eval.jsonl", "extra.jsonl", "test/part-0.jsonl"]):
        saved(tmp_path / name, as_lines(numbered(10, start=10 * place)))
    for name in ("info.json", "more.xlsx", "README.md"):
        saved(tmp_path / name, "{}")
    splits = {int(each.answers[0]) - 1: each.split for each in read_questions(tmp_path)}
    assert [splits[n] for n in range(40)] == [
        split for split in ("train", "validation", "train", "test") for _ in range(10)
    ]
    [note] = unread_files(tmp_path)
    assert note.endswith("are not read: info.json, more.xlsx.")


def test_too_many_questions_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("foresay.envs.questions.MAX_QUESTIONS", 5)
    assert len(read_questions(saved(tmp_path / "five.jsonl", as_lines(numbered(5))))) == 5
    with pytest.raises(InputError, match=r"six.jsonl:6: this passes the limit of 5 questions"):
        read_questions(saved(tmp_path / "six.jsonl", as_lines(numbered(6))))
