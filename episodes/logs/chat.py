"""Chat-message logs as episodes: each assistant message is a step."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from ...common.json_files import Record
from ...common.sources import Source
from ..jsonl import describe
from ..reply import CONF, END_CONF, parse_reply
from .chat_text import as_messages, is_cut, message_text, role_of, spoken_blocks
from .columns import ColumnNames

MESSAGES = ("messages", "traj", "trajectory", "conversation")
NAME_THE_OUTCOME = "Name it with --column success=KEY, or join it on from a second file with --outcomes FILE."

_REASONING_TAG = re.compile(r"<(/?)think(?:ing)?>")
_CONFIDENCE_TAG = re.compile(r"<conf(?:idence)?>([^<]*)(</conf(?:idence)?>)?", re.IGNORECASE)
_FRACTION = re.compile(r"\s*(0?[.,]\d*[1-9]\d*|1[.,]0+)\s*")


Model = TypeVar("Model", bound=BaseModel)


@dataclass(frozen=True)
class Conversations:
    """A file's whole episodes, each as a chat or with the keys of an episode file."""

    source: Source
    records: Iterator[tuple[int, Record]]
    notes: list[str] = field(default_factory=list)  # It is complete once the records have been read.


def validated(model: type[Model], value: Any, source: Source, number: int) -> Model:
    """A record of another tool's format, checked against the parts of that format which we read."""
    try:
        return model.model_validate(value)
    except ValidationError as error:
        raise source.error(number, describe(error)) from None


def is_chat(record: Record) -> bool:
    return not isinstance(record.get("steps"), list) and any(key in record for key in MESSAGES)


def chat_as_record(chat: Record, source: Source, number: int, names: ColumnNames) -> Record:
    """The same attempt with the keys of an episode file.

    A step whose confidence is there but can't be read has that text under `unreadable`.
    """
    outcome = _first_given(chat, "success", "reward")
    identity = {
        "task_id": _first_given(chat, "task_id", default=""),
        "attempt": _first_given(chat, "attempt", "trial", default=number),
    }
    error, messages = chat.get("error"), next(chat[key] for key in MESSAGES if key in chat)
    if outcome is None and error and not (names.joined and messages):
        return identity | {"error": error}
    if names.joined and outcome not in (0, 1):
        outcome, error = False, None  # The second file settles both.
    messages = as_messages(messages, source, number)
    if outcome is None and not chat.get("withheld"):
        raise source.error(number, f"there is no `success` or `reward`. {NAME_THE_OUTCOME}")
    steps, seen = [], []
    for message in messages:
        role = role_of(message)
        if role == "assistant":
            step = {
                "observation": "\n".join(seen),
                "action": message_text(message),
                "reply_cut": is_cut(message),
            }
            steps.append(step | _confidence(message, source, number))
            seen = []
        elif role not in ("system", "developer"):
            seen.append(message_text(message))
    if steps and "confidence" in names.given and chat.get("confidence") is not None:
        steps[-1] |= {"confidence": chat["confidence"], "unreadable": ""}
    model = chat.get("model")
    return identity | {
        "success": False if outcome is None else outcome,
        "steps": steps,
        "withheld": chat.get("withheld") or False,
        "truncated": chat.get("truncated") is True,
        "error": error,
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
    blocks = [block.get("text") if isinstance(block, dict) else block for block in spoken_blocks(message)]
    text = "\n".join(block for block in blocks if isinstance(block, str))
    answer, position, reasoning = "", 0, False
    for tag in _REASONING_TAG.finditer(text):
        closes = bool(tag[1])
        if not reasoning:
            # Some templates open the reasoning themselves, so all before a lone closing tag is reasoning.
            answer = "" if closes else answer + text[position : tag.start()]
        position, reasoning = tag.end(), not closes
    return answer if reasoning else answer + text[position:]
