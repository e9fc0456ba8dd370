"""Chat-message logs as episodes: each assistant message is a step."""

import json
from typing import Any

from .jsonl import Record
from .reply import parse_reply
from .source import Source

MESSAGES = ("messages", "traj", "trajectory", "conversation")


def is_chat(record: Record) -> bool:
    return "steps" not in record and any(key in record for key in MESSAGES)


def chat_as_record(chat: Record, source: Source, number: int) -> Record:
    """The same attempt with the keys of an episode file."""
    messages = next(chat[key] for key in MESSAGES if key in chat)
    if not isinstance(messages, list) or not all(isinstance(m, dict) and "role" in m for m in messages):
        raise source.error(number, "the messages should be a list of objects, each with a `role`.")
    outcome = chat.get("success", chat.get("reward"))
    if outcome is None:
        raise source.error(number, "there is no `success` or `reward`. Name it with --column success=KEY.")
    steps, seen = [], []
    for message in messages:
        role = str(message["role"]).lower()
        if role == "assistant":
            action = _text(message)
            confidence = message.get("confidence", parse_reply(action).confidence)
            steps.append({"observation": "\n".join(seen), "action": action, "confidence": confidence})
            seen = []
        elif role not in ("system", "developer"):
            seen.append(_text(message))
    model = chat.get("model")
    return {
        "task_id": chat.get("task_id"),
        "attempt": chat.get("attempt", chat.get("trial")),
        "success": outcome,
        "steps": steps,
        "provenance": {"model": model, "prompt": ""} if isinstance(model, str) else None,
    }


def _text(message: Record) -> str:
    content = message.get("content") or []
    parts = [*_listed(content), *_listed(message.get("tool_calls") or [])]
    return "\n".join(map(_part, parts))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _part(part: Any) -> str:
    match part:
        case str(text) | {"text": str(text)}:
            return text
        case {"function": {"name": name, "arguments": arguments}}:
            return f"{name}({_part(arguments)})"
        case _:
            return json.dumps(part, ensure_ascii=False)
