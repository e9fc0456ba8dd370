"""One visit to the shop: the page that is open, and where each action leads."""

import re

from . import pages
from .catalogue import Catalogue
from .records import Product, ShopGoal

_ACTION = re.compile(r"(search|click)\[(.+)\]")


class Visit:
    def __init__(self, catalogue: Catalogue, goal: ShopGoal, page_size: int) -> None:
        self.catalogue, self.goal, self.page_size = catalogue, goal, page_size
        self.bought = False
        self._start_over()
        self._draw()

    def act(self, action: str) -> None:
        """An action that is malformed, or names nothing on the page, changes nothing."""
        match = _ACTION.match(action.strip())
        if match is None:
            return
        verb, argument = match[1], match[2].lower()
        if verb == "search":
            self._leave_product()
            self.hits, self.page_number = self.catalogue.search(argument), 1
        elif label := next((label for label in self.labels if label.lower() == argument), None):
            self._click(label)
        self._draw()

    def _click(self, label: str) -> None:
        if label == pages.BACK:
            self._start_over()
        elif self.product is None:
            if label in (pages.PREVIOUS, pages.NEXT):
                self.page_number += 1 if label == pages.NEXT else -1
            else:
                self.product = next(product for product in self.shown() if product.asin == label)
                self._visited.add(label)
        elif label == pages.PREVIOUS:
            if self.tab:
                self.tab = None
            else:
                self._leave_product()
        elif label in pages.TABS:
            self.tab = label
        elif label == pages.BUY:
            self.bought = True
        else:
            self.chosen[pages.option_names(self.product)[label]] = label

    def _start_over(self) -> None:
        self._leave_product()
        self.hits: tuple[int, ...] | None = None
        self.page_number = 1
        self._visited: set[str] = set()

    def _leave_product(self) -> None:
        self.product: Product | None = None
        self.tab: str | None = None
        self.chosen: dict[str, str] = {}

    def shown(self) -> list[Product]:
        rows = (self.hits or ())[(self.page_number - 1) * self.page_size :][: self.page_size]
        return [self.catalogue.product(row) for row in rows]

    def _draw(self) -> None:
        goal = self.goal.text
        if self.hits is None:
            self.page = pages.start_page(goal)
        elif self.product is None:
            self.page = pages.results_page(
                goal, self.page_number, len(self.hits), self.shown(), self._visited
            )
        elif self.tab:
            self.page = pages.tab_page(goal, self.product, self.tab)
        else:
            self.page = pages.product_page(goal, self.product, self.chosen.values())
        self.labels = [] if self.hits is None else pages.labels(self.page)
