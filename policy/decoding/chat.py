"""From messages to tokens, keeping the ids that were sampled for as long as the chat template allows."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...common.errors import InputError
from ...episodes.messages import map_text
from ..engine.cache import KVHandle
from .markers import REPLY_TAGS, Escaper
from .roles import to_messages
from .template import ChatTemplate
from .tools import Tools

_CUT = " [...] "
_KEPT_ON_OVERFLOW = 0.7  # Dropping more than is needed lets the next turns extend the cache again.
_SHORTEST_CUT = 32  # A message of fewer tokens is not worth cutting.


@dataclass(frozen=True)
class Context:
    """A conversation so far. It never changes, so episodes can fork from one."""

    messages: tuple[str, ...] = ()  # What the model was told and what it replied, in turn.
    text: str = ""
    tokens: tuple[int, ...] = ()
    kv: KVHandle | None = None  # The KV cache of what the model has already read.
    tools: Tools = ()  # The tools that the chat template shows.
    cut: bool = False  # Turns have been dropped or shortened to fit the context.


class Chat:
    def __init__(
        self, tokenizer: Any, prompt_room: int, reasoning: bool, stop_tokens: Iterable[int] = ()
    ) -> None:
        """
        Args:
            tokenizer: The model's tokenizer, with its chat template.
            prompt_room: The most tokens that a prompt may have.
            reasoning: Whether replies begin with reasoning.
            stop_tokens: Tokens that end a turn, besides those that the template shows.
        """
        self.tokenizer = tokenizer
        self.template = ChatTemplate(tokenizer, reasoning)
        self._prompt_room = prompt_room
        self.ending = self.encode(self.template.ending, after=">")  # The tokens that close a reply.
        self.end_token: int = self.ending[-1]
        self.stop_tokens = frozenset({self.end_token, *self.template.stop_tokens, *stop_tokens})
        # For outside text, which may spell neither a marker nor a tag.
        self.escape = Escaper([*self.template.markers, *REPLY_TAGS])
        # For whole messages, whose instructions name the tags that the model has to write.
        self._escape_special = Escaper(
            token.content for token in tokenizer.added_tokens_decoder.values() if token.special
        )

    def ask(self, context: Context, message: str) -> Context:
        """The context with a message added, ready for the model's reply."""
        messages = (*context.messages, map_text(message, self._escape_special))
        text = self._render(messages, context.tools)
        tokens = self._extend(context, text) or self._ids(text)
        asked = replace(context, messages=messages, text=text, tokens=tokens)
        return self._shorten(asked) if len(tokens) > self._prompt_room else asked

    def answer(self, context: Context, reply: tuple[int, ...], kv: KVHandle | None = None) -> Context:
        """The context with the model's reply added, token for token."""
        return replace(
            context,
            messages=(*context.messages, self.reply_text(reply)),
            text=context.text + self._decode_after(context.tokens, reply),
            tokens=context.tokens + reply,
            kv=kv,
        )

    def reply_text(self, reply: tuple[int, ...]) -> str:
        """A reply as records hold it: without the end of its turn, and with any reasoning in <think> tags."""
        if reply[-len(self.ending) :] == self.ending and self.end_token in self.stop_tokens:
            reply = reply[: -len(self.ending)]
        elif reply and reply[-1] in self.stop_tokens:
            reply = reply[:-1]
        return self.template.thinking.in_think_tags(self.decode(reply).removeprefix(self.template.gap))

    def encode(self, text: str, after: str = "\n") -> tuple[int, ...]:
        """The tokens of text that follows `after`. On its own, SentencePiece would give it a leading space."""
        anchor, joined = self._ids(after), self._ids(after + text)
        return joined[len(anchor) :] if joined[: len(anchor)] == anchor else self._ids(text)

    def decode(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)

    def _decode_after(self, before: tuple[int, ...], tokens: tuple[int, ...]) -> str:
        """On their own, SentencePiece would drop the tokens' leading space."""
        return self.decode(before[-1:] + tokens).removeprefix(self.decode(before[-1:]))

    def _ids(self, text: str) -> tuple[int, ...]:
        return tuple(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def _extend(self, context: Context, text: str) -> tuple[int, ...] | None:
        """The context's own tokens and then the rest of the text, unless the template has rewritten history."""
        tokens, known = context.tokens, context.text
        if tokens and tokens[-1] in self.stop_tokens and not text.startswith(known):
            # Some templates end an earlier turn with another token than the last one.
            tokens, known = tokens[:-1], known.removesuffix(self.decode(tokens[-1:]))
        if not tokens or not text.startswith(known):
            return None
        return tokens + self.encode(text[len(known) :], after=self.decode(tokens[-1:]))

    def _render(self, messages: tuple[str, ...], tools: Tools) -> str:
        return self.template.render(to_messages(messages, self.template.roles), self._escaped(list(tools)))

    def _escaped(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self.escape(key): self._escaped(each) for key, each in value.items()}
        if isinstance(value, list):
            return list(map(self._escaped, value))
        return self.escape(value) if isinstance(value, str) else value

    def _shorten(self, context: Context) -> Context:
        """Keep the task, its reply and the latest turns. If those alone are too long, cut messages too."""

        def holding(messages: tuple[str, ...]) -> Context:
            text = self._render(messages, context.tools)
            return replace(context, messages=messages, text=text, tokens=self._ids(text), cut=True)

        context = holding(context.messages)
        while len(context.messages) > 3 and len(context.tokens) > _KEPT_ON_OVERFLOW * self._prompt_room:
            context = holding(context.messages[:2] + context.messages[4:])
        while (excess := len(context.tokens) - self._prompt_room) > 0:
            shorter = holding(self._cut_longest(context.messages, excess))
            if len(shorter.text) >= len(context.text):
                raise InputError(
                    "sampling.context_tokens leaves no room for a prompt. Raise it, or lower "
                    "sampling.reasoning_tokens or sampling.reply_tokens."
                )
            context = shorter
        return context

    def _cut_longest(self, messages: tuple[str, ...], excess: int) -> tuple[str, ...]:
        lengths = [len(self._ids(message)) for message in messages]
        # The task is cut last: only once it is more than twice as long as every other message.
        longest = max(range(len(messages)), key=lambda index: lengths[index] * (2 if index else 1))
        if lengths[longest] < _SHORTEST_CUT:
            return messages
        keep = max(lengths[longest] - excess - 8, lengths[longest] // 2) / lengths[longest]
        shorter = map_text(messages[longest], lambda text: _cut_middle(text, keep))
        return (*messages[:longest], shorter, *messages[longest + 1 :])


def _cut_middle(text: str, keep: float) -> str:
    """A message opens with its subject and closes with the steps left, so its middle matters least."""
    side = max(1, int(len(text) * keep - len(_CUT)) // 2)
    return min(text, text[:side] + _CUT + text[-side:], key=len)
