"""A BM25 index in files that every process maps, so that workers share one copy of it."""

from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from pathlib import Path

import numpy as np
from numpy.lib.format import open_memmap

from .analysis import count_terms

_K1, _B = 0.9, 0.4  # the original's
_BATCH = 2_000_000  # postings held in memory while indexing

Postings = tuple[int, int]  # where a term's postings start and stop


class IndexWriter:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._term_ids: defaultdict[str, int] = defaultdict(count().__next__)
        self._lengths = array("i")
        self._held = array("i"), array("i"), array("i")  # term, document, count
        self._batches: list[Path] = []

    def add(self, text: str) -> None:
        """Documents are numbered from 0 as they come."""
        found = count_terms(text)
        terms, documents, counts = self._held
        terms.extend(map(self._term_ids.__getitem__, found))
        documents.extend([len(self._lengths)] * len(found))
        counts.extend(found.values())
        self._lengths.append(found.total())
        if len(terms) >= _BATCH:
            self._spill()

    def finish(self, tie_order: Sequence[int]) -> Iterator[tuple[str, int, int]]:
        """Write the postings, sorted by term and then document. Returns each term with its span.

        `tie_order` lists every document, those that win a tie first.
        """
        np.save(self._folder / "tie-ranks.npy", np.argsort(tie_order).astype(np.int32))
        self._spill()
        size = len(self._term_ids)
        frequencies = np.zeros(size, np.int64)
        for batch in self._batches:
            frequencies += np.bincount(np.load(batch)[0], minlength=size)
        stops = frequencies.cumsum()
        starts = stops - frequencies
        lengths = np.array(self._lengths)
        rarity = np.log1p((len(lengths) - frequencies + 0.5) / (frequencies + 0.5))
        damping = _K1 * (1 - _B + _B * _as_lucene_stores(lengths) / (lengths.mean() or 1))

        shape = (int(frequencies.sum()),)
        all_documents = open_memmap(self._folder / "documents.npy", "w+", np.int32, shape)
        all_weights = open_memmap(self._folder / "weights.npy", "w+", np.float32, shape)
        filled = starts.copy()
        for batch in self._batches:
            terms, documents, counts = np.load(batch)
            in_batch = np.bincount(terms, minlength=size)
            slots = (filled - (in_batch.cumsum() - in_batch))[terms] + np.arange(len(terms))
            all_documents[slots] = documents
            all_weights[slots] = rarity[terms] * counts / (counts + damping[documents])
            filled += in_batch
            batch.unlink()
        all_documents.flush()
        all_weights.flush()
        return zip(self._term_ids, starts.tolist(), stops.tolist(), strict=True)

    def _spill(self) -> None:
        postings = np.array(self._held, np.int32)
        self._batches.append(self._folder / f"batch-{len(self._batches)}.npy")
        np.save(self._batches[-1], postings[:, postings[0].argsort(kind="stable")])
        self._held = array("i"), array("i"), array("i")


class Index:
    def __init__(self, folder: Path, span_of: Callable[[str], Postings | None]) -> None:
        self._documents, self._weights, self._tie_ranks = (
            np.asarray(np.load(folder / f"{name}.npy", mmap_mode="r"))
            for name in ("documents", "weights", "tie-ranks")
        )
        self._size, self._span_of = len(self._tie_ranks), span_of

    def search(self, query: str, limit: int) -> list[int]:
        """The best documents, best first."""
        scores = np.zeros(self._size, np.float32)
        for term, repeats in count_terms(query).items():
            if span := self._span_of(term):
                weights = self._weights[slice(*span)]
                np.add.at(
                    scores, self._documents[slice(*span)], weights * repeats if repeats > 1 else weights
                )
        # The limit-th best of a sample is a floor for the limit-th best of all, and far quicker to find.
        sample = np.sort(scores[:: 1 + self._size // 20_000])
        floor = sample[-limit] if len(sample) >= limit else 0
        contenders = np.flatnonzero(scores >= floor if floor else scores > 0)
        return contenders[np.lexsort((self._tie_ranks[contenders], -scores[contenders]))[:limit]].tolist()


def _as_lucene_stores(lengths: np.ndarray) -> np.ndarray:
    """A length as Lucene rounds it to fit one byte: the part above 24 keeps its four leading bits."""
    excess = np.maximum(lengths - 24, 0)
    dropped = np.maximum(np.frexp(excess)[1] - 4, 0)
    return lengths - excess + (excess >> dropped << dropped)
