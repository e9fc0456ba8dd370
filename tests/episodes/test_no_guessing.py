"""Rows are grouped into tasks, and scales are read, only where the file leaves no doubt."""

import json
import tracemalloc

import numpy as np
import polars as pl
import pytest

from foresay import InputError
from foresay.episodes.logs import log as log_module
from foresay.episodes.read import read_log, read_whole_episodes
from tests.evaluation.simulate import simulate

STEPS = simulate(12, 3)


@pytest.mark.parametrize(
    "names",
    [
        ("problem", "trial", "turn", "conf", "correct"),
        ("Question ID", "rollout_idx", "step_index", "confidence", "is_correct"),
        ("id", "epoch", "timestep", "confidence", "resolved"),
    ],
)
def test_usual_names_give_the_same_log_and_are_noted(save, names):
    log = read_log(save(STEPS.rename(dict(zip(STEPS.columns, names, strict=True))), "other.csv"))
    assert log.rows.equals(read_log(save(STEPS)).rows)
    assert f"{names[0]!r} is read as task_id." in log.notes


def test_our_name_wins_and_two_usual_names_must_agree(save):
    assert len(read_log(save(STEPS.with_columns(task=pl.lit("maths")))).task_ids) == 12
    renamed = STEPS.rename({"task_id": "question_id"})
    assert len(read_log(save(renamed.with_columns(question=pl.format("Q{}?", "question_id")))).task_ids) == 12
    with pytest.raises(InputError, match=r"'question_id' and 'task'.*--column task_id=NAME"):
        read_log(save(renamed.with_columns(task=pl.lit("maths"))))


@pytest.mark.parametrize("name", ["puzzle", "prompt"])
def test_a_repeating_column_is_not_passed_over_where_there_is_no_task(save, name):
    path = save(STEPS.filter(step=0).select(pl.col("task_id").alias(name), "confidence", "success"))
    with pytest.raises(InputError, match=f"{name!r} repeats.*--column task_id=NAME"):
        read_log(path)
    assert len(read_log(path, columns={"task_id": name}).task_ids) == 12
    assert len(read_log(path, columns={"task_id": "none"}).task_ids) == 36


def test_columns_that_cannot_name_tasks_raise_no_doubt(save):
    rows = STEPS.select("confidence", "success", arm="attempt", id=pl.int_range(pl.len()))
    log = read_log(save(rows.with_columns(data=pl.lit("maths"), seconds=pl.col("confidence") * 3)), by="arm")
    assert len(log.task_ids) == len(STEPS)


def test_steps_under_an_unknown_name_are_not_taken_as_attempts(save):
    path = save(STEPS.drop("attempt").rename({"step": "move"}))
    with pytest.raises(InputError, match="'move' counts up"):
        read_log(path)
    assert len(read_log(path, columns={"step": "none"}).starts) == len(STEPS)


@pytest.mark.parametrize("cells", [["0.99", "0.5", "1"], ["85", "0.9", "70"], ["85%", "0.9", ""]])
def test_fractions_under_a_percent_header_are_refused(save, cells):
    with pytest.raises(InputError, match="looks like a fraction"):
        read_log(save(pl.DataFrame({"Confidence (%)": cells, "success": 1})))


def test_a_small_percentage_is_read_where_the_scale_is_plain(save):
    log = read_log(save(pl.DataFrame({"confidence_pct": ["0.5", "12.5", "0.5%"], "success": 1})))
    assert sorted(log.score("stated")) == [0.005, 0.005, 0.125]


def save_chats(tmp_path, *chats):
    (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, chats)))
    return tmp_path / "chats.jsonl"


def chat(*replies, asked="Go.", **keys):
    answers = [{"role": "assistant", "content": reply} for reply in replies]
    return {"success": True, "messages": [{"role": "user", "content": asked}, *answers], **keys}


@pytest.mark.parametrize(
    "reply",
    [
        [{"type": "thinking", "thinking": "<conf>50</conf>"}, {"type": "text", "text": "<conf>90</conf>"}],
        [{"text": "<conf>90</conf>"}, {"type": "reasoning", "text": "<conf>50</conf>"}],
        [{"text": "<conf>90</conf>"}, {"type": "tool_use", "input": {"note": "<conf>50</conf>"}}],
        "<think><conf>0.5</conf></think><conf>90</conf>",
        "<conf>50</conf></think><action>go</action><conf>90</conf>",
        "<conf>90</conf><thinking>Or <conf>50</conf>",
        "I'd say <conf>50</conf>. No: <confidence> 90% </confidence>",
    ],
)
def test_a_chats_confidence_is_the_final_one_outside_its_reasoning(tmp_path, reply):
    assert read_log(save_chats(tmp_path, chat(reply))).score("stated").tolist() == [0.9]


def test_a_confidence_that_is_there_and_cannot_be_read_is_named(tmp_path):
    for replies in (["<conf>90</conf>", "<conf>0.9</conf>"], ["<conf>high</conf>"], ["<conf>9"]):
        with pytest.raises(InputError, match=r"chats\.jsonl:1: the confidence '<conf>.*can't be read"):
            read_log(save_chats(tmp_path, chat(*replies)))
    log = read_log(save_chats(tmp_path, chat("<conf>90</conf>", "<conf>90</conf> or <conf>high</conf>")))
    np.testing.assert_array_equal(log.score("stated"), [0.9, np.nan])
    assert "'<conf>high</conf>' can't be read" in log.notes[0]


def test_chats_are_grouped_by_a_usual_key_and_never_by_a_guess(tmp_path):
    path = save_chats(tmp_path, *(chat("Done.", instance_id=f"bug-{n % 2}") for n in range(4)))
    assert [episode.task_id for episode in read_whole_episodes(path)] == ["bug-0", "bug-1"] * 2
    path = save_chats(tmp_path, *(chat("Done.", asked=f"Fix bug {n % 2}.") for n in range(4)))
    with pytest.raises(InputError, match="'first message' repeats"):
        read_log(path)
    assert len(read_log(path, columns={"task_id": "none"}).task_ids) == 4


def test_a_chat_can_be_withheld_crashed_or_lost(tmp_path):
    unknown = {"success": None}
    chats = [
        unknown | {"withheld": True},
        {"success": False, "error": "boom"},
        unknown | {"error": "timeout"},
    ]
    log = read_log(save_chats(tmp_path, *(chat("Go.", task_id=n) | keys for n, keys in enumerate(chats))))
    assert log.rows.select("withheld", "crashed").rows() == [(True, False), (False, True)]
    assert log.lost["task_id"].to_list() == ["2"]


def test_a_tables_text_is_not_held_in_memory(save):
    path = save(simulate(100).with_columns(observation=pl.lit("x" * 5000)))
    tracemalloc.start()
    read_log(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < path.stat().st_size / 4


def test_too_many_steps_are_refused_in_every_format(tmp_path, save, monkeypatch):
    monkeypatch.setattr(log_module, "MAX_ROWS", 2)
    STEPS.write_parquet(tmp_path / "steps.parquet")
    STEPS.write_ndjson(tmp_path / "steps.jsonl")
    save(STEPS)
    save_chats(tmp_path, chat("a", "b", "c"))
    for name in ("steps.csv", "steps.parquet", "steps.jsonl", "chats.jsonl"):
        with pytest.raises(InputError, match="more than 2 steps"):
            read_log(tmp_path / name)
