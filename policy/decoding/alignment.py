"""Which of a reply's tokens spell each field of its call."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Mapping, Sequence

from ...episodes.reply import THINK_TAGS, Frame, Thinking, parse_reply

# From an action to the span of characters of each of its fields.
FindFields = Callable[[str], Mapping[str, tuple[int, int]]]


def field_tokens(
    prefixes: Sequence[str], frame: Frame, find: FindFields, thinking: Thinking = THINK_TAGS
) -> dict[str, range]:
    """`prefixes[n]` is the text of the first n tokens, from none to all.

    A token may hold only some bytes of a character. The text is then no prefix of the whole, and no field
    begins or ends there.
    """
    text = prefixes[-1]
    span = parse_reply(text, frame, thinking).action_span
    if span is None:
        return {}
    cuts = [count for count, prefix in enumerate(prefixes) if text.startswith(prefix)]
    places = [len(prefixes[count]) - span[0] for count in cuts]
    return {
        name: range(cuts[bisect_right(places, start) - 1], cuts[bisect_left(places, end)])
        for name, (start, end) in find(text[span[0] : span[1]]).items()
    }
