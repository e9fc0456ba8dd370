"""An environment's version follows the content of the user's data, and not its place or its age."""

import json
import os
import shutil

import pytest

from foresay.envs import content
from foresay.envs.textworld.games import GameRecipe
from tests.envs.samples import listing, own_cache, write_games, write_shop  # noqa: F401
from tests.envs.scripted import split_of_env
from tests.toy import Doors

QUESTIONS = [{"question": f"Who is {n}?", "answer": "Ann", "split": "train"} for n in range(3)]


class ReadsData(Doors):
    def __init__(self, data):
        super().__init__()


def questions(folder):
    (folder / "q.json").write_text(json.dumps(QUESTIONS))
    return {"name": "maths", "tool": False}, folder / "q.json", "Ann"


def corpus(folder):
    questions(folder)
    (folder / "corpus.jsonl").write_text('{"text": "Owls hoot."}\n')
    return {"name": "search"}, folder / "corpus.jsonl", "hoot"


def textworld(folder):
    story = GameRecipe(2, 4, 1, 0).story_file()
    (folder / "train").mkdir()
    for path in (story, story.with_suffix(".json")):
        shutil.copy(path, folder / "train")
    return {"name": "textworld"}, next(folder.rglob("*.json")), "objective"


def alfworld(folder):
    pytest.importorskip("alfworld")
    write_games(folder)
    return {"name": "alfworld"}, next(folder.glob("*/train/*/*/game.tw-pddl")), "You"


def webshop(folder):
    write_shop(folder, [listing(f"B{n:09d}", f"Warm hat {n}") for n in range(12)])
    return {"name": "webshop"}, next(folder.glob("items_shuffle*")), "Warm"


def own(folder):
    return {"name": ReadsData}, *questions(folder)[1:]


@pytest.mark.parametrize("write", [questions, corpus, textworld, alfworld, webshop, own])
def test_the_version_survives_a_move_and_changes_with_an_edit_of_the_same_size(write, tmp_path):
    first, moved = tmp_path / "first", tmp_path / "moved"
    first.mkdir()
    env, path, word = write(first)
    before = split_of_env(env | {"data": str(first)}).version
    shutil.copytree(first, moved, copy_function=shutil.copy)
    assert split_of_env(env | {"data": str(moved)}).version == before
    assert word in path.read_text()
    path.write_text(path.read_text().replace(word, word[:-1] + "x"))
    assert split_of_env(env | {"data": str(first)}).version != before


def test_large_data_is_read_once_until_it_changes_even_with_its_time_set_back(tmp_path, monkeypatch):
    reads, path = [], tmp_path / "large"
    monkeypatch.setattr(content, "_WORTH_KEEPING", 1)
    monkeypatch.setattr(content, "file_digest", lambda path: reads.append(path) or path.read_text())
    path.write_text("one")
    first, status = content.path_digest(path), path.stat()
    assert (content.path_digest(path), len(reads)) == (first, 1)
    while path.stat().st_ctime_ns == status.st_ctime_ns:
        path.write_text("two")
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert content.path_digest(path) != first
