"""A tool: its name, and the JSON Schema of its arguments."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from ..common.errors import InputError
from .call import Call
from .schemas import Schema, standard, transformed


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: Schema
    returns: tuple[str, ...] = ()  # the keys of its result, where later calls can refer to them

    @classmethod
    def of(cls, record: Any) -> Self:
        """From OpenAI's form, with or without its `function` wrapper. Anthropic's and MCP's keys do too."""
        record = record.get("function", record) if isinstance(record, dict) else record
        if not isinstance(record, dict) or not isinstance(record.get("name"), str):
            raise InputError(f"{record!r:.60} is not a tool. Give it a `name` and `parameters`.")
        given = [record[key] for key in ("parameters", "input_schema", "inputSchema") if record.get(key)]
        try:
            parameters = standard(given[0] if given else {"type": "object", "properties": {}})
        except InputError as error:
            raise InputError(f"tool {record['name']!r:.80}: {error}") from None
        return cls(record["name"], str(record.get("description") or "").strip(), parameters)

    def closed(self) -> Self:
        """The same tool, but refusing any argument that it doesn't list."""
        return replace(self, parameters=self.parameters | {"additionalProperties": False})

    def undescribed(self) -> Self:
        def bare(schema: Schema) -> Schema:
            return {keyword: value for keyword, value in schema.items() if keyword != "description"}

        return replace(self, description="", parameters=transformed(self.parameters, bare))

    def as_openai(self) -> dict[str, Any]:
        returns = f" Returns: {', '.join(self.returns)}." if self.returns else ""
        function = {"name": self.name, "description": (self.description + returns).strip()}
        return {"type": "function", "function": function | {"parameters": self.parameters}}

    def takes(self, arguments: Mapping[str, Any]) -> bool:
        """Whether the arguments are valid under the tool's schema."""
        from referencing.exceptions import Unresolvable

        try:
            return self._validator.is_valid(arguments)
        except (RecursionError, Unresolvable):
            raise InputError(
                f"tool {self.name!r}: a $ref leads only to itself, or out of the schema. Mend the schema."
            ) from None

    @cached_property
    def _validator(self) -> Any:
        """Made on first use: checking a schema takes milliseconds, and grading a file needs none."""
        from jsonschema import Draft202012Validator, SchemaError
        from jsonschema.validators import validator_for
        from referencing import Registry

        kind = validator_for(self.parameters, Draft202012Validator)
        try:
            kind.check_schema(self.parameters)
        except SchemaError as error:
            raise InputError(
                f"tool {self.name!r}: {error.json_path}: {error.message:.200}. Mend it."
            ) from None
        return kind(self.parameters, registry=Registry())  # the default registry would fetch a remote $ref


def is_valid(call: Call, tools: tuple[Tool, ...]) -> bool:
    return any(tool.name == call.name and tool.takes(call.arguments) for tool in tools)
