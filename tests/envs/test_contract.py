"""What training relies on, in every environment of ours."""

import json
import os
import random
import re
import subprocess
import sys
from itertools import combinations

import gymnasium
import pytest
from gymnasium.error import ResetNeeded
from gymnasium.utils.env_checker import check_env

from foresay.common.errors import InputError
from foresay.envs.base import SPLITS
from tests.envs.samples import NONSENSE, follow_oracle, own_cache, write_games  # noqa: F401


@pytest.fixture(scope="module", params=["TextWorld", "ALFWorld", "WebShop"])
def recipe(request, tmp_path_factory):
    options = {"TextWorld": {"games": 2, "rooms": 2, "quest_lengths": [2]}, "WebShop": {"products": 60}}
    if request.param == "ALFWorld":
        options["ALFWorld"] = {"data": str(write_games(tmp_path_factory.mktemp("games")))}
    return f"foresay.envs:foresay/{request.param}-v0", options[request.param]


@pytest.fixture
def make(recipe):
    made = []

    def make(**changes):
        made.append(gymnasium.make(recipe[0], **recipe[1] | changes).unwrapped)
        return made[-1]

    yield make
    for env in made:
        env.close()


def wander(env, task_id, seed):
    """Yields each action with its result, the reset first."""
    draws = random.Random(seed)
    _, info = opening = env.reset(options={"task_id": task_id})
    yield None, opening
    for _ in range(8):
        action = draws.choice(info.get("admissible") or [env.oracle()])
        _, _, terminated, truncated, info = outcome = env.step(action)
        yield action, outcome
        if terminated or truncated:
            return


@pytest.mark.filterwarnings("error:.*WARN")
def test_it_passes_gymnasiums_checker(make):
    check_env(make())


def test_it_says_how_to_play_and_which_version_it_is(make):
    env = make()
    infos = [result[-1] for task_id in env.task_ids[:2] for _, result in wander(env, task_id, seed=0)]
    offered = [action for info in infos for action in info.get("admissible", ())]
    assert {re.split(r"\W", action)[0] for action in offered} & set(re.split(r"\W", env.instructions))
    assert any(character.isdigit() for character in env.version)


def test_splits_are_disjoint(make):
    splits = [list(make(split=split).task_ids) for split in SPLITS]
    assert all(tasks and len(set(tasks)) == len(tasks) for tasks in splits)
    assert not any(set(first) & set(second) for first, second in combinations(splits, 2))


def test_another_process_and_seed_give_the_same_tasks_and_episode(make, recipe, tmp_path):
    env = make()
    opening, _ = env.reset(seed=1, options={"task_id": env.task_ids[0]})
    actions, (closing, *_) = follow_oracle(env)
    script = (
        "import gymnasium, json, sys\n"
        "name, options, actions = json.load(sys.stdin)\n"
        "env = gymnasium.make(name, **options).unwrapped\n"
        "opening, _ = env.reset(seed=2, options={'task_id': env.task_ids[0]})\n"
        "closing = [env.step(action)[0] for action in actions][-1]\n"
        "print(json.dumps([list(env.task_ids), opening, closing]))"
    )
    variables = os.environ | {"FORESAY_CACHE": str(tmp_path), "PYTHONHASHSEED": "7"}
    printed = subprocess.check_output(
        [sys.executable, "-c", script], input=json.dumps([*recipe, actions]), env=variables, text=True
    )
    assert json.loads(printed) == [list(env.task_ids), opening, closing]


def test_the_oracle_wins_with_admissible_actions_and_only_the_last_step_pays(make):
    env = make()
    for task_id in env.task_ids[:10]:
        _, info = env.reset(options={"task_id": task_id})
        terminated = False
        while not terminated:
            assert not info["success"]
            action = env.oracle()
            assert action in info.get("admissible", [action])
            _, reward, terminated, truncated, info = env.step(action)
            assert (reward, truncated, info["task_id"]) == (terminated, False, task_id)
        assert info["success"] is True


def test_running_out_of_steps_is_truncation_and_no_success(make):
    env = make(max_steps=3)
    env.reset(seed=0)
    outcomes = [env.step("look") for _ in range(3)]
    assert [outcome[1:4] for outcome in outcomes] == [(0, False, False), (0, False, False), (0, False, True)]
    assert outcomes[-1][-1]["success"] is False
    with pytest.raises(ResetNeeded):
        env.step("look")


def test_a_win_on_the_last_step_counts(make):
    roomy = make()
    roomy.reset(seed=0)
    tight = make(max_steps=len(follow_oracle(roomy)[0]))
    tight.reset(seed=0)
    assert follow_oracle(tight)[1][1:4] == (1, True, False)


def test_instances_that_take_turns_play_as_each_would_alone(make):
    envs = [make() for _ in range(4)]
    tasks = [envs[0].task_ids[number % 2] for number in range(4)]
    alone = [list(wander(envs[0], task_id, seed)) for seed, task_id in enumerate(tasks)]
    players = [wander(env, tasks[seed], seed) for seed, env in enumerate(envs)]
    turns = [[next(player, None) for player in players] for _ in range(9)]
    assert [list(filter(None, steps)) for steps in zip(*turns, strict=True)] == alone


def test_nonsense_changes_nothing_and_writes_no_file(make, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    env = make(max_steps=100)
    env.reset(seed=0)
    _, *_, before = env.step(env.oracle())
    for action in NONSENSE:
        text, *ending, info = env.step(action)
        assert text
        assert (ending, info) == ([0, False, False], before)
    assert follow_oracle(env)[1][-1]["success"]
    assert not list(tmp_path.iterdir())


def test_a_task_of_another_split_is_refused(make):
    with pytest.raises(InputError, match="no task"):
        make().reset(options={"task_id": make(split="test").task_ids[0]})


def test_an_unknown_split_lists_the_known_ones(make):
    with pytest.raises(InputError, match="train, validation, test"):
        make(split="dev")


def test_a_missing_data_folder_is_never_replaced_by_generated_tasks(recipe, tmp_path):
    with pytest.raises(InputError, match="absent"):
        gymnasium.make(recipe[0], data=str(tmp_path / "absent"))
