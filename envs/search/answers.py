"""Comparing short answers much as SQuAD does: without case, punctuation or articles."""

import unicodedata
from collections.abc import Iterable

import regex

# SQuAD's own rule would take 2.5 for 25, and -5 for 5.
_PUNCTUATION = regex.compile(r"(?!(?<=\d)[.:/]\d|(?<!\w)-\d)[[:punct:]]")
_ARTICLES = regex.compile(r"\b(a|an|the)\b")


def matches(answer: str, accepted: Iterable[str]) -> bool:
    return _normalised(answer) in map(_normalised, accepted)


def mentions(passage: str, accepted: Iterable[str]) -> bool:
    passage = _normalised(passage)
    return any(_normalised(answer) in passage for answer in accepted)


def _normalised(text: str) -> str:
    text = unicodedata.normalize("NFKC", text).casefold()
    bare = _PUNCTUATION.sub("", text)
    # An answer such as "A" or "%" would otherwise be empty, and equal to every other such answer.
    return " ".join(_ARTICLES.sub(" ", bare).split() or bare.split() or text.split())
