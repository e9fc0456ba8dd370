"""A BM25 index of passages, made once and kept in files that every worker maps."""

import re
import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import bm25s
import numpy as np

from ...common.atomic import made_once
from ...common.digests import short_digest
from ...common.errors import InputError
from ..cache import cache_folder
from ..webshop.analysis import count_terms

_FORMAT = 1
_SENTENCE_END = re.compile(r"(?<=[.!?]) |(?<=\N{IDEOGRAPHIC FULL STOP})")

Document = tuple[str, str]  # title and text


class Corpus:
    """`documents` is read only if no index is kept under `identity`, which must change when they do."""

    def __init__(self, source: Path, identity: object, documents: Iterable[Document], length: int) -> None:
        folder = cache_folder("search") / short_digest(ascii((_FORMAT, bm25s.__version__, identity, length)))
        made_once(folder, lambda draft: _index(source, documents, length, draft))
        self._index: Any = bm25s.BM25.load(folder, load_corpus=True, mmap=True, show_progress=False)

    def search(self, query: str, count: int) -> list[str]:
        """The best passages that share a word with the query, best first."""
        scores = self._index.get_scores_from_ids(self._index.get_tokens_ids(_terms(query)))
        found = np.flatnonzero(scores)
        best = found[np.argsort(-scores[found], kind="stable")[:count]]
        return [self._index.corpus[place]["text"] for place in best.tolist()]


def passages(text: str, length: int) -> Iterator[str]:
    """Pieces of at most `length` characters, cut between sentences where those are short enough."""
    passage = ""
    for sentence in _SENTENCE_END.split(" ".join(text.split())):
        for part in textwrap.wrap(sentence, length, break_on_hyphens=False):
            if passage and len(passage) + 1 + len(part) > length:
                yield passage
                passage = ""
            passage = f"{passage} {part}".lstrip()
    if passage:
        yield passage


def _index(source: Path, documents: Iterable[Document], length: int, folder: Path) -> None:
    texts = [
        f"{title.replace('_', ' ')}: {passage}" if title else passage
        for title, text in dict.fromkeys(documents)
        for passage in passages(text, length)
    ]
    terms = list(map(_terms, texts))
    if not any(terms):
        raise InputError(
            f"{source} has no passages to search. Give each question a `context`, set `corpus` to a file "
            "of passages, set `service` to your own search, or set `tool` to false."
        )
    index = bm25s.BM25()
    index.index(terms, show_progress=False)
    index.save(folder, corpus=texts, show_progress=False)


def _terms(text: str) -> list[str]:
    return list(count_terms(text).elements())
