"""NESTFUL's sequences of calls, and the specifications of their tools."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from .files import Record, file_named, member, stem
from .items import Item
from .messages import read_calls
from .tools import Tool

_INPUTS = ("query_parameters", "path_parameters", "parameters", "arguments")
_KEPT = ("type", "description", "items", "properties", "format", "default", "enum")


def specifications_of(data: Path) -> Path | None:
    """`X-spec.json` goes with `X-data.json`."""
    name = stem(data)
    return file_named(data.parent, name.removesuffix("-data") + "-spec") if name.endswith("-data") else None


def read_item(record: Record, name: str, known: Sequence[Tool]) -> Item:
    """An item that offers the tools that it calls.

    Where tools share a name, the one that lists most of the call's arguments is taken.
    """
    output = member(record, "output", list)
    calls = read_calls([call for call in output if member(call, "name", str) != "var_result"])
    tools = {
        call.name: max(
            named, key=lambda tool: len(call.arguments.keys() & tool.parameters.get("properties", ()))
        )
        for call in calls
        if (named := [tool for tool in known if tool.name == call.name])
    }
    # By name, so that their order doesn't give away that of the calls.
    return Item(name, member(record, "input", str), tuple(tools[key] for key in sorted(tools)), calls)


def read_tool(record: Record) -> Tool:
    inputs = {
        name: member(record[key], name, dict)
        for key in _INPUTS
        if record.get(key)
        for name in member(record, key, dict)
    }
    parameters = {
        "type": "object",
        "properties": {name: _schema(each) for name, each in inputs.items()},
        "required": [name for name, each in inputs.items() if each.get("required")],
    }
    tool = Tool.of(record | {"parameters": parameters})
    return replace(tool, returns=tuple(member(record, "output_parameters", dict)))


def _schema(given: Record) -> Record:
    allowed = given.get("allowed_values")
    listed = {"enum": allowed} if allowed and isinstance(allowed, list) else {}
    return {key: given[key] for key in _KEPT if key in given} | listed
