"""Outcomes that are joined on from a second file."""

import json

import polars as pl
import pytest

from foresay import InputError
from foresay.episodes.read import read_log, read_whole_episodes
from foresay.episodes.records import Episode
from tests.evaluation.simulate import simulate

STEPS = simulate(12, 3)
ENDINGS = STEPS.select("task_id", "attempt", "success").unique(maintain_order=True)


def chat(**keys):
    return {"messages": [{"role": "assistant", "content": "<conf>50</conf>"}], **keys}


@pytest.fixture
def files(tmp_path):
    def files(records, outcomes):
        (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, records)))
        (tmp_path / "outcomes.csv").write_text(outcomes.replace(" ", "\n") + "\n")
        return {"path": tmp_path / "log.jsonl", "outcomes": tmp_path / "outcomes.csv"}

    return files


def endings(log):
    return log.rows.filter(step=0).select("task_id", "success").rows()


@pytest.mark.parametrize("suffix", ["csv", "parquet", "ndjson"])
def test_a_table_and_its_outcomes_in_any_order_give_the_log_that_they_were_split_from(tmp_path, suffix):
    STEPS.write_csv(tmp_path / "whole.csv")
    STEPS.drop("success").write_csv(tmp_path / "steps.csv")
    shuffled = ENDINGS.sample(fraction=1, shuffle=True, seed=0).rename({"attempt": "Trial", "success": "won"})
    getattr(shuffled, f"write_{suffix}")(outcomes := tmp_path / f"outcomes.{suffix}")
    log = read_log(tmp_path / "steps.csv", outcomes=outcomes, columns={"success": "won"})
    assert log.rows.equals(read_log(tmp_path / "whole.csv").rows)
    assert log.notes == (f"Outcomes are joined on from outcomes.{suffix} by task_id and Trial.",)


def test_a_tables_episodes_without_an_outcome_are_lost_and_its_own_outcomes_are_not_used(tmp_path):
    STEPS.write_csv(tmp_path / "steps.csv")
    ENDINGS[4:].with_columns(success=pl.lit("no")).write_csv(tmp_path / "outcomes.csv")
    log = read_log(tmp_path / "steps.csv", outcomes=tmp_path / "outcomes.csv")
    assert log.lost["task_id"].to_list() == ENDINGS["task_id"][:4].cast(pl.String).to_list()
    assert (len(log.starts), log.success.any()) == (32, False)


def test_a_tables_tasks_can_come_with_its_outcomes(files):
    rows = [{"run_id": run, "step": step, "confidence": 0.5} for run in "abc" for step in (0, 1)]
    log = read_log(**files(rows, "run_id,task,reward a,t,1 b,t,0"))
    assert (endings(log), len(log.rows), len(log.lost)) == ([("t", True), ("t", False)], 4, 1)


def test_whatever_does_not_match_is_counted_and_shown_and_nothing_is_guessed(files, caplog):
    ids = ["won", "twice", "torn", "empty", "absent", "shared", "shared", None]
    given = files(
        [chat(id=each, task_id=f"t{n}", success=True) for n, each in enumerate(ids)],
        "id,success won,1 twice,0 twice,false torn,1 torn,0 empty, shared,1 stray,1 ,1",
    )
    log = read_log(**given)
    assert endings(log) == [("t0", True), ("t1", False)]
    assert log.lost["task_id"].to_list() == ["t2", "t3", "t4", "t5", "t6", "t7"]
    assert log.notes[1:] == (
        "Episodes with no outcome there: 3, such as 'empty'.",
        "Episodes that share an id, and so get no outcome: 2, such as 'shared'.",
        "Ids there that match no episode: 2, such as 'stray'.",
        "Ids there twice or more, in rows that agree: 1, such as 'twice'.",
        "Ids there in rows that disagree, and so give no outcome: 1, such as 'torn'.",
    )
    whole = [each.success if isinstance(each, Episode) else None for each in read_whole_episodes(**given)]
    assert whole == [True, False, *[None] * 6]
    assert "such as 'stray'" in caplog.text
    assert "6 of the episodes are lost" in caplog.text


def test_a_crash_stays_a_failure_and_a_withheld_episode_needs_no_outcome(files):
    steps = {"steps": [{"confidence": 0.5}], "attempt": 0}
    records = [steps | {"task_id": "a"}, steps | {"task_id": "b", "error": "boom"}]
    records += [steps | {"task_id": "c", "withheld": True}, {"task_id": "d", "attempt": 0, "error": "gone"}]
    log = read_log(**files(records, "task_id,success a,1 d,1"))
    found = log.rows.select("success", "crashed", "withheld").rows()
    assert found == [(True, False, False), (False, True, False), (False, False, True)]
    assert log.lost["task_id"].to_list() == ["d"]


def test_groups_are_told_apart_and_a_graded_reward_in_the_log_does_no_harm(files):
    chats = [chat(instance_id=7, model=model, reward=0.3) for model in "xy"]
    log = read_log(**files(chats, "model,instance_id,resolved y,7.0,1 x,7.0,0"), by="model")
    assert log.rows.select("group", "task_id", "success").rows() == [("x", "7", False), ("y", "7", True)]


@pytest.mark.parametrize(
    ("outcomes", "message"),
    [
        ("task_id,success a,1", "several attempts at a task"),
        ("task_id,attempt,success a,1,1 a,2,0", "counts from 0 .* and from 1"),
        ("task_id,attempt,success A,0,1", "the log's first is '0', 'a', and the outcomes' first is '0', 'A'"),
        ("name,success a,1", "shares no id .* attempt, task_id"),
        ("task_id,attempt,reward a,0,1 a,1,0.5", r"outcomes\.csv:3: 'reward' is '0.5'"),
        ("task_id,attempt,grade a,0,1", "--column success=NAME"),
        ("task_id,attempt,success a,0,", "No episode .* gets an outcome"),
        ("task_id,attempt,success", "holds no outcome"),
    ],
)
def test_a_join_that_leaves_doubt_is_refused(files, outcomes, message):
    with pytest.raises(InputError, match=message):
        read_log(**files([chat(task_id="a", attempt=n) for n in (0, 1)], outcomes))


def test_a_name_that_neither_file_has_is_refused(files):
    with pytest.raises(InputError, match="no column 'puzzle'"):
        read_log(**files([chat(id="a")], "id,success a,1"), columns={"task_id": "puzzle"})
