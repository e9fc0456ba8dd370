"""The nouns of a title, by which the reward tells whether a product is of the right kind."""

import re
from collections.abc import Callable, Sequence
from functools import cache, lru_cache

from ...common.errors import InputError

NounFinder = Callable[[str], Sequence[str]]

_FUNCTION_WORDS = (
    "a all an and any are as at be but by each for from in into is it its more most no not of off on onto "
    "or our out over per than that the this to under up when with within without you your"
)
_NEVER_NOUNS = frozenset(_FUNCTION_WORDS.split())


def plain_nouns(title: str) -> list[str]:
    """Titles are written in capitals, and a tagger takes nearly all of their words for proper nouns."""
    words = re.findall(r"(?<!\w)(?<!\w['\u2019])[^\W\d]\w+", title.lower())
    return [word for word in words if word not in _NEVER_NOUNS]


@cache
def spacy_nouns() -> NounFinder:
    try:
        import spacy

        tagger = spacy.load("en_core_web_sm", exclude=["parser", "ner", "lemmatizer"])
    except (ImportError, OSError) as error:
        raise InputError(
            'nouns = "spacy" needs its model. Run `python -m spacy download en_core_web_sm`.'
        ) from error

    @lru_cache(maxsize=4096)
    def nouns(title: str) -> list[str]:
        return [token.text.lower() for token in tagger(title) if token.pos_ in ("NOUN", "PROPN")]

    return nouns
