"""The original's reward for a purchase, quirks included."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import lru_cache

from .nouns import NounFinder, plain_nouns
from .records import Product, ShopGoal, WantedOption


@dataclass(frozen=True, eq=False)
class PurchaseGrader:
    colours: Sequence[str]
    nouns: NounFinder = plain_nouns

    def score(self, goal: ShopGoal, bought: Product, chosen: Iterable[str]) -> float:
        """The purchase's reward, from 0 to 1. `chosen` holds the option values that were selected."""
        chosen = list(chosen)
        hits = (
            sum(_has_attribute(bought, wanted) for wanted in goal.attributes)
            + sum(any(self.satisfies(value, wanted) for value in chosen) for wanted in goal.options)
            + (bought.price <= goal.price_cap)
        )
        return hits / (len(goal.attributes) + len(goal.options) + 1) * self._kind_factor(goal.product, bought)

    def satisfies(self, value: str, wanted: WantedOption) -> bool:
        return _satisfies(self, value, wanted)

    def _kind_factor(self, wanted: Product, bought: Product) -> float:
        nouns = self.nouns(wanted.title)
        overlap = len(set(nouns) & set(self.nouns(bought.title))) / len(nouns) if nouns else 0.2
        if overlap < 0.1:
            return 0.1 if overlap else 0.0
        related = wanted.query == bought.query or len(_aisles(wanted) & _aisles(bought)) >= 2
        return 1.0 if overlap > 0.2 or related else 0.5


@lru_cache(maxsize=65_536)
def _satisfies(grader: PurchaseGrader, value: str, wanted: WantedOption) -> bool:
    def as_colour(option: WantedOption) -> str:
        # `in` finds part of a string but only a whole member of a pair, so "black2626" can miss itself.
        return next((colour for colour in grader.colours if colour in option), str(option))

    return alike(as_colour(value), as_colour(wanted))


def _has_attribute(product: Product, wanted: str) -> bool:
    if wanted in product.attributes and _words(wanted):
        return True
    texts = (product.title, " ".join(product.bullets), product.description)
    return any(wanted in text.lower() for text in texts) or any(
        alike(has, wanted) for has in product.attributes
    )


def _aisles(product: Product) -> set[str]:
    return {part.strip() for part in product.category.split("\N{SINGLE RIGHT-POINTING ANGLE QUOTATION MARK}")}


def alike(first: str, second: str) -> bool:
    """Whether thefuzz 0.19's token set ratio is over 85. Its later versions measure likeness another way."""
    ours, theirs = _words(first), _words(second)
    if not ours or not theirs:
        return False
    if ours <= theirs or theirs <= ours:
        return True
    shared = sorted(ours & theirs)
    both, left, right = (" ".join(shared + sorted(rest)) for rest in ((), ours - theirs, theirs - ours))
    pairs = ((both, left), (both, right), (left, right))
    return any(round(100 * SequenceMatcher(None, *pair).ratio()) > 85 for pair in pairs)


def _words(text: str) -> set[str]:
    return {word.lower() for word in re.findall(r"\w+", re.sub(r"[\x80-\xff]", "", text))}
