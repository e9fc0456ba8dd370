"""A model's chat template, and how it lays out a turn, which is found by having it render sample turns."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from os.path import commonprefix
from typing import Any

from jinja2 import TemplateError

from ...common.errors import InputError
from ...episodes.messages import Message
from ...episodes.reply import END_THINK, THINK, THINK_TAGS, Thinking
from .roles import to_api_messages
from .tools import SAMPLE_TOOL

# Some templates write today's date, which would change the policy daily. They take only plain data, so a
# macro stands in for their clock, with the text of each format code on a fixed day.
_FIXED_DATE = {
    code: datetime(2026, 1, 1).strftime(code) for code in (f"%{letter}" for letter in "aAbBdFHIjmMpSTyY")
} | {"%-d": "1", "%e": " 1", "%-m": "1"}
_FIXED_CLOCK = (
    "{% macro strftime_now(format) %}{% set date = namespace(text=format) %}"
    "{% for code, text in fixed_date.items() %}{% set date.text = date.text.replace(code, text) %}{% endfor %}"
    "{{ date.text }}{% endmacro %}"
)
_QUESTION, _THOUGHT, _ANSWER, _NEXT = "Question¶", "Thought¶", "Answer¶", "Next¶"
_ASKED, _ANSWERED = Message("user", _QUESTION), Message("assistant", _ANSWER)
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")  # Each template reads one of these.
_GEMMA_THINKING = Thinking("<|channel>thought\n", "\n<channel|>")
# Tags, bracketed names such as [INST], and the switches that SmolLM3 looks for in a system message.
_MARKER = re.compile(r"""<[^<>\s'"{}]+>|\[/?[A-Z_]{3,}\]|(?<=")/[a-z_]+(?=")""")
_TRAILING_THINK_TAGS = re.compile(rf"({THINK}\s*)?({END_THINK}\s*)?\Z")
# A template is a program from the model's folder, and these are the ways in which one rejects its input.
_REJECTIONS = (TemplateError, TypeError, ValueError, LookupError, AttributeError)


class ChatTemplate:
    """Renders conversations so that the model's reply can follow at once.

    Attributes:
        thinking: What the model puts around its reasoning.
        opens_thinking: Whether the template begins the reasoning for the model. Our prompts leave that opening
            to the reply, so that a reply always holds its reasoning whole.
        gap: The space, if any, with which a reply begins. It belongs to the reply's first token.
        ending: What closes a reply.
        stop_tokens: The tokens at which the model has ended its turn.
        markers: All that has a meaning of its own to the tokenizer or the template.
    """

    def __init__(self, tokenizer: Any, reasoning: bool) -> None:
        self._tokenizer, self._reasoning = tokenizer, reasoning
        self._source = str(tokenizer.chat_template)
        self._controls = {
            token.content: number
            for number, token in tokenizer.added_tokens_decoder.items()
            if token.special or _is_bracketed(token.content)
        }
        self.thinking, self.opens_thinking, self.gap = THINK_TAGS, False, ""
        self._takes_parts = self._has_reasoning_field = False
        self._cut = self._lead = ""  # What to take from the end of the generation prompt, and to add to it.
        try:
            self._takes_parts = not self._shows(_ASKED)
            self._find_reply_start()
            self._find_reply_end()
        except _REJECTIONS as error:
            raise InputError(
                f"model.name: foresay can't use the chat template of {tokenizer.name_or_path!r}: {error} "
                "Put a template that takes user and assistant messages in the model's chat_template.jinja."
            ) from error
        self.roles = self._find_roles()
        scaffolding = self._source + self._apply([_ASKED, _ANSWERED, _ASKED], ask=True)
        self.markers = frozenset([*self._controls, *_MARKER.findall(scaffolding)])

    def render(self, messages: Sequence[Message], tools: Sequence[Any] = ()) -> str:
        """The prompt for the model's next reply."""
        return self._apply(messages, ask=True, tools=tools).removesuffix(self._cut) + self._lead

    def _find_reply_start(self) -> None:
        asking = self._after_question([_ASKED], ask=True)
        last_turn = self._before(_ANSWER, self._after_question([_ASKED, _ANSWERED]))
        earlier_turn = self._before(
            _ANSWER, self._after_question([_ASKED, _ANSWERED, Message("user", _NEXT)])
        )
        header = _TRAILING_THINK_TAGS.sub("", asking, count=1)
        think_tags = asking.removeprefix(header)
        opened = THINK in think_tags and END_THINK not in think_tags
        closing = f"\n{END_THINK}\n\n" if think_tags.endswith("\n") else END_THINK
        # What the template puts between its generation prompt and an answer, such as a channel's name.
        lead = (
            last_turn.removeprefix(asking) if last_turn.startswith(asking) and earlier_turn != asking else ""
        )

        if self._reasoning:
            self._cut, self.opens_thinking = think_tags, opened
            if native := self._native_thinking(header):
                self.thinking, self._has_reasoning_field = native, True
                return
            if opened:
                self.thinking = Thinking(think_tags, closing)
            if END_THINK in lead:
                return
        elif opened and END_THINK not in lead:
            lead = closing
        self._lead = lead.rstrip(" ")
        self.gap = lead.removeprefix(self._lead)

    def _native_thinking(self, header: str) -> Thinking | None:
        """What the template puts around reasoning that it is given apart from the answer, if it takes any."""
        answered = {**self._to_api([_ANSWERED])[0], **dict.fromkeys(_REASONING_KEYS, _THOUGHT)}
        turn = self._run([*self._to_api([_ASKED]), answered], ask=False).partition(_QUESTION)[2]
        opening, shown, rest = turn.partition(_THOUGHT)
        if shown and opening.startswith(header):
            return Thinking(opening.removeprefix(header), self._before(_ANSWER, rest))
        # Gemma 4's earlier templates show reasoning only before a tool call.
        return _GEMMA_THINKING if _GEMMA_THINKING.end in self._source else None

    def _find_reply_end(self) -> None:
        """The last turn and an earlier one may end differently. The model writes the last turn's ending."""
        last = self._after_question([_ASKED, _ANSWERED]).partition(_ANSWER)[2]
        earlier = self._after_question([_ASKED, _ANSWERED, Message("user", _NEXT)]).partition(_ANSWER)[2]
        shared = commonprefix([last, earlier])  # noqa: RUF071 (These are texts, not paths.)
        asks_again = last == self._after_question([_ASKED], ask=True)  # Some always add a generation prompt.
        if (found := self._controls_in(shared)) and not asks_again:
            self.ending = shared[: found[-1][0]]
        elif found := self._controls_in(last)[:1]:
            self.ending = last[: found[0][0]]
        elif not last and (found := self._controls_in(earlier)[:1]):  # GLM ends by opening the user's turn.
            self.ending = earlier[: found[0][0]]
        elif self._tokenizer.eos_token:
            self.ending = last.rstrip() + self._tokenizer.eos_token
        else:
            raise ValueError("no token ends the model's turn.")
        stops = {token for _, token in found + self._controls_in(earlier.partition(_NEXT)[0])[:1]}
        stops -= {token for _, token in self._controls_in(self.thinking.closing)}
        self.stop_tokens = frozenset({*stops, self._tokenizer.eos_token_id} - {None})

    def _find_roles(self) -> frozenset[str]:
        """Which of the optional roles it renders, in a conversation such as an episode has."""
        system, result = Message("system", "System¶"), Message("tool", "Result¶", "sample_tool")
        samples = {
            "system": [system, _ASKED, _ANSWERED, _ASKED],
            "tool": [_ASKED, _ANSWERED, result, _ANSWERED, _ASKED, _ANSWERED, result],
        }
        return frozenset(role for role, sample in samples.items() if self._shows(*sample))

    def _shows(self, *messages: Message) -> bool:
        tools = [SAMPLE_TOOL] if any(message.role == "tool" for message in messages) else []
        with suppress(*_REJECTIONS):
            text = self._apply(messages, ask=True, tools=tools)
            return all(text.count(each.content) >= messages.count(each) for each in messages)
        return False

    def _controls_in(self, text: str) -> list[tuple[int, int]]:
        """Where each control token in the text ends, with its id, in order."""
        return sorted(
            (match.end(), number)
            for content, number in self._controls.items()
            if content in text
            for match in re.finditer(re.escape(content), text)
        )

    def _after_question(self, messages: Sequence[Message], ask: bool = False) -> str:
        text = self._apply(messages, ask)
        return text[len(self._before(_QUESTION, text) + _QUESTION) :]

    @staticmethod
    def _before(content: str, text: str) -> str:
        if content not in text:
            raise ValueError("it leaves out the text of a message.")
        return text.partition(content)[0]

    def _apply(self, messages: Sequence[Message], ask: bool, tools: Sequence[Any] = ()) -> str:
        return self._run(self._to_api(messages), ask, tools)

    def _to_api(self, messages: Sequence[Message]) -> list[dict[str, Any]]:
        converted = to_api_messages(messages)
        for message in converted:
            if message["role"] == "assistant" and self._has_reasoning_field:
                thought, message["content"] = self.thinking.split(message["content"])
                message.update(dict.fromkeys(_REASONING_KEYS, thought) if thought else {})
            if self._takes_parts:
                message["content"] = [{"type": "text", "text": message["content"]}]
        return converted

    def _run(self, messages: list[dict[str, Any]], ask: bool, tools: Sequence[Any] = ()) -> str:
        source = self._tokenizer.get_chat_template(tools=list(tools) or None)
        # Mistral's templates have no other switch for reasoning.
        effort = {"reasoning_effort": "high"} if self._reasoning and "[THINK]" in self._source else {}
        return self._tokenizer.apply_chat_template(
            messages,
            tools=list(tools) or None,
            chat_template=_FIXED_CLOCK + source if "strftime_now" in source else source,
            tokenize=False,
            add_generation_prompt=ask,
            enable_thinking=self._reasoning,
            thinking=self._reasoning,  # DeepSeek's name for it.
            fixed_date=_FIXED_DATE,
            **effort,
        )


def _is_bracketed(token: str) -> bool:
    """Tokenizers leave many control tokens unmarked. Added words and runs of spaces are ordinary text."""
    return re.fullmatch(r"[<\[].+[>\]]", token.strip()) is not None
