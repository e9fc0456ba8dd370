"""Keeping conversations between requests, and building one again from its messages when it was not kept."""

import json
import re
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from hashlib import sha256
from itertools import accumulate

from ..episodes.reply import CONF, END_CONF, END_THINK, THINK
from ..policy.confidence.policy import ConfidencePolicy
from ..policy.decoding.chat import Context
from ..policy.policy import Policy
from .protocol import PastTurn

_CHARACTERS_A_TOKEN = 4  # To weigh a conversation that another server holds the tokens of.
_LEAST_TOKENS = 64  # What an entry counts as at least, which bounds their number.


@dataclass(frozen=True)
class KeptConversation:
    context: Context
    played_by: str = ""  # The stronger agent whose context it is, if one has taken over.


class ConversationCache:
    """Conversations with their KV caches, up to `capacity` tokens in all. The oldest are dropped first.

    They are found by their turns alone, so a client needs no session.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity, self.tokens = capacity, 0
        self._entries: OrderedDict[bytes, tuple[KeptConversation, int]] = OrderedDict()

    def lookup(self, turns: Sequence[PastTurn]) -> tuple[int, KeptConversation]:
        """How many of the turns the longest kept beginning has, and that conversation."""
        for depth, key in reversed(list(enumerate(_keys(turns)))):
            if key in self._entries:
                # Its continuation is about to be stored, so this one is the least likely to be needed again.
                self._entries.move_to_end(key, last=False)
                return depth, self._entries[key][0]
        return 0, KeptConversation(Context())

    def store(self, turns: Sequence[PastTurn], conversation: KeptConversation) -> None:
        key, size = _keys(turns)[-1], len(conversation.context.tokens)
        if not size:
            size = len(repr(turns)) // _CHARACTERS_A_TOKEN
        if key in self._entries:
            self.tokens -= self._entries.pop(key)[1]
        self._entries[key] = conversation, max(size, _LEAST_TOKENS)
        self.tokens += self._entries[key][1]
        while self.tokens > self._capacity:
            _, (_, dropped) = self._entries.popitem(last=False)
            self.tokens -= dropped


def _keys(turns: Sequence[PastTurn]) -> list[bytes]:
    """A digest for each beginning of the conversation, from the empty one to the whole."""

    def extended(key: bytes, turn: PastTurn) -> bytes:
        content = json.dumps([turn.observation, turn.admissible, turn.reply, turn.action])
        return sha256(key + content.encode()).digest()

    return list(accumulate(turns, extended, initial=b""))


def with_own_reply(policy: Policy, asked: Context, turn: PastTurn) -> Context:
    """The context after a reply that this policy once wrote, without running the model.

    The reply's `token_ids` restore it token for token. Without them, or if its text was edited, it is
    tokenized anew.
    """
    chat, frame, text = policy.chat, policy.prompt.frame, turn.reply
    if isinstance(policy, ConfidencePolicy) and not policy.writes_number:
        text = policy.number.text_before_tag(text)  # The adapter's number is no part of the history.
    ids = turn.token_ids
    if ids and min(ids) >= 0 and max(ids) < len(chat.tokenizer) and chat.reply_text(ids) == text:
        return chat.answer(asked, ids, asked.kv)

    # The reply's own tags stay tags. Nothing between them may spell a control token.
    tags = filter(None, (THINK, END_THINK, frame.opening.strip(), frame.closing.strip(), CONF, END_CONF))
    pieces = re.split(f"({'|'.join(map(re.escape, tags))})", text)
    pieces[::2] = map(chat.escape, pieces[::2])
    return replace(asked, messages=(*asked.messages, "".join(pieces)))
