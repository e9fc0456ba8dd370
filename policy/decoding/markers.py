"""Keeping outside text from spelling a control token or one of the reply's tags."""

import re
from collections import defaultdict
from collections.abc import Iterable

from ...episodes.reply import ACTION, CONF, END_ACTION, END_CONF, END_THINK, THINK

REPLY_TAGS = (THINK, END_THINK, ACTION, END_ACTION, CONF, END_CONF)
_BREAK = "\N{ZERO WIDTH SPACE}"
# Such as <|im_end|>. A server's tokenizer is unknown to us.
_USUAL_CONTROL_TOKEN = r"<(?=[|\uff5c][^<>\s]+>)"
_BROKEN = re.compile(rf"(?<=[<\[/]){_BREAK}")


class Escaper:
    """Breaks each marker in a text with a zero-width space after its first character."""

    def __init__(self, markers: Iterable[str]) -> None:
        endings: dict[str, list[str]] = defaultdict(list)
        self._single: dict[int, str] = {}  # A marker of one character can't be broken, only replaced.
        for marker in set(markers):
            if len(marker) > 1:
                endings[marker[0]].append(re.escape(marker[1:]))
            elif marker:
                self._single[ord(marker)] = "\N{REPLACEMENT CHARACTER}"
        starts = [f"{re.escape(first)}(?={'|'.join(rest)})" for first, rest in endings.items()]
        self._starts = re.compile("|".join([*starts, _USUAL_CONTROL_TOKEN]))

    def __call__(self, text: str) -> str:
        return self._starts.sub(rf"\g<0>{_BREAK}", _encodable(text).translate(self._single))


escape_tags = Escaper(REPLY_TAGS)


def unescape(text: str) -> str:
    """Mend the markers that a model has copied from escaped text, so that the environment gets its own."""
    return _BROKEN.sub("", text)


def match_admissible(written: str, admissible: Iterable[str]) -> str | None:
    """The environment's own string for an action as a model wrote it, or None if it has no such action."""
    if written in (actions := list(admissible)):
        return written
    wanted = _without_escapes(written)
    return next((action for action in actions if _without_escapes(action) == wanted), None)


def _without_escapes(text: str) -> str:
    return _encodable(text).replace(_BREAK, "").strip()


def _encodable(text: str) -> str:
    """Spell out lone surrogates, which Python gives for odd file names and which no tokenizer takes."""
    return text.encode(errors="backslashreplace").decode()
