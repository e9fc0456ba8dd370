"""WebShop as a Gymnasium environment."""

from collections.abc import Container
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from ...common.errors import InputError
from ..base import StepResult, TaskEnv
from ..cache import cache_folder
from ..content import content_digest
from ..options import check_choice, check_counts
from ..splits import check_split
from . import pages
from .catalogue import TaskIds
from .files import SUFFIX_OF_CATALOGUE, ShopFiles, catalogue_in, find_files
from .generated import generated_files
from .goals import KINDS
from .indexing import FORMAT, SPLIT_RULES, open_catalogue
from .nouns import plain_nouns, spacy_nouns
from .oracle import next_action
from .reward import PurchaseGrader
from .visit import Visit

_GENERATED_PRODUCTS = 1000


class WebShopEnv(TaskEnv):
    """The shop in the folder `data`, a fetched `catalogue`, or with neither a generated one.

    A purchase's reward is the original's score, from 0 to 1. Success is a score of 1.
    """

    instructions = (
        "You are shopping. Buy a product that fits the instruction. Use `search[words]` to search, and "
        "`click[label]` to open a product by its id, choose an option or press a button. "
        "Choose the options asked for, then `click[Buy Now]`."
    )
    can_stall = False

    def __init__(
        self,
        *,
        data: str | Path | None = None,
        split: str = "train",
        max_steps: int = 15,
        catalogue: str | None = None,
        products: int | None = None,
        goals: str = "synthetic",
        split_by: str = "product",
        results_per_page: int = 10,
        style: str = "text",
        nouns: str = "plain",
        show_score: bool = False,
    ) -> None:
        super().__init__(max_steps)
        check_split(split)
        check_counts(max_steps=max_steps, results_per_page=results_per_page)
        check_choice("goals", goals, KINDS)
        check_choice("split_by", split_by, SPLIT_RULES)
        check_choice("style", style, pages.STYLES)
        check_choice("nouns", nouns, ("plain", "spacy"))
        check_choice("show_score", show_score, (False, True))
        noun_finder = spacy_nouns() if nouns == "spacy" else plain_nouns
        files = _shop_files(data, catalogue, products)
        self.catalogue = open_catalogue(files)
        self._tasks = self.task_ids = TaskIds(self.catalogue, goals, split_by, split)
        if not self.task_ids:
            requests = "items_human_ins.json" if goals == "human" else files.attributes.name
            raise InputError(
                f"{files.products} has no {goals} goal in the {split} split. Use a larger catalogue, or "
                f"check that {requests} lies beside it and holds requests for its products."
            )
        self.version = f"webshop {FORMAT}, {style} pages, {nouns} nouns"
        if data is not None or catalogue is not None:
            self.version += f", data {content_digest(filter(None, files))}"
        self._grader = _grader(tuple(self.catalogue.colours), noun_finder)
        self._kind, self._page_size, self._style, self._show_score = (
            goals,
            results_per_page,
            style,
            show_score,
        )

    def begin(self, task_id: str) -> StepResult:
        place = self._tasks.locate(task_id)
        assert place is not None  # reset() has checked it
        self._visit = Visit(self.catalogue, self.catalogue.goal(self._kind, *place), self._page_size)
        self._score = 0.0
        return self._result()

    def act(self, action: str) -> StepResult:
        visit = self._visit
        visit.act(action)
        if not visit.bought or visit.product is None:
            return self._result()
        self._score = score = self._grader.score(visit.goal, visit.product, visit.chosen.values())
        shown = self._show_score
        page = (
            pages.closing_page_with_score(visit.product, visit.chosen, score)
            if shown
            else pages.closing_page()
        )
        return StepResult(pages.render(page, self._style), admissible=(), done=True, success=score == 1)

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        text, _, over, truncated, info = super().step(action)
        return text, self._score, over, truncated, info

    def oracle(self) -> str | None:
        return None if self._visit.bought else next_action(self._visit, self._grader)

    @cached_property
    def _known_tasks(self) -> Container[str]:
        return self._tasks  # too many for a set

    def _result(self) -> StepResult:
        clicks = [f"click[{label}]" for label in self._visit.labels]
        return StepResult(pages.render(self._visit.page, self._style), clicks or None)


_grader = cache(PurchaseGrader)  # environments then share its memory of which options match


def _shop_files(data: str | Path | None, catalogue: str | None, products: int | None) -> ShopFiles:
    if data is None and catalogue is None:
        products = _GENERATED_PRODUCTS if products is None else products
        check_counts(products=products)
        return generated_files(products)
    if products is not None:
        raise InputError(
            "`products` sizes the generated shop. Leave it out when `data` or `catalogue` is set."
        )
    if catalogue is not None:
        check_choice("catalogue", catalogue, SUFFIX_OF_CATALOGUE)
    folder = cache_folder("webshop") / str(catalogue) if data is None else Path(data).expanduser()
    return find_files(folder, catalogue or catalogue_in(folder))
