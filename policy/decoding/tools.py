"""The tools that an observation offers: through the model's own chat template, or as a short list."""

import json
import re
from collections.abc import Callable
from typing import Any

from jinja2 import TemplateError

from ...episodes.messages import Message, decode_messages, join_messages
from ...episodes.reply import TAGS, Frame

Tools = tuple[dict[str, Any], ...]  # In the form that OpenAI's API takes.

_OFFER = re.compile(r"<tools>(\[.*\])</tools>\n")
_NAME, _ARGUMENTS = "sample_tool", {"sample_key": "sample_value"}
SAMPLE_TOOL = {
    "type": "function",
    "function": {
        "name": _NAME,
        "description": "Any.",
        "parameters": {
            "type": "object",
            "properties": {"sample_key": {"type": "string", "description": "Any."}},
        },
    },
}
_SHOWN_IN_THE_TYPE = {
    "type",
    "properties",
    "required",
    "items",
    "enum",
    "description",
    "additionalProperties",
}


def split_tools(observation: str) -> tuple[Tools, str]:
    """The tools that an observation offers, and the rest of it.

    An offer is `<tools>[...]</tools>` on the first line of the text, or of one of its messages.
    """
    return _take_offer(observation, lambda _, rest: rest)


def with_tools_listed(observation: str) -> str:
    """For a model with no template for them. A signature takes about half the tokens of its JSON Schema."""

    def listed(tools: Tools, rest: str) -> str:
        return "\n".join(["Tools:", *map(_signature, tools), f"Request: {rest}"])

    tools, rewritten = _take_offer(observation, listed)
    return rewritten if tools else observation


def _take_offer(observation: str, rewrite: Callable[[Tools, str], str]) -> tuple[Tools, str]:
    """Find the offer, and rewrite its message from the tools and the text that follows them."""
    messages = list(decode_messages(observation))
    for index, message in enumerate(messages):
        if message.role == "tool" or not (offer := _OFFER.match(message.content)):
            continue
        try:
            tools = tuple(json.loads(offer[1]))
            list(map(_signature, tools))
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            continue  # This is another environment's text, which only looks like an offer.
        messages[index] = Message(message.role, rewrite(tools, message.content[offer.end() :]))
        return tools, join_messages(messages)
    return (), observation


def native_frame(tokenizer: Any) -> Frame:
    """How its chat template writes a call, found by having it write one. Our own tags unless that is JSON."""
    call = {"id": "sample123", "type": "function", "function": {"name": _NAME, "arguments": _ARGUMENTS}}

    def render(*reply: dict[str, Any]) -> str:
        messages = [{"role": "user", "content": "?"}, *({"role": "assistant", **each} for each in reply)]
        return tokenizer.apply_chat_template(messages, tools=[SAMPLE_TOOL], tokenize=False)

    try:
        offered, called = render(), render({"content": "", "tool_calls": [call]})
        before, _, after = render({"content": "\N{PILCROW SIGN}"}).rpartition("\N{PILCROW SIGN}")
    except (TemplateError, TypeError, ValueError):
        return TAGS
    before = before if called.startswith(before) else before.rstrip()  # Some put a space only before text.
    body = called.removeprefix(before).removesuffix(after)
    written = re.search(rf'\{{\s*"name":\s*"{_NAME}",\s*"(arguments|parameters)":.*\}}', body, re.DOTALL)
    if _NAME not in offered or not called.startswith(before) or not written:
        return TAGS
    return Frame(body[: written.start()], body[written.end() :], written[1])


def _signature(tool: dict[str, Any]) -> str:
    function = tool["function"]
    parameters = function.get("parameters", {})
    return f"{function['name']}({_fields(parameters)}){_notes(parameters)}{_described(function)}"


def _fields(schema: dict[str, Any]) -> str:
    required = schema.get("required", ())
    properties = dict.fromkeys(required, True) | schema.get("properties", {})
    names = [*schema.get("properties", ()), *(n for n in required if n not in schema.get("properties", ()))]
    return ", ".join(f"{n}{'' if n in required else '?'}: {_type(properties[n])}" for n in names)


def _type(schema: Any) -> str:
    if not isinstance(schema, dict):
        return "any" if schema is True else json.dumps(schema)
    kinds = schema.get("type", "object" if "properties" in schema else "any")
    shapes = {"array": f"[{_type(schema.get('items', True))}]", "object": f"{{{_fields(schema)}}}"}
    options = [str(shapes.get(kind, kind)) for kind in (kinds if isinstance(kinds, list) else [kinds])]
    if "enum" in schema:
        options = [json.dumps(each, ensure_ascii=False) for each in schema["enum"]]
    return f"{'|'.join(options)}{_notes(schema)}{_described(schema)}"


def _notes(schema: dict[str, Any]) -> str:
    """Any other keyword, such as a default or a condition, stays as JSON."""
    rest = {keyword: value for keyword, value in schema.items() if keyword not in _SHOWN_IN_THE_TYPE}
    if isinstance(schema.get("additionalProperties"), dict):
        rest["additionalProperties"] = schema["additionalProperties"]
    return f" {json.dumps(rest, ensure_ascii=False)}" if rest else ""


def _described(schema: dict[str, Any]) -> str:
    return f" ({' '.join(str(schema['description']).split())})" if schema.get("description") else ""
