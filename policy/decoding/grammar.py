"""Writing one reply: which tokens are forced, which are held to a list, and which are free.

A writer is a generator. It yields a `Question` wherever the model has a choice and is sent the `Draw`,
so the policy can advance many replies with each forward pass, and feed a run of forced tokens in one.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import chain
from statistics import fmean

from ...episodes.reply import CONF, END_CONF, END_THINK, TAGS, THINK, Frame, Reply, parse_reply
from ...episodes.turns import Choice, Role
from ..settings import SamplingSettings
from .chat import Chat
from .sampling import SampledToken, SampleRequest

Writer = Generator[SampleRequest, SampledToken, None]
_TAIL = 16  # tokens that are sure to hold a whole tag


@dataclass
class Draft:
    tokens: list[int] = field(default_factory=list)
    choices: list[Choice] = field(default_factory=list)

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
        self._encode = lru_cache(maxsize=2**16)(chat.encode)
        self.numbers = {self._encode(f"{percent:02d}"): percent / 100 for percent in range(100)}

    def write(
        self,
        draft: Draft,
        admissible: Sequence[str] | None,
        action: str | None = None,
        draw_number: bool = False,
        with_number: bool = True,
    ) -> Writer:
        """Without `with_number`, the reply stops at `<conf>`, where the confidence adapter takes over."""
        number = self._one_of(draft, self.numbers, "number", float(draw_number)) if with_number else None
        if action is not None:
            fitting = self._chat.decode(
                self._chat.encode(self._chat.defuse(action))[: self._sampling.reply_tokens]
            )
            draft.tokens += chain(*self.script(fitting, admissible))
        elif self._sampling.constrained:
            yield from self._held_reply(draft, admissible)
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
        thought = (
            self._encode(THINK) + self._encode(f"{END_THINK}\n") if self._sampling.reasoning_tokens else ()
        )
        frame = self._frame
        action = action.replace(f'"{TAGS.arguments}":', f'"{frame.arguments}":', 1)
        if self._sampling.constrained and not admissible:
            return thought, self._encode(frame.opening) + self._encode(f"{action}{frame.closing}{CONF}")
        return thought, self._action(action)

    def ending(self, percent: int) -> tuple[int, ...]:
        return *self._encode(f"{percent:02d}"), *self._encode(END_CONF), self._chat.end_token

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
            for tag in (END_THINK, self._frame.end)
            if (start := text.find(tag)) >= 0
        ]
        return {
            place
            for a, b in spans
            for place in range(self._token_at(tokens, a), self._token_at(tokens, b) + 1)
        }

    def _action(self, action: str) -> tuple[int, ...]:
        return self._encode(f"{self._frame.opening}{action}{self._frame.closing}{CONF}")

    def _parse(self, text: str) -> Reply:
        return parse_reply(text, self._frame)

    def _held_reply(self, draft: Draft, admissible: Sequence[str] | None) -> Writer:
        """Up to the number."""
        sampling = self._sampling
        if sampling.reasoning_tokens:
            yield from self._between(draft, THINK, f"{END_THINK}\n", "reasoning", sampling.reasoning_tokens)
        if admissible:
            actions = {self._action(action): 0.0 for action in admissible}
            yield from self._one_of(draft, actions, "action", sampling.temperature)
        else:
            closing = self._frame.end.removesuffix(CONF) + CONF
            yield from self._between(draft, self._frame.opening, closing, "action", sampling.reply_tokens)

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
        name = closing[: closing.index(">")]
        for _ in range(limit):
            draw = yield SampleRequest(None, self._sampling.temperature)
            _, named, overshoot = self._tail([*draft.tokens[-_TAIL:], draw.token]).partition(name)
            if draw.token in self._chat.stop_tokens or not closing.startswith(named + overshoot):
                break
            draft.add(draw, role)
            if named:
                break
        tail = self._tail(draft.tokens)
        written = max(size for size in range(len(closing) + 1) if tail.endswith(closing[:size]))
        draft.tokens += self._encode(closing[written:])

    def _free_reply(self, draft: Draft, number: Writer | None) -> Writer:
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
