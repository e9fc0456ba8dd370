"""Turning text into search terms, as Lucene's English analyser does."""

from collections import Counter
from functools import lru_cache
from itertools import chain

import regex
from Stemmer import Stemmer

from .records import Product

_STOP_LIST = (
    "a an and are as at be but by for if in into is it no not of on or such that the their then there "
    "these they this to was will with"
)
_STOP_WORDS = frozenset(_STOP_LIST.split())


def _kinds(*word_break_kinds: str) -> str:
    return "[" + "".join(rf"\p{{WB={kind}}}" for kind in word_break_kinds) + "]"


# Unicode's word boundaries (UAX 29). Every token counts, since a document's length weighs on its rank.
_MODIFIERS = _kinds("Extend", "Format", "ZWJ") + "*"
_LETTER, _DIGIT, _JOINER = _kinds("ALetter", "Hebrew_Letter"), _kinds("Numeric"), _kinds("ExtendNumLet")
_LETTERS = rf"{_LETTER}{_MODIFIERS}(?:{_kinds('MidLetter', 'MidNumLet', 'Single_Quote')}(?={_LETTER}))?"
_DIGITS = rf"{_DIGIT}{_MODIFIERS}(?:{_kinds('MidNum', 'MidNumLet', 'Single_Quote')}(?={_DIGIT}))?"
# The ranges are stars, hearts and the like, which were pictographs in the Unicode version that Lucene uses.
_PICTURE = (
    r"[\p{Extended_Pictographic}"
    r"\u2600-\u2605\u2607-\u2612\u2614-\u2685\u2690-\u2705\u2708-\u2712\u2763-\u2767]"
)
_WORD = regex.compile(
    rf"(?<!{_JOINER}){_JOINER}*+(?:{_LETTERS}|{_DIGITS})(?:{_LETTERS}|{_DIGITS}|{_JOINER})*+"
    rf"|{_kinds('Katakana')}+|\p{{Line_Break=Complex_Context}}+|[\p{{Han}}\p{{Hiragana}}]"
    rf"|{_PICTURE}{_MODIFIERS}(?:(?<=\u200d){_PICTURE}{_MODIFIERS})*|{_kinds('Regional_Indicator')}{{2}}"
)
_POSSESSIVE = regex.compile(r"['\u2019]s$")
_SYLLABLE = regex.compile(r"[aeiouy][^aeiou]")
_LONGEST_WORD = 255
_stemmer = Stemmer("porter", 0)


def count_terms(text: str) -> Counter[str]:
    return Counter(chain.from_iterable(map(_terms, text.lower().split())))


def searchable_text(product: Product) -> str:
    options = ", and ".join(f"{name}: {', '.join(values)}" for name, values in product.options.items())
    return " ".join([product.title, product.description, *product.bullets[:1], options])


@lru_cache(maxsize=2**18)
def _terms(chunk: str) -> tuple[str, ...]:
    words = (_POSSESSIVE.sub("", word[:_LONGEST_WORD]) for word in _WORD.findall(chunk))
    return tuple(_stem(word) for word in words if word not in _STOP_WORDS)


def _stem(word: str) -> str:
    """Porter's algorithm as he later amended it: short words stay, and two more endings go."""
    if len(word) <= 2:
        return word
    stem = _stemmer.stemWord(word)
    if stem.endswith("bli") and _SYLLABLE.search(stem[:-3]):
        return _stemmer.stemWord(stem[:-1] + "e")
    return stem[:-1] if stem.endswith("logi") and _SYLLABLE.search(stem[:-4]) else stem
