"""The way to a goal's own product from any page."""

from . import pages
from .visit import Visit


def next_action(visit: Visit, options: dict[str, str]) -> str | None:
    """One step towards buying it with `options`. None if no search of ours finds it."""
    wanted = visit.goal.product
    if visit.product is not None and visit.product.asin == wanted.asin:
        missing = (value for name, value in options.items() if visit.chosen.get(name) != value)
        return f"click[{pages.PREVIOUS if visit.tab else next(missing, pages.BUY)}]"

    row = visit.catalogue.row_of(wanted.asin)

    def page_among(hits: tuple[int, ...]) -> int | None:
        return hits.index(row) // visit.page_size + 1 if row in hits else None

    number = page_among(visit.hits or ())
    if number is None:
        # A player does not know the title, so words from the request win a tie.
        texts = (_keywords(visit.goal.text), visit.goal.text, wanted.title)
        queries = [" ".join(text.lower().split()) for text in texts]
        found = {query: page for query in queries if (page := page_among(visit.catalogue.search(query)))}
        if not found:
            return None
        return (
            f"search[{min(found, key=found.__getitem__)}]" if visit.hits is None else f"click[{pages.BACK}]"
        )
    if visit.product is not None or number < visit.page_number:
        return f"click[{pages.PREVIOUS}]"
    return f"click[{pages.NEXT if number > visit.page_number else wanted.asin}]"


def _keywords(request: str) -> str:
    return request.removeprefix("Find me ").partition(", and price lower than")[0]
