"""Question answering with a search tool, as a Gymnasium environment."""

from pathlib import Path

from ...common.digests import short_digest
from ...common.errors import InputError
from ..content import content_digest
from ..options import check_counts
from ..questions import is_corpus
from ..quiz import QuizEnv, check_share
from ..rows import read_rows
from .answers import matches, mentions
from .corpus import Corpus
from .service import open_service

_NEAR_MISSES = 20  # how much further down the ranking noise is drawn from


class SearchEnv(QuizEnv):
    """Searches a `service`, a `corpus`, or with neither the passages that come with the questions.

    With the chance `noise`, a result gives way to one from further down that doesn't hold the answer.
    """

    instructions = "Answer the question in as few words as you can, with the action `answer: words`."
    verb, offer = "search", "You may first use `search: query`."

    def __init__(
        self,
        *,
        data: str | Path | None = None,
        split: str = "train",
        max_steps: int = 4,
        tool: bool | float = True,
        noise: float = 0.0,
        results: int = 3,
        passage_chars: int = 600,
        corpus: str | Path | None = None,
        service: str | None = None,
    ) -> None:
        super().__init__(data, split, max_steps, tool)
        check_share("noise", noise)
        check_counts(results=results, passage_chars=passage_chars)
        if corpus and service:
            raise InputError("`corpus` and `service` are both set, and only one can be searched. Unset one.")
        self.can_stall = bool(tool and service)
        self._noise, self._results = noise, results
        self.version = f"search {self.version}"
        if not tool:
            return
        if service:
            self._search, source = open_service(service, passage_chars), service
        else:
            local, source = self._open_corpus(corpus, passage_chars)
            self._search = local.search
        self.version += f" noise={noise:g} results={results}x{passage_chars} from={source}"

    def use_tool(self, text: str) -> str:
        found = self._search(text.strip(), self._results + _NEAR_MISSES * bool(self._noise))
        misses = [each for each in found[self._results :] if not mentions(each, self.question.answers)]
        self.np_random.shuffle(misses)
        shown = []
        for passage in found[: self._results]:
            if self.np_random.random() >= self._noise:
                shown.append(passage)
            elif misses:
                shown.append(misses.pop())
        return "\n".join(f"[{rank}] {each}" for rank, each in enumerate(shown, start=1)) or "Nothing found."

    def is_right(self, answer: str) -> bool:
        return matches(answer, self.question.answers)

    def oracle_call(self) -> str:
        return self.question.text

    def _open_corpus(self, corpus: str | Path | None, length: int) -> tuple[Corpus, str]:
        """The corpus, and what identifies it in the environment's version."""
        beside = filter(is_corpus, sorted(self.data.glob("*")))
        path = Path(corpus).expanduser() if corpus else next(beside, None)
        if path is None:
            documents = sorted({(each.title, each.passage) for each in self.all_questions})
            return Corpus(self.data, short_digest(ascii(documents)), documents, length), "questions"
        if not path.is_file():
            raise InputError(f"{path}: no such file. Set `corpus` to a file of passages.")
        rows = ((row.text("title"), row.need("passage")) for row in read_rows(path))
        digest = content_digest([path])
        return Corpus(path, digest, rows, length), f"corpus, data {digest}"
