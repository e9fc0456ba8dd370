"""The tokens of the `<conf>` tag and of its number, and how to cut them off a reply."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from ...episodes.reply import CONF, THINK_TAGS, Frame, Thinking, parse_reply
from ..decoding.chat import Chat
from ..engine.tree import shared_length

Tokens = tuple[int, ...]

_ROUNDING = 0.005  # A number stands for the chances within this of it.


class NumberTokens:
    """A number from 00 to 99 is one token if the tokenizer has one for each, and otherwise two digits.

    Attributes:
        is_split: Whether a number is two tokens.
        options: The token ids that a number is written with: the ten digits, or the hundred numbers.
        invocation: The tokens of `<conf>`, at which the confidence adapter switches on.
    """

    def __init__(self, chat: Chat, frame: Frame) -> None:
        self._chat, self._frame = chat, frame
        whole = [chat.encode(f"{percent:02d}") for percent in range(100)]
        self.is_split = any(len(tokens) > 1 for tokens in whole)
        spelt = [chat.encode(str(digit)) for digit in range(10)] if self.is_split else whole
        self.options = tuple(tokens[-1] for tokens in spelt)
        # The readout's values at which one option gives way to the next.
        self.thresholds = (torch.arange(1, len(spelt)) / len(spelt) - _ROUNDING).logit()

        # A tokenizer may join the tag's first character to the action's last, as in `><`.
        closing, tagged = chat.encode(frame.closing), chat.encode(frame.closing + CONF)
        shared = shared_length(np.array(closing), np.array(tagged))
        self.invocation: Tokens = tagged[shared:]
        self._replaced = closing[shared:]

    def spell(self, percent: int) -> Tokens:
        return tuple(self.options[place] for place in (divmod(percent, 10) if self.is_split else [percent]))

    def text_before_tag(self, reply: str, thinking: Thinking = THINK_TAGS) -> str:
        """A reply up to the first `<conf>` after its action, or all of it if there is none.

        `thinking` has the markers of its reasoning: the template's own in tokens, and our tags in a record.
        """
        action = parse_reply(reply, self._frame, thinking).action_span
        tag = reply.find(CONF, action[1] if action else max(reply.find(thinking.end), 0))
        return reply if tag < 0 else reply[:tag]

    def ends_on_tag(self, reply: Tokens) -> bool:
        """Whether the reply stops where its number would begin."""
        text = self._chat.decode(reply)
        return text == self.text_before_tag(text, self._chat.template.thinking) + CONF

    def without_tag(self, reply: Tokens) -> Tokens:
        """The reply's tokens before `<conf>`. They stay as sampled, but for one that reaches into the tag."""
        text = self.text_before_tag(self._chat.decode(reply), self._chat.template.thinking)
        while len(kept := self._chat.decode(reply)) > len(text):
            reply = reply[:-1]
        return reply + self._chat.encode(text[len(kept) :])

    def before_invocation(self, reply: Tokens) -> Tokens:
        """The tokens of a reply that its side branch follows. They hold no number that the policy wrote."""
        chat = self._chat
        if reply and reply[-1] in chat.stop_tokens:
            reply = reply[:-1]
        reply = self.without_tag(reply)
        ends_alike = self._replaced and reply[-len(self._replaced) :] == self._replaced
        return reply[: -len(self._replaced)] if ends_alike else reply

    def second_digit_loss(self, logits: Tensor, first_digits: np.ndarray) -> Tensor:
        """Teaches the second logit of [steps, 2] where in the first digit's range the first one's chance lies.

        Only steps whose digit is the one that the adapter would write count. Any other has its target at 0 or
        9, and would push every number towards the end of its range.
        """
        chances, digits = logits[:, 0].detach().sigmoid(), logits.new_tensor(first_digits)
        places = 10 * (chances + _ROUNDING) - digits
        is_written = (10 * (chances + _ROUNDING)).floor().clamp(max=9) == digits
        wanted = (places - _ROUNDING).clamp(0, 1)
        return binary_cross_entropy_with_logits(logits[:, 1], wanted, is_written.float(), reduction="sum")
