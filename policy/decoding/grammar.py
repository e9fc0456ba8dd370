"""Writing one reply: which tokens are forced, which are constrained to a list, and which are free.

A writer is a generator. It yields a `SampleRequest` wherever the model has a choice and is sent the
`SampledToken`, so the policy can advance many replies with each forward pass, and feed a run of forced
tokens in one.
"""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import chain
from statistics import fmean

from ...episodes.reply import CONF, END_CONF, TAGS, Frame, Reply, parse_reply
from ...episodes.turns import Choice, Role
from ..settings import SamplingSettings
from .chat import Chat
from .sampling import SampledToken, SampleRequest

Writer = Generator[SampleRequest, SampledToken, None]
_TAIL = 16  # This many tokens are sure to hold a whole tag.
_FIRST_TAG = re.compile(r"[^>\]]*")  # Without its last character, which may share a token with what follows.


@dataclass
class Draft:
    """A reply as it is being written."""

    tokens: list[int] = field(default_factory=list)
    choices: list[Choice] = field(default_factory=list)
    action: str | None = None  # The environment's own string, if the action was chosen from a list.
    cut: bool = False  # A token limit ended the reasoning, the action or the whole reply.

    def add(
        self,
        draw: SampledToken,
        role: Role,
        options: tuple[int, ...] | None = None,
        values: tuple[float, ...] = (),
    ) -> None:
        logprobs = draw.logprobs if values else ()
        self.choices.append(
            Choice(len(self.tokens), role, draw.logprob, draw.entropy, options, values, logprobs)
        )
        self.tokens.append(draw.token)


class Grammar:
    def __init__(self, chat: Chat, sampling: SamplingSettings, frame: Frame = TAGS) -> None:
        self._chat, self._frame = chat, frame
        self._sampling = sampling
        self._thinking = chat.template.thinking
        self._control_tokens = frozenset(chat.tokenizer.added_tokens_decoder)
        # A reply's first text takes the template's leading space.
        self._thought_opening = chat.template.gap + self._thinking.opening
        self._action_opening = (
            frame.opening if sampling.reasoning_tokens else chat.template.gap + frame.opening
        )
        self._encode = lru_cache(maxsize=2**16)(chat.encode)
        self._action = lru_cache(maxsize=2**16)(self._encode_action)
        self.numbers = {self._encode(f"{percent:02d}"): percent / 100 for percent in range(100)}

    def write(
        self,
        draft: Draft,
        admissible: Sequence[str] | None,
        action: str | None = None,
        draw_number: bool = False,
        with_number: bool = True,
    ) -> Writer:
        """Write a reply into the draft.

        Args:
            draft: Receives the tokens and the choices.
            admissible: The actions to choose from, or None for free text.
            action: An action to write for the model, which then only states its number.
            draw_number: Sample the number, rather than take the likeliest.
            with_number: If false, the reply stops at `<conf>`, where the confidence adapter takes over.
        """
        number = self._one_of(draft, self.numbers, "number", float(draw_number)) if with_number else None
        if action is not None:
            tokens = self._chat.encode(self._chat.escape(action))
            draft.cut = len(tokens) > self._sampling.reply_tokens
            fitting = self._chat.decode(tokens[: self._sampling.reply_tokens])
            draft.tokens += chain(*self.script(fitting, admissible))
        elif self._sampling.constrained:
            yield from self._constrained_reply(draft, admissible)
        else:
            yield from self._free_reply(draft, number)
            return
        if number:
            yield from number
            draft.tokens += self._encode(END_CONF)

    def script(
        self, action: str, admissible: Sequence[str] | None
    ) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The tokens that this grammar would write for an action: empty reasoning, then all up to the number."""
        thought = ()
        if self._sampling.reasoning_tokens:
            # Without the closing's leading space, these are also tokens that the model could draw.
            thought = self._encode(self._thought_opening) + self._encode(self._thinking.closing.lstrip())
        frame = self._frame
        if not admissible:
            action = action.replace(f'"{TAGS.arguments}":', f'"{frame.arguments}":', 1)
        if self._sampling.constrained and not admissible:
            rest = f"{self._chat.escape(action)}{frame.closing}{CONF}"
            return thought, self._encode(self._action_opening) + self._encode(rest)
        return thought, self._action(action)

    def ending(self, percent: int) -> tuple[int, ...]:
        """The tokens from the number to the end of the turn."""
        return *self._encode(f"{percent:02d}"), *self._encode(END_CONF), *self._chat.ending

    def action_tokens(self, tokens: Sequence[int]) -> range:
        """The places in a reply of the tokens that spell its action."""
        span = self._parse(self._chat.decode(tokens)).action_span
        if span is None or span[0] == span[1]:
            return range(0)
        return range(self._token_at(tokens, span[0]), self._token_at(tokens, span[1] - 1) + 1)

    def closing_tokens(self, tokens: Sequence[int]) -> set[int]:
        """The places in a reply of the tags that end its reasoning and its action."""
        text = self._chat.decode(tokens)
        spans = [
            (start, start + len(tag) - 1)
            for tag in (self._thinking.end, self._frame.end)
            if (start := text.find(tag)) >= 0
        ]
        return {
            place
            for a, b in spans
            for place in range(self._token_at(tokens, a), self._token_at(tokens, b) + 1)
        }

    def _encode_action(self, action: str) -> tuple[int, ...]:
        return self._chat.encode(
            f"{self._action_opening}{self._chat.escape(action)}{self._frame.closing}{CONF}"
        )

    def _parse(self, text: str) -> Reply:
        return parse_reply(text, self._frame, self._thinking)

    def _constrained_reply(self, draft: Draft, admissible: Sequence[str] | None) -> Writer:
        """Write the reply up to its number, with every tag forced."""
        sampling = self._sampling
        if sampling.reasoning_tokens:
            opening, closing = self._thought_opening, self._thinking.closing
            yield from self._between(draft, opening, closing, "reasoning", sampling.reasoning_tokens)
        if admissible:
            actions = {self._action(action): action for action in admissible}
            start = len(draft.tokens)
            yield from self._one_of(draft, dict.fromkeys(actions, 0.0), "action", sampling.temperature)
            draft.action = actions[tuple(draft.tokens[start:])]
        else:
            closing = self._frame.end.removesuffix(CONF) + CONF
            yield from self._between(draft, self._action_opening, closing, "action", sampling.reply_tokens)

    def _one_of(
        self, draft: Draft, phrases: dict[tuple[int, ...], float], role: Role, temperature: float
    ) -> Writer:
        """Write one of the phrases, none of which begins another. The model chooses only where they part."""
        remaining, depth = list(phrases), 0
        while len(remaining) > 1:
            branches: dict[int, list[tuple[int, ...]]] = defaultdict(list)
            for phrase in remaining:
                branches[phrase[depth]].append(phrase)
            options = tuple(branches)
            if len(options) == 1:
                draft.tokens += options
            else:
                middles = (fmean(map(phrases.__getitem__, branch)) for branch in branches.values())
                values = tuple(middles) if role == "number" else ()
                draft.add((yield SampleRequest(options, temperature)), role, options, values)
            remaining, depth = branches[draft.tokens[-1]], depth + 1
        draft.tokens += remaining[0][depth:]

    def _between(self, draft: Draft, opening: str, closing: str, role: Role, limit: int) -> Writer:
        """Free text between forced tags. It ends when the model names the closing tag, stops, or runs out."""
        draft.tokens += self._encode(opening)
        start, tags = len(draft.tokens), closing.lstrip()
        name = _FIRST_TAG.findall(tags)[0]
        for _ in range(limit):
            draw = yield SampleRequest(None, self._sampling.temperature)
            recent = draft.tokens[max(start, len(draft.tokens) - _TAIL) :]
            _, named, overshoot = self._tail([*recent, draw.token]).partition(name)
            if draw.token in self._chat.stop_tokens or not tags.startswith(named + overshoot):
                # Stopping here was the model's choice, so it is trained, although the tag takes its place.
                draft.choices.append(
                    Choice(len(draft.tokens), role, draw.logprob, draw.entropy, replaced=draw.token)
                )
                break
            draft.add(draw, role)
            if named:
                break
        else:
            draft.cut = True
        draft.tokens += self._encode(self._rest_of(closing, self._tail(draft.tokens[start:])))

    def _rest_of(self, closing: str, text: str) -> str:
        """What is still to be written of the closing tags, after this free text."""
        tags = closing.lstrip()
        written = max(size for size in range(len(tags) + 1) if text.endswith(tags[:size]))
        # A control token can't be completed in pieces, so a stray "<" before one stays a part of the text.
        first = self._encode(tags)[0]
        if first in self._control_tokens and written < len(self._chat.decode([first])) - 1:
            written = 0
        if written or text.endswith(closing.removesuffix(tags)):
            return tags[written:]
        return closing

    def _free_reply(self, draft: Draft, number: Writer | None) -> Writer:
        """Write a reply in which the model has to spell the tags itself. Only its number is constrained."""
        if self._chat.template.opens_thinking:
            draft.tokens += self._encode(self._thought_opening)
        numbered = False
        for _ in range(self._sampling.reasoning_tokens + self._sampling.reply_tokens):
            draft.add((yield SampleRequest(None, self._sampling.temperature)), "tag")
            if draft.tokens[-1] in self._chat.stop_tokens:
                break
            if not numbered and self._awaits_number(draft.tokens):
                if number is None:
                    break
                numbered = True
                yield from number
        else:
            draft.cut = True
        self._assign_roles(draft)

    def _awaits_number(self, tokens: list[int]) -> bool:
        if not self._tail(tokens).endswith(CONF):
            return False
        text = self._chat.decode(tokens)
        return (
            self._parse(text).confidence is None and self._parse(f"{text}50{END_CONF}").confidence is not None
        )

    def _assign_roles(self, draft: Draft) -> None:
        """Tell reasoning and action from tags. A reply with no action is all a matter of format."""
        span = self._parse(self._chat.decode(draft.tokens)).action_span
        if span is None:
            return

        # The first token of the closing tag is the decision to end the action there.
        opening = span[0] - len(self._frame.opening.strip())
        tag, first, last = (self._token_at(draft.tokens, place) for place in (opening, *span))
        for place, choice in enumerate(draft.choices):
            if choice.role == "tag" and (choice.index < tag or first <= choice.index <= last):
                draft.choices[place] = replace(choice, role="reasoning" if choice.index < tag else "action")

    def _token_at(self, tokens: Sequence[int], character: int) -> int:
        ends = range(1, len(tokens) + 1)
        return bisect_right(ends, character, key=lambda end: len(self._chat.decode(tokens[:end])))

    def _tail(self, tokens: list[int]) -> str:
        return self._chat.decode(tokens[-_TAIL:])
