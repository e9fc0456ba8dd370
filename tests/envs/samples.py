"""Small data sets in the official formats, written for the tests."""

import json
import lzma
from pathlib import Path

import pytest

# Things a model might write that are no command.
NONSENSE = [
    "",
    " ",
    "\x00",
    "\\",
    "\ud800",
    "quit",
    "save",
    "look\nlook",
    "{o}",
    "#intro#",
    "%s",
    "[" * 20_000,
]


@pytest.fixture(scope="module", autouse=True)
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FORESAY_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


def recorded(path):
    with lzma.open(path) as lines:
        return [json.loads(line) for line in lines]


def follow_oracle(env):
    """Returns the actions and the last step's results."""
    actions = []
    while True:
        actions.append(env.unwrapped.oracle())
        assert actions[-1] is not None, actions
        _, _, terminated, truncated, _ = outcome = env.step(actions[-1])
        if terminated or truncated:
            return actions, outcome


_KITCHEN = """
(define (problem kitchen) (:domain alfred)
  (:objects agent1 - agent  Mug_bar_1 Apple_bar_1 - object  MugType AppleType - otype
    Shelf_bar_1 Drawer_bar_1 Microwave_bar_1 - receptacle  ShelfType DrawerType MicrowaveType - rtype
    SinkType SinkBasinType FridgeType - rtype  KnifeType ButterKnifeType - otype
    loc_bar_0 loc_bar_1 loc_bar_2 loc_bar_3 - location)
  (:init (atLocation agent1 loc_bar_0)
    (receptacleAtLocation Shelf_bar_1 loc_bar_1) (receptacleType Shelf_bar_1 ShelfType)
    (receptacleAtLocation Drawer_bar_1 loc_bar_2) (receptacleType Drawer_bar_1 DrawerType)
    (receptacleAtLocation Microwave_bar_1 loc_bar_3) (receptacleType Microwave_bar_1 MicrowaveType)
    (openable Drawer_bar_1) (canContain ShelfType MugType) (canContain ShelfType AppleType)
    (canContain DrawerType MugType) (canContain DrawerType AppleType)
    (objectType Mug_bar_1 MugType) (pickupable Mug_bar_1) (heatable Mug_bar_1)
    (inReceptacle Mug_bar_1 Drawer_bar_1) (objectAtLocation Mug_bar_1 loc_bar_2)
    (objectType Apple_bar_1 AppleType) (pickupable Apple_bar_1)
    (inReceptacle Apple_bar_1 Shelf_bar_1) (objectAtLocation Apple_bar_1 loc_bar_1))
  (:goal (and (exists (?r - receptacle) (exists (?o - object)
    (and (objectType ?o MugType) (receptacleType ?r ShelfType) %s (inReceptacle ?o ?r)))))))
"""
PLACE, HEAT = "pick_and_place_simple-Mug-None-Shelf-1", "pick_heat_then_place_in_recep-Mug-None-Shelf-1"


def write_game(data, split, task_id, **changes):
    """A mug in a closed drawer belongs on the shelf. The rules and grammar are the alfworld package's."""
    alfworld = pytest.importorskip("alfworld")
    hot = task_id.startswith(HEAT)
    sentence = f"put a {'hot ' * hot}mug on shelf"
    game = {
        "pddl_domain": Path(alfworld.ALFRED_PDDL_PATH).read_text(),
        "grammar": Path(alfworld.ALFRED_TWL2_PATH).read_text().replace("UNKNOWN GOAL", sentence),
        "pddl_problem": _KITCHEN % ("(isHot ?o)" * hot),
        "solvable": True,
    }
    path = data / "json_2.1.1" / split / task_id / "game.tw-pddl"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(game | changes))
    return path


def write_games(data):
    for split in ("train", "valid_seen", "valid_unseen"):
        for task in (PLACE, HEAT):
            write_game(data, split, f"{task}/trial_{split}")
    return data


def listing(asin, name, **changes):
    return {
        "asin": asin,
        "name": name,
        "full_description": "",
        "small_description": [],
        "pricing": "$12.50",
        "query": "Mugs",
        "product_category": "Home",
        "customization_options": "",
    } | changes


def write_shop(folder, listings):
    """Every product gets the request "Find me a sturdy mug"."""
    labels = {
        "attributes": ["sturdy"],
        "instruction": "Find me a sturdy mug",
        "instruction_attributes": ["sturdy"],
    }
    files = {
        "items_shuffle_1000": listings,
        "items_ins_v2_1000": {each["asin"]: labels for each in listings},
        "color_words": ["black", "red", "tan"],
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder
