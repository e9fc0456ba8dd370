"""From an episode's observations and replies to the messages that a chat template or a server takes."""

from collections.abc import Collection, Sequence
from typing import Any

from ...episodes.messages import Message, decode_messages


def to_messages(history: Sequence[str], roles: Collection[str]) -> list[Message]:
    """The conversation, in roles that its reader knows.

    Args:
        history: Observations and the model's replies in turn.
        roles: Which of system and tool the reader takes. Any other message becomes the user's, as does a
            system message that doesn't open the conversation.
    """
    messages: list[Message] = []
    for index, text in enumerate(history):
        for message in [Message("assistant", text)] if index % 2 else decode_messages(text):
            previous = messages[-1].role if messages else None
            if message.role == "system" and not ("system" in roles and previous in (None, "system")):
                message = Message("user", message.content)
            elif message.role == "tool" and not ("tool" in roles and previous in ("assistant", "tool")):
                message = Message("user", f"Result of {message.name or 'the call'}: {message.content}")
            if message.role == previous != "tool":  # Many templates insist that roles alternate.
                message = Message(message.role, f"{messages.pop().content}\n\n{message.content}")
            messages.append(message)
    return messages


def to_api_messages(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """The messages in the form of OpenAI's API, which chat templates share."""
    converted: list[dict[str, Any]] = [{"role": each.role, "content": each.content} for each in messages]
    for index, message in enumerate(messages):
        if message.role == "tool":
            # Mistral's templates need an id of nine characters.
            converted[index] |= {"name": message.name or "tool", "tool_call_id": f"call{index:05d}"}
    return converted
