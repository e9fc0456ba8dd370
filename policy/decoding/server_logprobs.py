"""What a server's logprobs say about a reply: its signals, and the number that was likeliest."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

from ...episodes.records import Step
from ...episodes.reply import CONF, Frame, parse_reply
from ...episodes.signals import Signals
from .alignment import FindFields, field_tokens


def read_signals(tokens: Sequence[Any], step: Step, frame: Frame, find: FindFields) -> Signals | None:
    """The logprobs of the reasoning and the action. Entropies are over the alternatives that the server lists.

    If one of those tokens has no logprob, there are no signals: a mean over the rest could flatter the reply.
    """
    span = parse_reply("".join(token.token for token in tokens), frame).action_span
    if span is None:
        return None
    reasoning_end = span[0] - len(frame.opening.strip())
    kept, in_action = [], []
    for token, end in zip(tokens, accumulate(len(token.token) for token in tokens), strict=True):
        overlaps_action = end > span[0] and end - len(token.token) < span[1]
        if end <= reasoning_end or overlaps_action:
            kept.append(token)
            in_action.append(overlaps_action)
    if any(token.logprob is None for token in kept):
        return None
    signals = Signals(
        logprobs=tuple(token.logprob for token in kept),
        entropies=tuple(-sum(math.exp(a.logprob) * a.logprob for a in _alternatives(t)) for t in kept),
        in_action=tuple(in_action),
        action=step.action,
        stated=step.confidence,
    )
    if written := find(step.action):
        fields = _fields(tokens, frame, find)
        if fields.keys() == written.keys():  # Otherwise the tokens spell another reply.
            return replace(signals, fields=fields)
    return signals


def _fields(tokens: Sequence[Any], frame: Frame, find: FindFields) -> dict[str, Signals]:
    """By bytes, since a token that holds part of a character has no text of its own."""
    pieces = (bytes(token.bytes) if token.bytes else token.token.encode() for token in tokens)
    prefixes = [prefix.decode(errors="replace") for prefix in accumulate(pieces, initial=b"")]
    return {
        name: Signals(
            logprobs=tuple(tokens[place].logprob for place in places), in_action=(True,) * len(places)
        )
        for name, places in field_tokens(prefixes, frame, find).items()
    }


def read_likeliest_number(tokens: Sequence[Any], step: Step, frame: Frame) -> float | None:
    """A server draws the number like any other token, but its logprobs show which one was likeliest."""
    text = "".join(token.token for token in tokens)
    parsed = parse_reply(text, frame)
    if parsed.confidence != step.confidence:
        return None  # The tokens hold reasoning that the reply leaves out, with a draft of the number.
    start = text.find(CONF, parsed.action_span[1] if parsed.action_span else 0) + len(CONF)
    starts = [0, *accumulate(len(token.token) for token in tokens)]
    if start not in starts[:-2]:
        return None
    first, second, *rest = tokens[starts.index(start) :]
    best = _likeliest_digits(first)
    if best is None:
        return None
    if not (len(first.token) == 1 and second.token.isdecimal()):  # A number is one token.
        if best == first.token:
            return step.confidence
        return int(best) / 100 if len(best) > 1 and int(best) <= 100 else None
    if len(best) > 1 or (rest and rest[0].token.isdecimal() and best == first.token):
        return None if len(best) > 1 else step.confidence  # A third digit, as in 100, stands as written.
    if best != first.token:
        return int(best) / 10 + 0.045  # Nothing says what would have followed, so take the middle.
    return int(best + (_likeliest_digits(second) or second.token)[0]) / 100


def _likeliest_digits(token: Any) -> str | None:
    numbers = [other for other in _alternatives(token) if other.token.isdecimal()]
    return max(numbers, key=lambda other: other.logprob).token if numbers else None


def _alternatives(token: Any) -> list[Any]:
    return [other for other in token.top_logprobs or () if other.logprob is not None]
