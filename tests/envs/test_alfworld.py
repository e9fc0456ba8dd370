import gc
import json
import random
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from foresay.common.errors import InputError
from tests.envs.samples import HEAT, PLACE, follow_oracle, own_cache, recorded, write_game, write_games  # noqa: F401

pytest.importorskip("alfworld")

from textworld.logic import Proposition

from foresay.envs.alfworld.env import ALFWorldEnv
from foresay.envs.alfworld.files import TASK_TYPES

OLD_GAME = "pick_and_place_simple-Book-None-SideTable-329/trial_T20190908_050633_745514"


@pytest.fixture(scope="module")
def kitchen(tmp_path_factory):
    return write_games(tmp_path_factory.mktemp("kitchen"))


@pytest.fixture(scope="module")
def games(public_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("games")
    with tarfile.open(public_data / "alfworld" / "games.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture(scope="module")
def old_games(public_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("old")
    (game := folder / "json_2.1.1" / "valid_seen" / OLD_GAME).mkdir(parents=True)
    shutil.copy(public_data / "alfworld" / "old_grammar_example" / "game.tw-pddl", game)
    return folder


def test_it_reproduces_the_stock_engines_transcripts(public_data, games, old_games):
    traces = recorded(public_data / "alfworld" / "walkthrough_traces.jsonl.xz")
    assert len(traces) == 37
    for trace in traces:
        if trace["game"].startswith("old_grammar"):
            env, task_id = ALFWorldEnv(data=old_games, split="valid_seen"), OLD_GAME
        else:
            _, split, task, trial, _ = trace["game"].split("/")
            env, task_id = ALFWorldEnv(data=games, split=split, max_steps=200), f"{task}/{trial}"
        for step in trace["steps"]:
            action = step["action"]
            text, *_, info = env.reset(options={"task_id": task_id}) if action is None else env.step(action)
            assert (text, info["admissible"], info["success"]) == (
                step["observation"],
                step["admissible_commands"],
                step["won"],
            )


@pytest.mark.parametrize("task_type", TASK_TYPES)
def test_the_walkthrough_wins_and_the_oracle_is_no_slower_and_recovers_from_wandering(games, task_type):
    """The benchmark plays all 466 games."""
    env = ALFWorldEnv(data=games, task_types=[task_type], max_steps=80)
    draws = random.Random(0)
    for task_id in draws.sample(env.task_ids, 3):
        start = {"task_id": task_id}
        game = json.loads((games / "json_2.1.1" / "train" / task_id / "game.tw-pddl").read_text())
        env.reset(options=start)
        assert [env.step(action)[-1]["success"] for action in game["walkthrough"]][-1]
        env.reset(options=start)
        assert len(follow_oracle(env)[0]) <= len(game["walkthrough"])
        _, info = env.reset(options=start)
        for _ in range(25):
            meddling = [
                each for each in info["admissible"] if each.startswith(("take", "open", "move", "cool"))
            ]
            *_, info = env.step(
                draws.choice(meddling if meddling and draws.random() < 0.6 else info["admissible"])
            )
            if info["success"]:
                break
        assert info["success"] or follow_oracle(env)[1][-1]["success"]


@pytest.mark.parametrize(
    ("release", "wording"), [("games", "move mug 1 to"), ("old_games", "put mug 1 in/on")]
)
def test_the_command_forms_in_the_instructions_win(request, release, wording):
    def form(command):
        return re.sub(r"\w+ \d+", "_", command)

    env = ALFWorldEnv(data=request.getfixturevalue(release), split="validation")
    assert wording in env.instructions
    assert wording in env.version
    taught = set(map(form, re.findall("`(.*?)`", env.instructions)))
    for task_id in {task.partition("-")[0]: task for task in env.task_ids}.values():
        env.reset(options={"task_id": task_id})
        actions, (*_, info) = follow_oracle(env)
        assert info["success"]
        assert set(map(form, actions)) <= taught


def test_the_first_tasks_are_of_every_type(games):
    assert {task.partition("-")[0] for task in ALFWorldEnv(data=games).task_ids[:30]} == set(TASK_TYPES)


def test_the_oracle_puts_down_the_wrong_thing_first(kitchen):
    env = ALFWorldEnv(data=kitchen, task_types=["pick_heat_then_place_in_recep"])
    env.reset()
    env.step("go to shelf 1")
    env.step("take apple 1 from shelf 1")
    actions, _ = follow_oracle(env)
    assert "move apple 1 to" in " ".join(actions[:3])
    assert actions[-5:] == [
        "take mug 1 from drawer 1",
        "go to microwave 1",
        "heat mug 1 with microwave 1",
        "go to shelf 1",
        "move mug 1 to shelf 1",
    ]
    assert len(actions) == 8


def test_games_that_the_original_skips_are_left_out_and_walkthroughs_are_not_needed(tmp_path):
    write_game(tmp_path, "train", f"{PLACE}/none")
    write_game(tmp_path, "train", f"{PLACE}/raw", walkthrough=["go to drawer_bar_1"])
    write_game(tmp_path, "train", f"{PLACE}/unsolvable", solvable=False)
    unchecked = write_game(tmp_path, "train", f"{PLACE}/unchecked")
    unchecked.write_text(unchecked.read_text().replace(', "solvable": true', ""))
    write_game(tmp_path, "train", "pick_and_place_with_movable_recep-Mug-Box-Shelf-1/trial")
    write_game(tmp_path, "train", "pick_and_place_simple-AppleSliced-None-Shelf-1/trial")
    (tmp_path / "json_2.1.1" / "train" / PLACE / "no_game").mkdir()
    env = ALFWorldEnv(data=tmp_path)
    assert set(env.task_ids) == {f"{PLACE}/none", f"{PLACE}/raw"}
    for task_id in env.task_ids:
        env.reset(options={"task_id": task_id})
        assert follow_oracle(env)[1][-1]["success"]


def test_split_names_are_the_official_ones_too(kitchen):
    for ours, official in (("validation", "valid_seen"), ("test", "valid_unseen")):
        expected = {f"{PLACE}/trial_{official}", f"{HEAT}/trial_{official}"}
        assert set(ALFWorldEnv(data=kitchen, split=ours).task_ids) == expected
        assert set(ALFWorldEnv(data=kitchen / "json_2.1.1", split=official).task_ids) == expected


def test_the_caps_choose_easier_games(kitchen):
    assert ALFWorldEnv(data=kitchen, max_walkthrough=6).task_ids == (f"{PLACE}/trial_train",)
    assert len(ALFWorldEnv(data=kitchen, max_walkthrough=7, max_receptacles=3).task_ids) == 2
    for too_tight in ({"max_walkthrough": 4}, {"max_receptacles": 2}):
        with pytest.raises(InputError, match="Widen them"):
            ALFWorldEnv(data=kitchen, **too_tight)


def test_a_hint_says_where_the_object_is_and_only_when_asked_for(kitchen):
    plain, hinted = (ALFWorldEnv(data=kitchen, hint=hint).reset(seed=0)[0] for hint in (False, True))
    assert plain.endswith("mug on shelf.")
    assert hinted == plain + "\nHint: mug 1 is at drawer 1."


def test_playing_leaves_nothing_behind(tmp_path, monkeypatch):
    """The stock environment keeps every game's facts, overwrites sys.argv and copies its library."""

    def play(numbers):
        for number in numbers:
            env = ALFWorldEnv(data=tmp_path)
            env.reset(options={"task_id": f"{PLACE}/{number}"})
            env.step("go to shelf 1")
        gc.collect()
        maps = Path("/proc/self/maps")
        copies = maps.read_text().count("libdownward") if maps.exists() else None
        return sum(type(each) is Proposition for each in gc.get_objects()), copies

    for number in range(36):
        path = write_game(tmp_path, "train", f"{PLACE}/{number}")
        path.write_text(path.read_text().replace("Mug_bar_1", f"Mug_bar_{number}"))
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    monkeypatch.setattr(sys, "argv", ["train.py", "--resume"])
    assert play(range(18)) == play(range(18, 36))
    assert sys.argv == ["train.py", "--resume"]
    assert not list(scratch.iterdir())


def test_threads_do_not_disturb_each_other(kitchen):
    def play(seed):
        env = ALFWorldEnv(data=kitchen)
        env.reset(seed=seed)
        return follow_oracle(env)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(play, range(8))) == list(map(play, range(8)))


def test_a_prepared_game_is_not_translated_again(tmp_path, monkeypatch):
    write_game(tmp_path, "train", f"{PLACE}/trial")
    monkeypatch.setenv("FORESAY_CACHE", str(tmp_path / "cache"))
    env = ALFWorldEnv(data=tmp_path)
    env.prepare(env.task_ids[0])
    monkeypatch.delattr("fast_downward.pddl2sas")
    assert "put a mug on shelf" in env.reset()[0]


@pytest.mark.parametrize(
    ("content", "cause"),
    [("", "not JSON"), ('{"grammar": "', "not JSON"), ("[]", "not a game"), ("{}", "not a game")],
)
def test_a_broken_file_is_named(tmp_path, content, cause):
    path = write_game(tmp_path, "train", f"{PLACE}/trial")
    path.write_text(content)
    with pytest.raises(InputError, match=f"{re.escape(str(path))} is {cause}"):
        ALFWorldEnv(data=tmp_path)


@pytest.mark.parametrize(("part", "cause"), [("pddl_problem", "its PDDL"), ("grammar", "its grammar")])
def test_a_game_that_is_cut_short_is_named(tmp_path, part, cause):
    path = write_game(tmp_path, "train", f"{PLACE}/trial")
    write_game(tmp_path, "train", f"{PLACE}/trial", **{part: json.loads(path.read_text())[part][:-40]})
    with pytest.raises(InputError, match=f"{re.escape(str(path))}: {cause}"):
        ALFWorldEnv(data=tmp_path).reset()


def test_mixed_releases_are_refused_since_no_instructions_fit_both(tmp_path):
    write_game(tmp_path, "train", f"{PLACE}/new")
    old = write_game(tmp_path, "train", f"{PLACE}/old")
    old.write_text(old.read_text().replace("move {o} to {r}", "put {o} in/on {r}"))
    with pytest.raises(InputError, match="Two releases"):
        ALFWorldEnv(data=tmp_path)


@pytest.mark.parametrize(
    "options", [{"task_types": ["heat"]}, {"max_walkthrough": 0}, {"max_steps": "50"}, {"hint": "yes"}]
)
def test_a_bad_option_is_named(kitchen, options):
    with pytest.raises(InputError, match=f"`{next(iter(options))}` can't be"):
        ALFWorldEnv(data=kitchen, **options)


def test_missing_data_gives_the_command_that_fetches_it(kitchen):
    for options in ({}, {"data": kitchen, "split": "valid_train"}):
        with pytest.raises(InputError, match="foresay data alfworld"):
            ALFWorldEnv(**options)


def test_a_missing_extra_gives_the_command_that_installs_it():
    script = (
        "import sys, gymnasium; sys.modules['fast_downward'] = None; "
        "gymnasium.make('foresay.envs:foresay/ALFWorld-v0')"
    )
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert "InputError" in printed
    assert "pip install '.[alfworld]'" in printed
