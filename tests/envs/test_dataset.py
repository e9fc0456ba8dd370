"""A data set of prompts with a reward function."""

import json

import datasets
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import foresay
from foresay.common.errors import InputError
from foresay.envs.adapters.prompts import PromptTable
from foresay.envs.base import SPLITS
from foresay.episodes.jsonl import read_episodes
from foresay.episodes.messages import Message, decode_messages
from tests.envs.samples import own_cache  # noqa: F401
from tests.envs.scripted import open_pool, played, saying, split_of_env

ROWS = [{"prompt": f'Say "{n}",\nplease.', "answer": str(n)} for n in range(40)]


def exact(action, answer, **row):
    return action == answer


async def length(action):
    return len(action) / 10


def in_trls_form(completions, answer, **others):
    return [float(text == due) for text, due in zip(completions, answer, strict=True)]


def right(request):
    return request.observation.split('"')[1]


def saved(folder, rows=ROWS, name="rows.jsonl"):
    (folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {"name": "dataset", "data": str(folder / name), "reward": exact}


@pytest.mark.parametrize("reward", [exact, in_trls_form, lambda action, answer: action == answer])
def test_an_answer_is_one_turn_that_succeeds_at_a_reward_of_one(reward, tmp_path):
    env = saved(tmp_path) | {"reward": reward}
    assert split_of_env(env).single_turn
    [won], [lost] = played(env, right), played(env, saying("no"))
    assert [(each.success, len(each.steps), each.steps[0].reward) for each in (won, lost)] == [
        (True, 1, None),
        (False, 1, None),
    ]


def test_a_graded_async_reward_is_recorded_and_success_at_sets_the_bar(tmp_path):
    env = saved(tmp_path) | {"reward": length, "success_at": 0.3}
    episodes = played(env, saying("ab", "abc"), attempts=2, workers=True)
    assert [(each.steps[0].reward, each.success) for each in episodes] == [(0.2, False), (0.3, True)]


def test_a_grader_that_raises_on_an_answer_fails_it(tmp_path):
    env = saved(tmp_path) | {"reward": lambda action, answer: int(action) == int(answer)}
    [episode] = played(env, saying("many"))
    assert not episode.success and episode.error.startswith("ValueError")


def test_a_prompt_may_be_chat_messages_under_any_column(tmp_path):
    chat = [{"role": "system", "content": "Be brief."}]
    rows = [{"q": [*chat, {"role": "user", "content": row["prompt"]}], "answer": "1"} for row in ROWS]
    [episode] = played(saved(tmp_path, rows) | {"prompt_column": "q"}, saying("1"))
    assert decode_messages(episode.steps[0].observation)[0] == Message("system", "Be brief.")


def test_every_form_of_a_file_gives_the_same_tasks_and_an_edit_changes_the_version(tmp_path):
    env = saved(tmp_path)
    expected = split_of_env(env)
    pl.DataFrame(ROWS).write_parquet(tmp_path / "rows.parquet")
    pl.DataFrame(ROWS[::-1]).rename({"prompt": " Prompt"}).write_csv(
        tmp_path / "rows.csv", separator=";", include_bom=True
    )
    for name in ("rows.parquet", "rows.csv"):
        assert split_of_env(env | {"data": str(tmp_path / name)}) == expected
    assert split_of_env(saved(tmp_path, [ROWS[0] | {"answer": "1"}, *ROWS[1:]])).version != expected.version


@settings(max_examples=20)
@given(
    st.lists(st.tuples(st.integers(0, 20), st.integers(0, 2), st.sampled_from([None, *SPLITS])), max_size=40)
)
def test_no_prompt_is_in_two_splits_and_none_is_lost(tmp_path_factory, drawn):
    rows = [{"prompt": f"P{n}", "id": number, "split": split} for n, number, split in drawn]
    rows += [*ROWS, {"prompt": "V", "split": "dev"}]
    path = saved(tmp_path_factory.mktemp("rows"), rows)["data"]
    tables = [PromptTable(path, split, None, "prompt") for split in SPLITS]
    prompts = [{table.row(task)["prompt"] for task in table.task_ids} for table in tables]
    assert sorted(each for split in prompts for each in split) == sorted({row["prompt"] for row in rows})
    assert {row["prompt"] for row in rows if row.get("split") == "test"} <= prompts[2]


def test_a_hub_data_set_is_fetched_once_and_keeps_its_splits(tmp_path, monkeypatch):
    saved(tmp_path, ROWS[:30], "train.jsonl")
    saved(tmp_path, ROWS[28:], "test.jsonl")
    asked, load = [], datasets.load_dataset

    def from_the_folder(name, subset):
        asked.append((name, subset))
        return load(str(tmp_path), cache_dir=str(tmp_path / ".cache"))

    monkeypatch.setattr(datasets, "load_dataset", from_the_folder)
    with open_pool({"name": "dataset", "data": "someone/sums", "subset": "main", "reward": exact}) as envs:
        train, validation, test = (len(envs.split(name).task_ids) for name in SPLITS)
    assert (train + validation, test, asked) == (28, 12, [("someone/sums", "main")])
    with pytest.raises(InputError, match="no such file"):
        split_of_env({"name": "dataset", "data": "data/typo.jsonl", "reward": exact})
    assert len(asked) == 1


@pytest.mark.parametrize(
    ("rows", "changes", "message"),
    [
        ([ROWS[0], {"question": "Why?"}], {}, r"rows.jsonl:2: there is no 'prompt' here, among question"),
        ([{"prompt": " "}], {}, r":1: the prompt is empty"),
        ([{"prompt": 7}], {}, r":1: the prompt is 7"),
        ([{"prompt": [{"role": "robot", "content": ""}]}], {}, r":1: Message 1 .* 'robot'"),
        ([ROWS[0] | {"SPLIT": "tset"}], {}, "there is no split 'tset'"),
        ([], {}, "has no prompt in the train split"),
        (ROWS, {"reward": None}, "needs env.reward"),
        (ROWS, {"reward": "nowhere:reward"}, "can't import"),
        (ROWS, {"reward": lambda action, label: 0}, "needs `label`.*prompt, answer"),
        (ROWS, {"reward": lambda action: None}, "reward is a NoneType"),
        (ROWS, {"reward": lambda completions: 1.0}, "Return a list of one reward"),
    ],
)
def test_a_fault_is_named(rows, changes, message, tmp_path):
    with pytest.raises(InputError, match=message):
        played(saved(tmp_path, rows) | changes, saying("1"))


def test_it_trains_with_a_function_for_a_setting_and_warm_starts_on_the_answers(tiny_preset, tmp_path):
    env = {f"env.{key}": value for key, value in saved(tmp_path).items()} | {"env.reward": length}
    small = {"train.iterations": 1, "warmup.steps": 1, "sampling.reply_tokens": 4, "env.max_steps": None}
    run = foresay.train(tiny_preset, tmp_path / "run", env | small)
    assert run.settings().env.reward == f"{__name__}:length"
    steps = [step for episode in read_episodes(run.training_episodes(1)) for step in episode.steps]
    assert len(steps) == 16 and all(step.reward == len(step.action) / 10 for step in steps if step.reward)
    assert any(step.reward for step in steps)
