import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from foresay.common.errors import InputError
from foresay.episodes.jsonl import read_episodes, write_episodes
from foresay.episodes.read import read_log, read_texts
from foresay.episodes.records import Episode, LostEpisode, ScoreKind, Step

SAMPLE = Path(__file__).parents[1] / "samples/episodes-v1.jsonl"
STEP = {"observation": "A door.", "action": "open door", "confidence": 0.8, "scores": {"logprob": -1.5}}
MINIMAL = {"format": 1, "task_id": 7, "attempt": 0, "success": True, "steps": [STEP]}
CHAT = {
    "task_id": "refund",
    "reward": 1.0,
    "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Refund order 4."}]},
        {
            "role": "assistant",
            "content": None,
            "tool_calls": [{"function": {"name": "refund", "arguments": "4"}}],
        },
        {"role": "tool", "content": "Done."},
        {"role": "assistant", "content": "Refunded. <conf>90</conf>"},
    ],
}


@pytest.fixture(scope="module")
def save(tmp_path_factory):
    path = tmp_path_factory.mktemp("json") / "episodes.jsonl"

    def save(*records):
        path.write_text("\n".join(each if isinstance(each, str) else json.dumps(each) for each in records))
        return path

    return save


def test_the_first_format_opens_and_survives_a_round_trip(tmp_path):
    episodes = list(read_episodes(SAMPLE))
    assert episodes[0].steps[0] == Step(
        "A kitchen.", "take key", 0.8, {"logprob": -0.3}, "<action>take key</action><conf>80</conf>"
    )
    assert episodes[0].score_kinds == {"logprob": ScoreKind("episode", probability=False)}
    assert episodes[-1] == LostEpisode("cellar", 2, "the worker died")
    write_episodes(tmp_path / "copy.jsonl", episodes)
    assert list(read_episodes(tmp_path / "copy.jsonl")) == episodes


def test_a_minimal_line_reads_and_unknown_keys_are_ignored(save):
    path = save("\ufeff", MINIMAL | {"mine": 1}, " \r")
    assert list(read_episodes(path)) == [Episode("7", 0, True, (Step(**STEP),))]
    assert read_log(path).kinds == {"stated": ScoreKind(), "logprob": ScoreKind(probability=False)}


def test_a_score_that_some_steps_lack_stays_on_its_own_steps(save):
    log = read_log(save(MINIMAL | {"task_id": 9}, MINIMAL | {"steps": [{"confidence": None}, STEP]}))
    np.testing.assert_array_equal(log.score("logprob"), [np.nan, -1.5, -1.5])
    np.testing.assert_array_equal(log.score("stated"), [np.nan, 0.8, 0.8])


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (MINIMAL, "has step 0 twice: here and at line 1"),
        (MINIMAL | {"format": 2}, "episode format 2, and this foresay reads up to 1"),
        (json.dumps(MINIMAL)[:-9], "cut off"),
        ("{'task_id': 1}", "not valid JSON"),
        ("[" * 10_000, "nests more than 200 deep"),
        ([1], "expected an object"),
        ({"task_id": 1, "attempt": 0, "steps": []}, "`success` is missing"),
        (MINIMAL | {"success": 0.5}, "`success` is 0.5"),
        (MINIMAL | {"steps": [STEP | {"confidence": 80}]}, "not between 0 and 1"),
        (MINIMAL | {"steps": [STEP | {"confidence": float("inf")}]}, "Write null"),
        (MINIMAL | {"steps": [{"Confidence": 0.8}]}, "`steps.0.confidence` is missing"),
        (CHAT | {"reward": 0.5}, "`success` is 0.5"),
        (CHAT | {"reward": None}, "--column success=KEY"),
        (CHAT | {"task_id": None}, "no task_id here"),
    ],
)
def test_a_fault_is_named_with_its_line(save, second, message):
    with pytest.raises(InputError, match=rf"episodes\.jsonl:2: .*{message}"):
        read_log(save(MINIMAL, second))


def test_nan_is_a_missing_number_and_null_is_no_text(save):
    step = {"action": None, "confidence": np.nan, "scores": {"logprob": np.nan}}
    [episode] = read_episodes(save(MINIMAL | {"steps": [step]}))
    assert episode.steps == (Step("", "", None, {"logprob": None}),)


def test_a_newer_format_is_refused_whatever_its_keys(save):
    with pytest.raises(InputError, match="Upgrade foresay"):
        read_log(save({"format": 2, "turns": []}))


def test_each_assistant_message_is_a_step(save):
    path = save(CHAT, CHAT | {"reward": 0})
    log = read_log(path)
    assert (len(log.task_ids), log.success.tolist()) == (1, [True, True, False, False])
    np.testing.assert_array_equal(log.score("stated"), [np.nan, 0.9] * 2)
    assert read_texts(path, {2}) == {
        2: [("Refund order 4.", "refund(4)"), ("Done.", "Refunded. <conf>90</conf>")]
    }


def test_chats_with_no_task_or_confidence_are_tasks_of_their_own_with_no_score(save):
    chat = {"messages": CHAT["messages"][:3], "solved": "yes"}
    log = read_log(save(chat, chat), columns={"success": "solved"})
    assert (len(log.task_ids), log.kinds) == (2, {})


def test_episodes_are_grouped_by_a_key_or_by_their_provenance(save):
    path = save(*(MINIMAL | {"arm": name, "provenance": {"model": name * 2, "prompt": ""}} for name in "ab"))
    assert read_log(path, by="arm").rows["group"].to_list() == ["a", "b"]
    assert read_log(path, by="model").rows["group"].to_list() == ["aa", "bb"]


def test_a_folder_must_be_a_finished_run(tmp_path):
    with pytest.raises(InputError, match="finished run"):
        read_log(tmp_path)
    write_episodes(tmp_path / "episodes/test.jsonl", read_episodes(SAMPLE))
    assert read_log(tmp_path).rows.equals(read_log(SAMPLE).rows)


KEYS = st.sampled_from([*MINIMAL, *STEP, *CHAT, "role", "content", "error", "provenance", "score_kinds"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "assistant"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=5,
)


@given(st.sampled_from([MINIMAL, CHAT]), st.dictionaries(KEYS, VALUES, max_size=2))
def test_a_mangled_record_is_read_or_refused_and_never_crashes(save, record, changes):
    try:
        log = read_log(save(record | changes))
    except InputError as error:
        assert "episodes.jsonl" in str(error)
    else:
        assert len(log.starts) == 1


def test_a_crash_keeps_its_steps_and_the_optional_keys_are_written_only_when_set(tmp_path, save):
    plain = Episode("a", 0, True, (Step("", "go", 0.5),))
    step = Step("", "go", 0.5, reward=0.0, prompt_cut=True, reply_cut=True)
    crashed = Episode("a", 1, False, (step,), error="KeyError: 'go'")
    for name in ("out.jsonl", "out.jsonl.gz"):
        write_episodes(str(tmp_path / name), [plain, crashed])
        assert list(read_episodes(str(tmp_path / name))) == [plain, crashed]
    first_line = (tmp_path / "out.jsonl").read_text().splitlines()[0]
    assert not any(key in first_line for key in ("error", "reward", "_cut"))
    [no_outcome] = read_episodes(save({"task_id": "a", "attempt": 0, "error": "boom", "steps": [STEP]}))
    assert no_outcome == Episode("a", 0, False, (Step(**STEP),), error="boom")
    assert next(read_episodes(save(MINIMAL | {"error": None}))).error == ""


@pytest.mark.parametrize(
    ("written", "read"),
    [
        ("men\udcfa.txt", "men\\udcfa.txt"),
        ("cut \ud83d, whole \U0001f600", "cut \\ud83d, whole \U0001f600"),
        ("\\ud83d is text, and \\\ud83d is not", "\\ud83d is text, and \\\\ud83d is not"),
    ],
)
def test_half_a_character_is_read_as_the_text_that_a_model_sees(tmp_path, written, read):
    step = Step(observation=written, action="go", confidence=0.5)
    write_episodes(tmp_path / "a.jsonl", [Episode(task_id="t", attempt=0, success=True, steps=(step,))])
    [episode] = read_episodes(tmp_path / "a.jsonl")
    assert episode.steps[0].observation == read
