"""Writing one reply: which tokens are forced, which are held to a list, and which are free.

A writer is a generator. It yields a `Question` wherever the model has a choice and is sent the `Draw`,
so the policy can advance many replies with each forward pass, and feed a run of forced tokens in one.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from statistics import fmean

from ..episodes.reply import ACTION, CONF, END_ACTION, END_CONF, END_THINK, THINK, parse_reply
from ..episodes.turns import Choice, Role
from .chat import Chat
from .sampling import Draw, Question
from .settings import SamplingSettings

Writer = Generator[Question, Draw, None]
_TAIL = 16  # tokens that are sure to hold a whole tag


@dataclass
class Draft:
    tokens: list[int] = field(default_factory=list)
    choices: list[Choice] = field(default_factory=list)

    def add(
        self, draw: Draw, role: Role, options: tuple[int, ...] | None = None, values: tuple[float, ...] = ()
    ) -> None:
        self.choices.append(Choice(len(self.tokens), role, draw.logprob, draw.entropy, options, values))
        self.tokens.append(draw.token)


class Grammar:
    def __init__(self, chat: Chat, sampling: SamplingSettings) -> None:
        self._chat = chat
        self._sampling = sampling
        self._encode = lru_cache(maxsize=2**16)(chat.encode)
        self._numbers = {self._encode(f"{percent:02d}"): percent / 100 for percent in range(100)}

    def write(self, draft: Draft, admissible: Sequence[str] | None, draw_number: bool = False) -> Writer:
        if not self._sampling.constrained:
            yield from self._free_reply(draft, draw_number)
            return
        if self._sampling.reasoning_tokens:
            yield from self._between(
                draft, THINK, f"{END_THINK}\n", "reasoning", self._sampling.reasoning_tokens
            )
        if admissible:
            yield from self._one_of(draft, {self._action(action): 0.0 for action in admissible}, "action")
        else:
            yield from self._between(draft, ACTION, END_ACTION + CONF, "action", self._sampling.reply_tokens)
        yield from self._one_of(draft, self._numbers, "number", greedy=not draw_number)
        draft.tokens += self._encode(END_CONF)

    def demonstration(self, action: str, percent: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """A reply to imitate, as its empty reasoning (not to be learnt) and the rest."""
        reasoning = (
            self._encode(THINK) + self._encode(f"{END_THINK}\n") if self._sampling.reasoning_tokens else ()
        )
        closing = (*self._encode(f"{percent:02d}"), *self._encode(END_CONF), self._chat.end_token)
        return reasoning, self._action(action) + closing

    def _action(self, action: str) -> tuple[int, ...]:
        return self._encode(f"{ACTION}{action}{END_ACTION}{CONF}")

    def _one_of(
        self, draft: Draft, phrases: dict[tuple[int, ...], float], role: Role, greedy: bool = False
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
            elif role == "number":
                draw = yield Question(options, temperature=0.0 if greedy else 1.0)
                middles = tuple(fmean(map(phrases.__getitem__, branch)) for branch in branches.values())
                draft.add(draw, role, options, middles)
            else:
                draft.add((yield Question(options, self._sampling.temperature)), role, options)
            remaining, depth = branches[draft.tokens[-1]], depth + 1
        draft.tokens += remaining[0][depth:]

    def _between(self, draft: Draft, opening: str, closing: str, role: Role, limit: int) -> Writer:
        """Free text between forced tags. It ends when the model names the closing tag, stops, or runs out."""
        draft.tokens += self._encode(opening)
        name = closing[: closing.index(">")]
        for _ in range(limit):
            draw = yield Question(None, self._sampling.temperature)
            _, named, overshoot = self._tail([*draft.tokens[-_TAIL:], draw.token]).partition(name)
            if draw.token in self._chat.stop_tokens or not closing.startswith(named + overshoot):
                break
            draft.add(draw, role)
            if named:
                break
        tail = self._tail(draft.tokens)
        written = max(size for size in range(len(closing) + 1) if tail.endswith(closing[:size]))
        draft.tokens += self._encode(closing[written:])

    def _free_reply(self, draft: Draft, draw_number: bool) -> Writer:
        numbered = False
        for _ in range(self._sampling.reasoning_tokens + self._sampling.reply_tokens):
            draft.add((yield Question(None, self._sampling.temperature)), "tag")
            if draft.tokens[-1] in self._chat.stop_tokens:
                break
            if not numbered and self._awaits_number(draft.tokens):
                numbered = True
                yield from self._one_of(draft, self._numbers, "number", greedy=not draw_number)
        self._assign_roles(draft)

    def _awaits_number(self, tokens: list[int]) -> bool:
        if not self._tail(tokens).endswith(CONF):
            return False
        text = self._chat.decode(tokens)
        return (
            parse_reply(text).confidence is None and parse_reply(f"{text}50{END_CONF}").confidence is not None
        )

    def _assign_roles(self, draft: Draft) -> None:
        """Tell reasoning and action from tags. A reply with no action is all a matter of format."""
        span = parse_reply(self._chat.decode(draft.tokens)).action_span
        if span is None:
            return

        def token_at(character: int) -> int:
            ends = range(1, len(draft.tokens) + 1)
            return bisect_right(ends, character, key=lambda end: len(self._chat.decode(draft.tokens[:end])))

        # The first token of the closing tag is the decision to end the action there.
        tag, first, last = token_at(span[0] - len(ACTION)), token_at(span[0]), token_at(span[1])
        for place, choice in enumerate(draft.choices):
            if choice.role == "tag" and (choice.index < tag or first <= choice.index <= last):
                draft.choices[place] = replace(choice, role="reasoning" if choice.index < tag else "action")

    def _tail(self, tokens: list[int]) -> str:
        return self._chat.decode(tokens[-_TAIL:])
