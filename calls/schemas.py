"""Walking a JSON Schema, and turning the dialects of public data sets into one."""

from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

from ..common.errors import InputError

Schema = dict[str, Any]

_TYPES = {
    **{name: name for name in ("object", "array", "string", "number", "integer", "boolean", "null")},
    **{"dict": "object", "tuple": "array", "list": "array", "float": "number", "int": "integer"},
    **{"str": "string", "bool": "boolean", "enum": "string", "date (yyyy-mm-dd)": "string"},
}
_BY_NAME = ("properties", "patternProperties", "dependentSchemas", "dependencies", "$defs", "definitions")
_LISTED = ("allOf", "anyOf", "oneOf", "prefixItems")
_SINGLE = ("items", "additionalProperties", "unevaluatedProperties", "contains", "not", "if", "then", "else")


def transformed(schema: Any, change: Callable[[Schema], Schema]) -> Any:
    """`change` applied to every schema within, and not to a property that is merely named like a keyword."""
    if isinstance(schema, list):
        return [transformed(each, change) for each in schema]
    if not isinstance(schema, dict):
        return schema
    schema = dict(change(schema))
    for keyword in schema.keys() & {*_LISTED, *_SINGLE}:
        schema[keyword] = transformed(schema[keyword], change)
    for keyword in schema.keys() & _BY_NAME:
        schema[keyword] = {name: transformed(each, change) for name, each in schema[keyword].items()}
    return schema


def standard(root: Any) -> Schema:
    """The schema with JSON Schema's own type names. Its shape is checked as far as our code relies on it."""

    def standardise(schema: Schema) -> Schema:
        _check_shape(schema)
        if "$ref" in schema:
            target(schema["$ref"], root)
        names = schema.get("type", [])
        names = [str(name).lower() for name in (names if isinstance(names, list) else [names])]
        if not names or "any" in names:
            return {keyword: value for keyword, value in schema.items() if keyword != "type"}
        if unknown := [name for name in names if name not in _TYPES]:
            raise InputError(
                f"{unknown[0]!r:.40} is not a type. Use JSON Schema's, such as string or object."
            )
        types = [_TYPES[name] for name in names]
        return schema | {"type": types if len(types) > 1 else types[0]}

    if not isinstance(root, dict):
        raise InputError(f"its parameters are {root!r:.40}. Give a JSON Schema object.")
    return transformed(root, standardise)


def target(reference: Any, root: Schema) -> Any:
    """What a `$ref` points at. Only a pointer into the same schema is followed, so nothing is ever fetched."""
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        raise InputError(
            f"the $ref {reference!r:.80} is not followed. Copy it into $defs, and use #/$defs/NAME."
        )
    found: Any = root
    for part in unquote(reference).split("/")[1:]:
        key = part.replace("~1", "/").replace("~0", "~")
        try:
            found = found[int(key) if isinstance(found, list) else key]
        except (LookupError, TypeError, ValueError):
            raise InputError(f"the $ref {reference!r:.80} points at nothing. Add it to the schema.") from None
    return found


def _check_shape(schema: Schema) -> None:
    shapes = {**dict.fromkeys((*_BY_NAME, "dependentRequired"), dict), **dict.fromkeys(_LISTED, list)}
    for keyword, kind in {**shapes, "required": list, "enum": list}.items():
        if not isinstance(schema.get(keyword, kind()), kind):
            wanted = "a list" if kind is list else "an object"
            raise InputError(f"`{keyword}` is {schema[keyword]!r:.40}. JSON Schema wants {wanted} there.")
    if not all(isinstance(name, str) for name in schema.get("required", ())):
        raise InputError(f"`required` is {schema['required']!r:.40}. List the names of fields there.")
