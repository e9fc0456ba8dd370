"""Chat messages carried in an observation, which is one string in every record and file.

Such an observation is a marker followed by the messages as JSON. Whatever comes from outside passes through
`as_observation`, which wraps plain text that begins with the marker, so no text can pass for messages.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from ..common.errors import InputError

_MARKER = "\ufdd0"  # Unicode reserves this code point for a program's own use, so no real text has it.
_ROLES = ("system", "user", "tool")


@dataclass(frozen=True)
class Message:
    role: str
    content: str
    name: str = ""  # For a tool's result: the tool that gave it.


class _Encoded(str):
    """Its type shows that `encode_messages` made it, which no outside text can imitate."""


def encode_messages(messages: Sequence[Mapping[str, Any]]) -> str:
    """The observation that carries these messages.

    Args:
        messages: Each has a `role` (system, user or tool) and a `content`, which is text or a list of text
            parts. A tool's result may also have the tool's `name`. Other keys are ignored.
    """
    if not messages:
        raise InputError("An observation is an empty list of messages. Give at least one, or give text.")
    return _encode([_checked(message, number) for number, message in enumerate(messages, 1)])


def decode_messages(observation: str) -> tuple[Message, ...]:
    """The messages that an observation carries. Plain text is one message from the user."""
    if not observation.startswith(_MARKER):
        return (Message("user", observation),)
    try:
        stored = json.loads(observation.removeprefix(_MARKER))
        messages = tuple(_checked(message, number) for number, message in enumerate(stored, 1))
    except (ValueError, TypeError, RecursionError):
        messages = ()
    return messages or (Message("user", observation),)


def as_observation(given: str | Sequence[Mapping[str, Any]]) -> str:
    """What an environment or a caller gave, as the string to record. Call it once, where that comes in."""
    if not isinstance(given, str):
        return encode_messages(given)
    if given.startswith(_MARKER) and not isinstance(given, _Encoded):
        return encode_messages([{"role": "user", "content": given}])
    return given


def join_messages(messages: Sequence[Message]) -> str:
    """The inverse of `decode_messages`: one message from the user is plain text again."""
    if len(messages) == 1 and messages[0].role == "user":
        return as_observation(str(messages[0].content))
    return _encode(messages)


def map_text(observation: str, change: Callable[[str], str]) -> str:
    """The observation with `change` applied to each message's text."""
    messages = decode_messages(observation)
    return join_messages([Message(each.role, change(each.content), change(each.name)) for each in messages])


def observation_text(observation: str) -> str:
    """The observation for a person or a text model to read."""
    return "\n".join(
        message.content if message.role == "user" else f"[{message.role}] {message.content}"
        for message in decode_messages(observation)
    )


def _encode(messages: Sequence[Message]) -> str:
    return _Encoded(_MARKER + json.dumps(list(map(asdict, messages)), ensure_ascii=False))


def _checked(message: Any, number: int) -> Message:
    place = f"Message {number} of an observation"
    if not isinstance(message, Mapping):
        raise InputError(f"{place} is a {type(message).__name__}. Give a dict with a role and a content.")
    role, content = message.get("role"), message.get("content")
    if role not in _ROLES:
        raise InputError(f"{place} has the role {role!r}. Use one of: {', '.join(_ROLES)}.")
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise InputError(f"{place} has a content that is not text: {content!r:.60}. Give a string.")
    return Message(role, content, str(message.get("name") or ""))


def _is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)
