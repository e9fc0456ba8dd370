"""Requests in our own form, and OpenAI-style conversations that end in tool calls."""

from itertools import takewhile
from typing import Any

from ..common.errors import InputError
from .call import Call
from .files import Record, arguments_in, member
from .items import in_sequence
from .matching import Accepted


def as_request(messages: list[Any]) -> str:
    """The messages as one text. Roles are shown only if there are several messages."""
    said = [(member(message, "role", str), _content(message)) for message in messages]
    return said[0][1] if len(said) == 1 else "\n".join(f"{role}: {text}" for role, text in said)


def read_conversation(record: Record) -> tuple[str, tuple[Accepted, ...]]:
    """The request is all that comes before the first message with `tool_calls`."""
    messages = member(record, "messages", list)
    before = list(takewhile(lambda each: not (isinstance(each, dict) and each.get("tool_calls")), messages))
    if len(before) < len(messages):
        return as_request(before), read_calls(member(messages[len(before)], "tool_calls", list))
    if messages and member(messages[-1], "role", str) == "assistant":
        raise InputError("the assistant answers with no tool call. Remove the record, or that answer.")
    return as_request(messages), ()


def read_calls(records: list[Any], rule: str = "exact") -> tuple[Accepted, ...]:
    if not records:
        raise InputError(
            "its list of calls is empty. Add a call, or leave the key out for an unlabelled request."
        )
    records = [each.get("function", each) if isinstance(each, dict) else each for each in records]
    calls = [Call(member(each, "name", str), arguments_in(each, "arguments")) for each in records]
    return in_sequence([Accepted.only(call, rule) for call in calls], [each.get("label") for each in records])


def _content(message: Record) -> str:
    if isinstance(parts := message.get("content"), list):
        return "\n".join(member(part, "text", str) for part in parts)
    return member(message, "content", str)
