"""A made-up shop in the original's file formats, with pages short enough for a very small model."""

import json
import random
from pathlib import Path
from typing import Any

from ...common.atomic import made_once
from ..cache import cache_folder
from .files import ShopFiles, find_files

_EDITION = 1  # raise it whenever the products change
_BRANDS = ("Alder", "Birch", "Cedar", "Elm", "Hazel", "Larch", "Maple", "Oak", "Pine", "Rowan", "Willow")
_COLOURS = ("black", "blue", "brown", "green", "pink", "red", "white", "yellow")
_SIZES = ("small", "medium", "large")
_DEPARTMENTS = {  # kinds of product, and what may be said of them
    "Clothing": (
        ("boots", "gloves", "hat", "jacket", "scarf", "shirt"),
        ("cotton", "leather", "padded", "warm", "waterproof", "wool"),
    ),
    "Home": (
        ("basket", "chair", "desk", "lamp", "shelf", "table"),
        ("bamboo", "folding", "handmade", "metal", "modern", "wooden"),
    ),
    "Electronics": (
        ("camera", "clock", "headset", "keyboard", "radio", "speaker"),
        ("compact", "digital", "portable", "rugged", "solar", "wireless"),
    ),
}


def generated_files(products: int) -> ShopFiles:
    def write(folder: Path) -> None:
        folder.mkdir()
        listings, labels = zip(*map(make_product, range(products)), strict=True)
        by_id = {listing["asin"]: label for listing, label in zip(listings, labels, strict=True)}
        for name, content in {
            "items_shuffle": listings,
            "items_ins_v2": by_id,
            "color_words": _COLOURS,
        }.items():
            (folder / f"{name}.json").write_text(json.dumps(content))

    return find_files(made_once(cache_folder("webshop-generated") / f"{_EDITION}-{products}", write), "full")


def make_product(number: int) -> tuple[dict[str, Any], dict[str, Any]]:
    """A listing and its labels. Only `number` decides them, so a larger shop holds every smaller one."""
    draws = random.Random(number)
    department = draws.choice(list(_DEPARTMENTS))
    kinds, qualities = _DEPARTMENTS[department]
    kind, (in_title, in_features) = draws.choice(kinds), draws.sample(qualities, 2)
    options = {"color": draws.sample(_COLOURS, 2), "size": draws.sample(_SIZES, 2)}
    offered = list(options)[: draws.choice((0, 0, 0, 1, 1, 2))]
    wanted = [in_title, in_features][: draws.choice((1, 1, 2))]
    listing = {
        "asin": f"B{number}",
        "name": f"{draws.choice(_BRANDS)} {in_title} {kind}",
        "full_description": f"A {kind} for every day.",
        "small_description": [in_features.capitalize()],
        "pricing": f"${draws.randrange(5, 80)}.99",
        "query": kind,
        "product_category": f"{department} \N{SINGLE RIGHT-POINTING ANGLE QUOTATION MARK} {kind}",
        "customization_options": {name: [{"value": value} for value in options[name]] for name in offered},
    }
    labels = {
        "attributes": [in_title, in_features],
        "instruction": f"Find me {', '.join(wanted)} {kind}",
        "instruction_attributes": wanted,
    }
    return listing, labels
