import json

import gymnasium
import pytest
from gymnasium.utils.env_checker import check_env

from foresay.calls.call import Call
from foresay.common.errors import InputError
from foresay.envs.base import SPLITS
from foresay.envs.tools.env import ToolsEnv
from tests.calls.samples import REQUESTS, TRIP, WEATHER, write


@pytest.fixture
def env(tmp_path):
    return ToolsEnv(str(write(tmp_path / "requests.jsonl", REQUESTS)), held_out=1e-9)


def weather(city):
    return str(Call("weather", {"city": city}))


def many(tmp_path, **options):
    """Each request twice, under two ids, and once more with no label."""
    records = [
        {"request": f"Weather in town {n}?", "tools": [WEATHER | {"name": f"tool{n}"}]}
        | ({"calls": [{"name": f"tool{n}", "arguments": {}}]} if copy else {})
        for n in range(40)
        for copy in range(3)
    ]
    path = str(write(tmp_path / "many.jsonl", records))
    return {split: ToolsEnv(path, split, **options) for split in (*SPLITS, "unlabelled")}


@pytest.mark.filterwarnings("error:.*WARN")
def test_it_passes_gymnasiums_checker(tmp_path):
    path = str(write(tmp_path / "requests.jsonl", REQUESTS))
    check_env(gymnasium.make("foresay.envs:foresay/Tools-v0", data=path, held_out=1e-9).unwrapped)


def test_a_wrong_call_ends_the_episode_and_says_which_fields_were_wrong(env):
    observation, _ = env.reset(options={"task_id": "trip"})
    assert json.loads(observation.partition("</tools>\n")[0].removeprefix("<tools>"))[0] == TRIP
    _, reward, over, _, info = env.step(str(Call("book_trip", {"mode": "train", "legs": [{"to": "Bonn"}]})))
    assert (reward, over, info["success"], info["missing"]) == (0, True, False, ("/arguments/coach",))
    assert info["fields"] == {"/name": True, "/arguments/mode": True, "/arguments/legs/0/to": False}


@pytest.mark.parametrize(
    ("cities", "won"),
    [
        (["Oslo", "Bergen", "$var2.near[0].name$"], True),
        (["Bergen", "$var1.near[0].name$", "Oslo"], True),
        (["Bergen", "Oslo", "$var2.near[0].name$"], False),
        (["$var2.near[0].name$"], False),
        (["Oslo", "Oslo"], False),
    ],
)
def test_calls_may_come_in_any_order_that_their_references_allow(env, cities, won):
    env.reset(options={"task_id": "chain"})
    steps = [env.step(weather(city)) for city in cities]
    assert [step[2] for step in steps] == [False] * (len(cities) - 1) + [True]
    assert steps[-1][4]["success"] == won
    assert all(marks.right for marks in env.marks("chain", map(weather, cities))) == won


def test_no_held_out_request_is_trained_on_with_or_without_its_label(tmp_path):
    asked = {
        name: {item.request for item in env.items.values()}
        for name, env in many(tmp_path, labelled=5).items()
    }
    assert not asked["test"] & asked["validation"]
    assert not (asked["test"] | asked["validation"]) & (asked["train"] | asked["unlabelled"])
    assert len(many(tmp_path, labelled=5)["train"].task_ids) == 5


def test_distractors_are_the_same_in_each_attempt_and_hide_the_right_tools_place(tmp_path):
    env = many(tmp_path, distractors=3)["train"]
    offers = {task: [tool.name for tool in env.offered(task)] for task in env.task_ids}
    assert {names.index(env.items[task].api) for task, names in offers.items()} == {0, 1, 2, 3}
    assert len({env.reset(seed=seed, options={"task_id": env.task_ids[0]})[0] for seed in range(3)}) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": None}, "Set env.data"),
        ({"data": "missing.jsonl"}, "No such file"),
        ({"held_out": 30}, "share above 0"),
        ({"distractors": -1}, "whole number"),
        ({"split": "unlabelled"}, "env.labelled"),
    ],
)
def test_a_wrong_option_says_how_to_mend_it(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        ToolsEnv(**{"data": str(write(tmp_path / "requests.jsonl", REQUESTS))} | options)


@pytest.mark.parametrize(("name", "playable"), [("bfcl", 857), ("ste", 600), ("nestful", 193)])
def test_the_oracle_wins_every_public_request(public_data, name, playable):
    won = 0
    for env in (ToolsEnv(str(public_data / name), split) for split in SPLITS):
        assert bool(env.notes) == (name == "nestful")
        for task_id in env.task_ids:
            env.reset(options={"task_id": task_id})
            while action := env.oracle():
                won += env.step(action)[1]
    assert won == playable
