"""Simulated Trial and Error's queries and API descriptions. Each file is one object, by API name."""

import re
from collections.abc import Iterator
from typing import Any

from ..common.errors import InputError
from .call import Call
from .files import Record, arguments_in, member
from .items import Item
from .matching import Accepted
from .tools import Tool
from .values import read_value

_PROSE_ENDS = re.compile(r"Your input should be a json|The Action to trigger this API")
_PROSE_ARGUMENT = re.compile(r'"(\w+)" : (\w+)')


def holds_queries(record: Record) -> bool:
    queries = next(iter(record.values()), None)
    return isinstance(queries, list) and any(isinstance(q, dict) and "action_input" in q for q in queries)


def holds_descriptions(record: Record) -> bool:
    text = next(iter(record.values()), None)
    return isinstance(text, str) and ('"required_parameters"' in text or bool(_PROSE_ENDS.search(text)))


def read_items(record: Record) -> Iterator[Item]:
    for api in record:
        for number, query in enumerate(member(record, api, list)):
            call = Call(member(query, "action", str), arguments_in(query, "action_input"))
            tool = read_tool(call.name, member(query, "api_descriptions", str).partition("Description: ")[2])
            yield Item(f"{api}/{number}", member(query, "query", str), (tool,), (Accepted.only(call, "ste"),))


def read_tool(name: str, text: str) -> Tool:
    """A description is JSON, or prose that lists its arguments as `"days" : integer`."""
    if not text.startswith("{"):
        description, *rest = _PROSE_ENDS.split(text)
        properties = {key: {"type": kind} for key, kind in _PROSE_ARGUMENT.findall("".join(rest))}
        return _tool(name, description, properties, list(properties))
    try:
        described = read_value(text)[0]
    except ValueError as error:
        raise InputError(f"the description of {name!r} is not valid JSON ({error}). Mend it.") from None
    required, optional = (member(described, f"{kind}_parameters", list) for kind in ("required", "optional"))
    properties = {
        member(each, "name", str): {key: each[key] for key in ("type", "description") if each.get(key)}
        for each in required + optional
    }
    return _tool(name, described.get("description"), properties, list({e["name"]: None for e in required}))


def _tool(name: str, description: Any, properties: Record, required: list[str]) -> Tool:
    parameters = {"type": "object", "properties": properties, "required": required}
    return Tool.of({"name": name, "description": description, "parameters": parameters}).closed()
