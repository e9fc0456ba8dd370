"""A product, a request for one, and the goal that an episode is scored against."""

from collections.abc import Sequence
from typing import NamedTuple

# A person's request gives bare values. A synthetic one gives (name, value) pairs.
WantedOption = str | tuple[str, str]


class Product(NamedTuple):
    asin: str
    title: str
    description: str
    bullets: list[str]
    price_tag: str  # as pages print it: a range stays a range
    price: float  # what buying it costs
    query: str  # the search that the original's authors found it with
    category: str  # a path
    options: dict[str, list[str]]
    attributes: list[str]  # hidden from the player


class ShopRequest(NamedTuple):
    """What someone asks for. A synthetic request has no options yet: it makes a goal of each combination."""

    text: str
    attributes: list[str]
    options: list[str] | None


class ShopGoal(NamedTuple):
    product: Product  # the one it was written for; others may satisfy it too
    text: str
    attributes: list[str]
    options: Sequence[WantedOption]
    price_cap: float
