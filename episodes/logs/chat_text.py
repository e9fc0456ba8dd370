"""What a chat's messages say, in the shapes of OpenAI's Chat Completions and Responses, and of Anthropic."""

import json
from typing import Any

from ...common.json_files import Record
from ...common.sources import Source

_REASONING = ("thinking", "redacted_thinking", "reasoning")
_MEDIA = ("image", "image_url", "input_image", "computer_screenshot", "audio", "input_audio", "video")
_FILES = ("document", "file", "input_file", "blob", "uri")
_TOKEN_LIMITS = ("length", "max_tokens", "max_output_tokens", "model_length", "model_context_window_exceeded")
_BOOKKEEPING = ("type", "id", "call_id", "status")  # These keys of an item tell nothing of what was done.


def as_messages(items: Any, source: Source, number: int) -> list[Record]:
    """Messages that each have a role. The Responses API lists one reply as several items, which are joined."""
    if not isinstance(items, list) or not all(map(_is_item, items)):
        raise source.error(number, "the messages should be a list of objects, each with a `role`.")
    if all("role" in item for item in items):
        return items
    messages: list[Record] = []
    for item in items:
        if item.get("type") == "item_reference":
            raise source.error(number, "an `item_reference` stands for an item. Log the item itself.")
        if (message := _item_as_message(item)) is None:
            continue
        if messages and role_of(messages[-1]) == role_of(message) == "assistant":
            messages[-1] = joined_reply([messages[-1], message])
        else:
            messages.append(message)
    return messages


def joined_reply(parts: list[Record]) -> Record:
    """One message from the assistant, for the parts of one reply."""
    reply: Record = {}
    for part in parts:
        reply |= part
    return reply | {
        "role": "assistant",
        "content": [block for part in parts for block in spoken_blocks(part)],
    }


def since_last_reply(messages: list[Record]) -> list[Record]:
    """What is new in a request that repeats the conversation so far."""
    replies = [index for index, message in enumerate(messages) if role_of(message) == "assistant"]
    return messages[replies[-1] + 1 :] if replies else messages


def role_of(message: Record) -> str:
    return str(message["role"]).strip().lower()


def is_cut(message: Record) -> bool:
    """Whether a limit on tokens ended the reply."""
    return (message.get("stop_reason") or message.get("finish_reason")) in _TOKEN_LIMITS


def spoken_blocks(message: Record) -> list[Any]:
    """The blocks of a message, less those that hold reasoning."""
    return [
        block
        for block in _listed(message.get("content") or message.get("refusal") or [])
        if not (isinstance(block, dict) and (block.get("type") in _REASONING or block.get("thought")))
    ]


def message_text(message: Record) -> str:
    """A message's words and its tool calls, each written as `name(arguments)`."""
    parts = [*spoken_blocks(message), *_listed(message.get("tool_calls") or [])]
    return "\n".join(map(_block_text, parts))


def _is_item(item: Any) -> bool:
    """A message with a `type` in place of its role is another library's, and whose it is can't be told."""
    if not isinstance(item, dict):
        return False
    kind = item.get("type")
    return "role" in item or (isinstance(kind, str) and (kind == "reasoning" or "content" not in item))


def _item_as_message(item: Record) -> Record | None:
    """None for an item that is neither said nor seen, such as a list of tools."""
    if "role" in item:
        return item
    kind = item["type"]
    if kind.endswith(("_output", "_response")):
        return {"role": "tool", "content": item.get("output", [item])}
    if kind.endswith(("_call", "_request")) or kind in ("reasoning", "program"):
        return {"role": "assistant", "content": [item]}
    return None


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _block_text(block: Any) -> str:
    match block:
        case str(text) | {"text": str(text)} | {"refusal": str(text)}:
            return text
        case (
            {"function": {"name": name, "arguments": arguments}}
            | {"function": str(name), "arguments": arguments}
            | {"name": name, "arguments": arguments}
            | {"name": name, "input": arguments}
        ):
            return f"{name}({arguments if isinstance(arguments, str) else _as_json(arguments)})"
        case {"type": "tool_result"}:
            return message_text(block)
        case {"type": str(kind)} if kind in (*_MEDIA, *_FILES):
            return f"[{kind}]"
        case {"type": str(kind)} if kind.endswith("_call"):
            return f"{kind}({_as_json({key: block[key] for key in block if key not in _BOOKKEEPING})})"
        case _:
            return _as_json(block)


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
