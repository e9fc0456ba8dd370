"""From messages to tokens, keeping the ids that were sampled for as long as the chat template allows."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...common.errors import InputError
from ..engine.cache import KVHandle
from .tools import Tools

_CUT = " [...] "
_KEPT_ON_OVERFLOW = 0.7  # dropping more than is needed lets the next turns extend the cache again


@dataclass(frozen=True)
class Context:
    """A conversation so far. It never changes, so episodes can fork from one."""

    messages: tuple[str, ...] = ()  # the user's and the model's in turn
    text: str = ""
    tokens: tuple[int, ...] = ()
    kv: KVHandle | None = None  # what the model has already read
    tools: Tools = ()  # that the chat template shows


def as_roles(messages: Sequence[str]) -> list[Any]:
    return [
        {"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(messages)
    ]


class Chat:
    def __init__(self, tokenizer: Any, prompt_room: int, reasoning: bool) -> None:
        self.tokenizer = tokenizer
        self._prompt_room = prompt_room
        self._reasoning = reasoning
        special = {
            token.content: number for number, token in tokenizer.added_tokens_decoder.items() if token.special
        }
        self._special = re.compile("|".join(map(re.escape, special)) or "(?!)")
        after_reply = self._render(("?", "\N{PILCROW SIGN}"), ask=False).rpartition("\N{PILCROW SIGN}")[2]
        closing = self._special.search(after_reply)
        self.end_token: int = special[closing[0]] if closing else tokenizer.eos_token_id
        self.stop_tokens = frozenset({self.end_token, tokenizer.eos_token_id})

    def ask(self, context: Context, message: str) -> Context:
        """The context with a user's message added, ready for the model's reply."""
        messages = (*context.messages, self.defuse(message))
        text = self._render(messages, context.tools)
        if context.tokens and text.startswith(context.text):
            rest = self.encode(text[len(context.text) :], after=self.decode(context.tokens[-1:]))
            asked = Context(messages, text, context.tokens + rest)
        else:
            asked = self._afresh(messages, context.tools)
        if len(asked.tokens) > self._prompt_room:
            asked = self._shorten(messages, context.tools)
        return replace(asked, kv=context.kv, tools=context.tools)

    def answer(self, context: Context, reply: tuple[int, ...], kv: KVHandle | None = None) -> Context:
        """The context with the model's reply added, token for token."""
        spoken = reply[:-1] if reply[-1] in self.stop_tokens else reply
        messages = (*context.messages, self.decode(spoken))
        return Context(messages, context.text + self.decode(reply), context.tokens + reply, kv, context.tools)

    def defuse(self, text: str) -> str:
        """An observation that spells a control token must not be able to end its own turn."""
        return self._special.sub(lambda token: f"{token[0][0]}\N{ZERO WIDTH SPACE}{token[0][1:]}", text)

    def encode(self, text: str, after: str = "\n") -> tuple[int, ...]:
        """The tokens of text that follows `after`. On its own, SentencePiece would give it a leading space."""
        anchor, joined = self._ids(after), self._ids(after + text)
        return joined[len(anchor) :] if joined[: len(anchor)] == anchor else self._ids(text)

    def decode(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)

    def _ids(self, text: str) -> tuple[int, ...]:
        return tuple(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def _render(self, messages: tuple[str, ...], tools: Tools = (), ask: bool = True) -> str:
        return self.tokenizer.apply_chat_template(
            as_roles(messages),
            tools=self._defused(list(tools)) or None,
            tokenize=False,
            add_generation_prompt=ask,
            enable_thinking=self._reasoning,
        )

    def _defused(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self.defuse(key): self._defused(each) for key, each in value.items()}
        if isinstance(value, list):
            return list(map(self._defused, value))
        return self.defuse(value) if isinstance(value, str) else value

    def _afresh(self, messages: tuple[str, ...], tools: Tools) -> Context:
        text = self._render(messages, tools)
        return Context(messages, text, self._ids(text))

    def _shorten(self, messages: tuple[str, ...], tools: Tools) -> Context:
        """Keep the task, its reply and the latest turns. If the last alone is too long, cut messages too."""
        shortened = self._afresh(messages, tools)
        while len(messages) > 3 and len(shortened.tokens) > _KEPT_ON_OVERFLOW * self._prompt_room:
            messages = messages[:2] + messages[4:]
            shortened = self._afresh(messages, tools)
        while (excess := len(shortened.tokens) - self._prompt_room) > 0:
            # The task is cut last: only once it is more than twice as long as every other message.
            lengths = [len(self._ids(message)) for message in messages]
            longest = max(range(len(messages)), key=lambda index: lengths[index] * (2 if index else 1))
            if lengths[longest] < 32:
                raise InputError(
                    "sampling.context_tokens leaves no room for a prompt. Raise it, or lower "
                    "sampling.reasoning_tokens or sampling.reply_tokens."
                )
            keep = max(lengths[longest] - excess - 8, lengths[longest] // 2) / lengths[longest]
            messages = (*messages[:longest], _cut(messages[longest], keep), *messages[longest + 1 :])
            shortened = self._afresh(messages, tools)
        return shortened


def _cut(message: str, keep: float) -> str:
    """Cut from the middle: a message opens with its subject and closes with the steps left."""
    side = max(1, int(len(message) * keep - len(_CUT)) // 2)
    return message[:side] + _CUT + message[-side:]
