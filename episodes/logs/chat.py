"""Chat-message logs as episodes: each assistant message is a step."""

import json
import re
from typing import Any

from ...common.json_files import Record
from ...common.sources import Source
from ..reply import CONF, END_CONF, parse_reply

MESSAGES = ("messages", "traj", "trajectory", "conversation")

_REASONING_BLOCKS = ("thinking", "redacted_thinking", "reasoning")
_REASONING_TAG = re.compile(r"<(/?)think(?:ing)?>")
_CONFIDENCE_TAG = re.compile(r"<conf(?:idence)?>([^<]*)(</conf(?:idence)?>)?", re.IGNORECASE)
_FRACTION = re.compile(r"\s*(0?[.,]\d*[1-9]\d*|1[.,]0+)\s*")


def is_chat(record: Record) -> bool:
    return not isinstance(record.get("steps"), list) and any(key in record for key in MESSAGES)


def chat_as_record(chat: Record, source: Source, number: int) -> Record:
    """The same attempt with the keys of an episode file.

    A step whose confidence is there but can't be read has that text under `unreadable`.
    """
    outcome = _first_given(chat, "success", "reward")
    identity = {
        "task_id": _first_given(chat, "task_id", default=""),
        "attempt": _first_given(chat, "attempt", "trial", default=number),
    }
    if outcome is None and chat.get("error"):
        return identity | {"error": chat["error"]}
    messages = next(chat[key] for key in MESSAGES if key in chat)
    if not isinstance(messages, list) or not all(isinstance(m, dict) and "role" in m for m in messages):
        raise source.error(number, "the messages should be a list of objects, each with a `role`.")
    if outcome is None and not chat.get("withheld"):
        raise source.error(number, "there is no `success` or `reward`. Name it with --column success=KEY.")
    steps, seen = [], []
    for message in messages:
        role = str(message["role"]).strip().lower()
        if role == "assistant":
            step = {"observation": "\n".join(seen), "action": _text(message)}
            steps.append(step | _confidence(message, source, number))
            seen = []
        elif role not in ("system", "developer"):
            seen.append(_text(message))
    model = chat.get("model")
    return identity | {
        "success": False if outcome is None else outcome,
        "steps": steps,
        "withheld": chat.get("withheld") or False,
        "error": chat.get("error"),
        "provenance": {"model": model, "prompt": ""} if isinstance(model, str) else None,
    }


def _first_given(record: Record, *keys: str, default: Any = None) -> Any:
    return next((record[key] for key in keys if record.get(key) is not None), default)


def _confidence(message: Record, source: Source, number: int) -> Record:
    """The message's `confidence` key, or else the last tag in what it says after its reasoning."""
    if message.get("confidence") is not None:
        return {"confidence": message["confidence"]}
    tags = list(_CONFIDENCE_TAG.finditer(_final_answer(message)))
    if not tags:
        return {"confidence": None}
    tag, written, closing = tags[-1].group(0, 1, 2)
    if closing and len(written) < 100 and _FRACTION.fullmatch(written):
        raise source.error(
            number,
            f"the confidence {tag!r} can't be read: the tag holds a percentage, and this looks like a fraction. "
            "Write 0.85 as 85 or 85%, or put it in the message's `confidence` key.",
        )
    confidence = parse_reply(CONF + written + END_CONF).confidence if closing else None
    return {"confidence": confidence, "unreadable": tag if confidence is None else ""}


def _final_answer(message: Record) -> str:
    """The message's own words, without its reasoning and its tool calls."""
    blocks = [block.get("text") if isinstance(block, dict) else block for block in _content(message)]
    text = "\n".join(block for block in blocks if isinstance(block, str))
    answer, position, reasoning = "", 0, False
    for tag in _REASONING_TAG.finditer(text):
        closes = bool(tag[1])
        if not reasoning:
            # Some templates open the reasoning themselves, so all before a lone closing tag is reasoning.
            answer = "" if closes else answer + text[position : tag.start()]
        position, reasoning = tag.end(), not closes
    return answer if reasoning else answer + text[position:]


def _content(message: Record) -> list[Any]:
    """The blocks of a message, less those that hold reasoning."""
    return [
        block
        for block in _listed(message.get("content") or [])
        if not (isinstance(block, dict) and (block.get("type") in _REASONING_BLOCKS or block.get("thought")))
    ]


def _text(message: Record) -> str:
    parts = [*_content(message), *_listed(message.get("tool_calls") or [])]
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
