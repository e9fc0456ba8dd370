"""The original's pages as its text modes show them."""

import json
from collections.abc import Collection, Iterable, Sequence
from typing import Literal, NamedTuple

from .records import Product

BACK, PREVIOUS, NEXT, BUY = "Back to Search", "< Prev", "Next >", "Buy Now"
TABS = ("Description", "Features", "Reviews")
STYLES = ("text", "text_rich")
_NOT_OPTIONS = frozenset(label.lower() for label in (BACK, PREVIOUS, BUY, *TABS, "search", ""))


class Piece(NamedTuple):
    text: str
    role: Literal["text", "button", "option", "link"] = "text"
    marked: bool = False  # a chosen option or a visited product


Page = list[Piece]


def option_names(product: Product) -> dict[str, str]:
    """The option that a click on each value sets. A value listed under two names goes to the later."""
    return {
        value: name for name, values in product.options.items() for value in values if _can_be_chosen(value)
    }


def start_page(goal: str) -> Page:
    return [*_texts("WebShop", "Instruction: ", goal), Piece("Search", "button")]


def results_page(
    goal: str, number: int, total: int, shown: Iterable[Product], visited: Collection[str]
) -> Page:
    page = [*_heading(goal), Piece(f"Page {number} (Total results: {total})")]
    page += _buttons(PREVIOUS, NEXT) if number > 1 else _buttons(NEXT)
    for product in shown:
        page += [
            Piece(product.asin, "link", product.asin in visited),
            *_texts(product.title, product.price_tag),
        ]
    return page


def product_page(goal: str, product: Product, chosen: Collection[str]) -> Page:
    page = [*_heading(goal), *_buttons(PREVIOUS)]
    for name, values in product.options.items():
        page += [*_texts(name), *(Piece(value, "option", value in chosen) for value in values if value)]
    return [
        *page,
        *_texts(product.title, f"Price: {product.price_tag}", "Rating: N.A."),
        *_buttons(*TABS, BUY),
    ]


def tab_page(goal: str, product: Product, tab: str) -> Page:
    contents = {"Description": [product.description], "Features": [f" {each}" for each in product.bullets]}
    return [*_heading(goal), *_buttons(PREVIOUS), *_texts(*contents.get(tab, ()))]


def closing_page() -> Page:
    return _texts("Thank you for shopping with us!")


def closing_page_with_score(product: Product, chosen: dict[str, str], score: float) -> Page:
    """The original's closing page, with its empty fields and its spelling."""
    options = json.dumps(chosen, sort_keys=True)
    return closing_page() + _texts(
        *("Your code: ", "None", " (Paste it in your MTurk interface.)"),
        *("Purchased", "asin", product.asin, "options", options),
        *("attrs", "None", "category", "None", "query", "None", "product category", "None"),
        *("Target", "asin", "options", "attrs", "price upper", "instuction text"),
        *("category", "product category", "query", "Goal ", "None"),
        *("Reward", "Your score (min 0.0, max 1.0)", str(score), "Reward Details ", "None"),
    )


def labels(page: Page) -> list[str]:
    """What a click can name, in the original's order."""
    controls = [piece.text for piece in page if piece.role in ("button", "link")]
    options = [piece.text for piece in page if piece.role == "option" and _can_be_chosen(piece.text)]
    return list(dict.fromkeys(controls + options))


def render(page: Page, style: str) -> str:
    if style == "text":
        return " [SEP] ".join(piece.text.strip() for piece in page)
    notices = [f"You have clicked {text}." for text, role, marked in page if marked and role == "option"]
    return "".join(f"{line}\n" for line in [*reversed(notices), *map(_rich_line, page)])


def _can_be_chosen(value: str) -> bool:
    """Whether a click can select this value. A button of the same name wins, and an action is one line."""
    return value not in _NOT_OPTIONS and "\n" not in value


def _rich_line(piece: Piece) -> str:
    if piece.role == "text":
        return piece.text
    lead = {"button": "", "option": "  ", "link": "\n"}[piece.role]
    tag = "clicked button" if piece.marked else "button"
    return f"{lead}[{tag}] {piece.text} [{tag}_]"


def _heading(goal: str) -> Page:
    return [*_texts("Instruction:", goal), *_buttons(BACK)]


def _texts(*texts: str) -> Page:
    return [Piece(text) for text in texts if text]


def _buttons(*texts: str) -> Sequence[Piece]:
    return [Piece(text, "button") for text in texts]
