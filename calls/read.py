"""A file or folder of requests or tools, in any form that we know. A record's keys tell which."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from ..common.errors import InputError
from . import bfcl, nestful, ste
from .files import Record, at, json_files, member, read_records, stem
from .items import Item
from .messages import read_calls, read_conversation
from .tools import Tool


def read_data(path: str | Path, tools: str | Path | None = None) -> list[Item] | list[Tool]:
    """The file's requests, or its tools if it has only those. A request that lists no tools gets `tools`."""
    path = Path(path).expanduser()
    shared = read_tools(tools) if tools else ()
    files = json_files(path) if path.is_dir() else [path]
    found = [each for file in files for each in _File(file, shared).read()]
    if not found:
        raise InputError(
            f"{path} holds no request and no tool. Name a JSON or JSON Lines file, or its folder."
        )
    items = [each for each in found if isinstance(each, Item)]
    for name, count in Counter(item.id for item in items).most_common(1):
        if count > 1:
            raise InputError(f"{path}: {count} requests have the id {name!r}. Give each its own.")
    return items or [each for each in found if isinstance(each, Tool)]


def read_items(path: str | Path, tools: str | Path | None = None) -> list[Item]:
    items = [each for each in read_data(path, tools) if isinstance(each, Item)]
    if not items:
        raise InputError(f"{path} holds tools and no request. Name a file of requests.")
    return items


def read_tools(path: str | Path) -> tuple[Tool, ...]:
    tools = tuple(each for each in read_data(path) if isinstance(each, Tool))
    if not tools:
        raise InputError(f"{path} holds requests. Name a file that lists only tools.")
    return tools


class _File:
    def __init__(self, path: Path, shared: tuple[Tool, ...]) -> None:
        self._path, self._shared = path, shared

    def read(self) -> Iterator[Item | Tool]:
        for number, (where, record) in enumerate(read_records(self._path)):
            with at(where):
                name = record.get("id")
                yield from self._recognise(
                    record, f"{stem(self._path)}/{number}" if name is None else str(name)
                )

    def _recognise(self, record: Record, name: str) -> Iterator[Item | Tool]:
        if "request" in record or "messages" in record:
            yield self._own_item(record, name)
        elif "question" in record:
            yield bfcl.read_item(record, self._bfcl_answers)
        elif "input" in record and "output" in record:
            yield nestful.read_item(record, name, self._shared or self._nestful_tools)
        elif "output_parameters" in record:
            yield nestful.read_tool(record)
        elif ste.holds_queries(record):
            yield from ste.read_items(record)
        elif ste.holds_descriptions(record):
            yield from (ste.read_tool(api, member(record, api, str)) for api in record)
        elif "name" in record or "function" in record:
            yield Tool.of(record)
        elif record.keys() == {"tools"}:
            yield from map(Tool.of, member(record, "tools", list))
        else:
            raise InputError(
                f"a record with the keys {list(record)!r:.80} is neither a request nor a tool. "
                "A request has `request` or `messages`, and a tool has `name` and `parameters`."
            )

    def _own_item(self, record: Record, name: str) -> Item:
        given = {key: value for key, value in record.items() if value is not None}
        tools = tuple(map(Tool.of, member(given, "tools", list))) if "tools" in given else self._shared
        request, calls = (
            read_conversation(given) if "messages" in given else (member(given, "request", str), ())
        )
        item = Item(name, request, tools, calls)
        if not request.strip():
            raise InputError("the request is empty. Fill it in, or remove the record.")
        if "accepted" in given:
            return replace(item, calls=bfcl.read_accepted(member(given, "accepted", list), tools, "exact"))
        if stray := given.keys() & {"call", "tool_call", "tool_calls", "answer", "answers", "ground_truth"}:
            raise InputError(f"`{stray.pop()}` would be ignored. List the right calls under `calls`.")
        return replace(item, calls=read_calls(member(given, "calls", list))) if "calls" in given else item

    @cached_property
    def _bfcl_answers(self) -> dict[str, list] | None:
        return bfcl.read_answers(self._path)

    @cached_property
    def _nestful_tools(self) -> tuple[Tool, ...]:
        beside = nestful.specifications_of(self._path)
        return read_tools(beside) if beside else ()
