"""Making goals from requests, and finding the options that win them."""

import random
from collections.abc import Sequence
from itertools import product as combinations
from math import prod

from .pages import option_names
from .records import Product, ShopGoal, ShopRequest, WantedOption
from .reward import PurchaseGrader

KINDS = ("synthetic", "human")
_NO_CAP = 1_000_000.0


def draw_price_cap(price: float, draws: random.Random) -> float:
    above = [cap for cap in range(10, 1000, 10) if cap > price][:4]
    return float(max(draws.sample(above, 2))) if len(above) >= 2 else _NO_CAP


def count_goals(product: Product, requests: Sequence[ShopRequest]) -> int:
    synthetic = requests[0].options is None
    return prod(map(len, product.options.values())) if synthetic else len(requests)


def make_goal(
    product: Product, requests: Sequence[ShopRequest], caps: Sequence[float], number: int
) -> ShopGoal:
    """A product's goals are numbered from 0 in the original's order."""
    options: Sequence[WantedOption]
    if requests[0].options is None:
        request, cap, pairs = requests[0], caps[0], []
        for name in sorted(product.options, reverse=True):
            number, position = divmod(number, len(product.options[name]))
            pairs.insert(0, (name, product.options[name][position]))
        options = pairs
        text = request.text + (" with " + ", and ".join(map(": ".join, pairs)) if pairs else "")
    else:
        request, cap = requests[number], caps[number]
        options, text = request.options or [], request.text
    if cap != _NO_CAP:
        text += f", and price lower than {cap:.2f} dollars"
    return ShopGoal(product, text, request.attributes, options, cap)


def winning_options(
    goal: ShopGoal, grader: PurchaseGrader, names: dict[str, str] | None = None
) -> dict[str, str] | None:
    """The values to select, by option name, that meet every wanted option on the goal's own product.

    A synthetic goal spells its values out, and counts as won only by those very values.
    """
    names = option_names(goal.product) if names is None else names
    candidates = [
        [wanted[1]] * (wanted[1] in names)
        if isinstance(wanted, tuple)
        else sorted((value for value in names if grader.satisfies(value, wanted)), key=wanted.__ne__)
        for wanted in goal.options
    ]
    for values in combinations(*candidates):
        chosen = {names[value]: value for value in values}
        # Each option's own value is tried first, since a mismatch is far slower to establish.
        if all(
            (own in chosen.values() and grader.satisfies(own, wanted))
            or any(grader.satisfies(value, wanted) for value in chosen.values())
            for own, wanted in zip(values, goal.options, strict=True)
        ):
            return chosen
    return None
