"""Comparing short answers much as SQuAD does: without case, accents, punctuation or articles."""

import unicodedata
from collections.abc import Iterable

import regex

from ..numerals import with_plain_numbers

# SQuAD's own rule would take 2.5 for 25, -5 for 5, 10-15 for 1015, and C++ for C.
_MEANINGFUL = r"(?<=\d)[-.:/]\d|(?<=\d),\d|(?<!\w)[-.]\d|(?<=\p{L}\+?)[+#]\+?(?!\w)"
_PUNCTUATION = regex.compile(rf"(?!{_MEANINGFUL})[[:punct:]\p{{Sc}}]")
_DASHES = regex.compile(r"[\p{Pd}\N{MINUS SIGN}]")
_LATIN_ACCENTS = regex.compile(r"(?<=\p{Latin})\p{Mn}+")
_THOUSANDS_COMMA = regex.compile(r"(?<=\d),(?=\d{3}(?!\d))")
_EMPTY_DECIMALS = regex.compile(r"(?<=(?<![\d.])\d+)\.00?(?!\.?\d)")  # pandas writes the year 1969 as 1969.0.
_LIST_OF_NUMBERS = regex.compile(r"\[(?:\s*(-?\d+(?:\.\d+)?)(?:,|\s+|(?=\])))+\]")
_ARTICLES = regex.compile(r"\b(a|an|the)\b")


def matches(answer: str, accepted: Iterable[str]) -> bool:
    """Whether the answer is one of those accepted. A hyphen may be written as a space, or left out."""
    return any(_forms(answer) & _forms(each) for each in _unlisted(accepted))


def mentions(passage: str, accepted: Iterable[str]) -> bool:
    """Whether the passage holds one of the accepted answers."""
    passage = _normalised(passage)
    return any(_normalised(answer) in passage for answer in _unlisted(accepted))


def _unlisted(accepted: Iterable[str]) -> Iterable[str]:
    """A table's cell may hold a list of numbers, each of which is accepted."""
    for answer in accepted:
        yield answer
        if listed := _LIST_OF_NUMBERS.fullmatch(answer):
            yield from listed.captures(1)


def _forms(text: str) -> set[str]:
    return {_normalised(text), _normalised(text, for_punctuation=" ")}


def _normalised(text: str, for_punctuation: str = "") -> str:
    text = _LATIN_ACCENTS.sub("", unicodedata.normalize("NFKD", text)).casefold()
    text = with_plain_numbers(_DASHES.sub("-", text).strip().removesuffix(".") or text)
    text = _EMPTY_DECIMALS.sub("", _THOUSANDS_COMMA.sub("", text))
    bare = _PUNCTUATION.sub(for_punctuation, text)
    # An answer such as "A" or "%" would otherwise be empty, and equal to every other such answer.
    return " ".join(_ARTICLES.sub(" ", bare).split() or bare.split() or text.split())
