"""The way to a purchase that scores 1, from any page."""

from . import pages
from .goals import winning_options
from .records import Product, ShopGoal
from .reward import PurchaseGrader
from .visit import Visit


def next_action(visit: Visit, grader: PurchaseGrader) -> str | None:
    """Buy a product in sight that wins, or else head for the goal's own. None if there is no such way."""
    goal = visit.goal
    if visit.product is None:
        if winner := next(
            (each for each in visit.shown() if _way_to_win(goal, each, grader) is not None), None
        ):
            return f"click[{winner.asin}]"
    elif (options := _way_to_win(goal, visit.product, grader)) is not None:
        missing = (value for name, value in options.items() if visit.chosen.get(name) != value)
        return f"click[{pages.PREVIOUS if visit.tab else next(missing, pages.BUY)}]"
    if _way_to_win(goal, goal.product, grader) is None:
        return None
    if number := _page_of_own_product(visit, visit.hits or ()):
        return (
            f"click[{pages.NEXT if visit.product is None and number > visit.page_number else pages.PREVIOUS}]"
        )
    query = _best_query(visit, grader)
    return query and (f"search[{query}]" if visit.hits is None else f"click[{pages.BACK}]")


def _way_to_win(goal: ShopGoal, product: Product, grader: PurchaseGrader) -> dict[str, str] | None:
    options = winning_options(goal._replace(product=product), grader)
    return options if options is not None and grader.score(goal, product, options.values()) == 1 else None


def _best_query(visit: Visit, grader: PurchaseGrader) -> str | None:
    """A player does not know the product's title, so the request's own words come first."""
    goal, shop = visit.goal, visit.catalogue
    keywords = goal.text.removeprefix("Find me ").partition(", and price lower than")[0]
    pages_needed: dict[str, int] = {}
    for query in filter(None, (" ".join(text.lower().split()) for text in (keywords, goal.product.title))):
        hits = shop.search(query)
        if any(_way_to_win(goal, shop.product(row), grader) is not None for row in hits[: visit.page_size]):
            return query
        if number := _page_of_own_product(visit, hits):
            pages_needed[query] = number
    return min(pages_needed, key=pages_needed.__getitem__, default=None)


def _page_of_own_product(visit: Visit, hits: tuple[int, ...]) -> int | None:
    row = visit.catalogue.row_of(visit.goal.product.asin)
    return hits.index(row) // visit.page_size + 1 if row in hits else None
