import shutil

import gymnasium
import pytest

from foresay.common.errors import InputError
from foresay.envs.textworld.games import GameRecipe

SMALL = {"quest_lengths": [1, 3], "rooms": 2, "objects": 4, "games": 2}


def make(**options):
    return gymnasium.make("foresay.envs:foresay/TextWorld-v0", **SMALL | options).unwrapped


def walk(env, task_id):
    observation, _ = env.reset(options={"task_id": task_id})
    texts, actions, over = [observation], [], False
    while not over:
        actions.append(env.oracle())
        observation, _, over, _, info = env.step(actions[-1])
        texts.append(observation)
    return texts, actions, info["success"]


def test_the_oracle_wins_in_the_quests_length_and_sees_no_banner_prompt_or_menu():
    env = make()
    for task_id, length in zip(env.task_ids, SMALL["quest_lengths"], strict=True):
        texts, actions, success = walk(env, task_id)
        assert (len(actions), success) == (length, True)
        assert not any(noise in text for text in texts for noise in ("$$", "\n>", "RESTART", "=-0/"))


def test_looking_around_ends_truncated_and_unsuccessful():
    env = make(max_steps=2)
    env.reset(seed=0)
    assert env.step("look")[1:4] == (0.0, False, False)
    *ending, info = env.step("look")[1:]
    assert (*ending, info["success"]) == (0.0, False, True, False)


def test_no_text_runs_two_commands_restarts_hangs_or_writes_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    env = make(max_steps=100)
    texts, (first, second, _), _ = walk(env, env.task_ids[1])
    env.reset(options={"task_id": env.task_ids[1]})
    chained = [f"{first}{joint}{second}" for joint in (". ", " then ", "\n", ", ")]
    for text in [
        *chained,
        "\\",
        "a\\b",
        "\0",
        "save",
        "script",
        "quit",
        "y",
        "restart",
        "undo",
        "",
        "é" * 10**5,
        "\ud800",
    ]:
        assert env.step(text)[:4] == ("You can't do that.", 0.0, False, False)
    assert env.step(f" {first.upper()}.")[0] == texts[1]
    assert not list(tmp_path.iterdir())


def test_splits_share_no_game():
    games = [make(split=split, games=300).task_ids for split in ("train", "validation", "test")]
    assert len({task_id.rpartition("-")[2] for split in games for task_id in split}) == 900


def test_a_folder_of_the_users_games_plays_and_a_broken_one_is_named(tmp_path):
    story = GameRecipe(2, 4, 1, 0).story_file()
    (tmp_path / "test").mkdir()
    for suffix in (".z8", ".json"):
        shutil.copy(story.with_suffix(suffix), tmp_path / "test" / f"my game{suffix}")
    env = make(data=tmp_path, split="test")
    assert env.task_ids == ("test/my game",)
    assert walk(env, "test/my game")[2]
    with pytest.raises(InputError, match="none of its 1 .z8 games is in the train split"):  # noqa: RUF043
        make(data=tmp_path)
    (tmp_path / "test" / "my game.z8").write_bytes(story.read_bytes()[:5000])
    with pytest.raises(InputError, match=r"my game\.z8: not a whole"):
        make(data=tmp_path, split="test")
    (tmp_path / "test" / "my game.json").unlink()
    with pytest.raises(InputError, match=r"\.json file"):
        make(data=tmp_path, split="test")
