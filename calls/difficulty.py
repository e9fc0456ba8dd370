"""How hard a tool's schema makes a call: how deep its required fields nest, and how many depend on others."""

from collections.abc import Callable, Iterator
from typing import Any

from ..common.errors import InputError
from .schemas import Schema, target
from .values import MAX_DEPTH

_SAME_OBJECT = ("allOf", "anyOf", "oneOf")


def required_depth(root: Schema) -> int:
    """How deeply required fields nest: 0 for none, and 1 for flat ones. A list adds no level of its own."""

    def depth(schema: Schema, inside: Callable[[Any], int]) -> int:
        parts = _parts(schema, root)
        required = {name for part in parts for name in part.get("required", ())}
        nested = [inside(each) for name, each in _properties(parts) if name in required]
        return max([bool(required) + max(nested, default=0), *map(inside, _items(parts))])

    return _measure(root, depth)


def dependent_fields(root: Schema) -> int:
    """The fields, at any depth, whose presence or allowed values depend on a sibling field."""

    def count(schema: Schema, inside: Callable[[Any], int]) -> int:
        parts = _parts(schema, root)
        nested: dict[str, int] = {}
        for name, each in _properties(parts):
            nested[name] = max(nested.get(name, 0), inside(each))
        here = {name for part in parts for name in _dependent(part, root)}
        return len(here) + sum(nested.values()) + sum(map(inside, _items(parts)))

    return _measure(root, count)


def _measure(root: Schema, rule: Callable[[Schema, Callable[[Any], int]], int]) -> int:
    """Each schema is measured once, so one that is shared costs nothing more, and one that holds itself ends."""
    known: dict[int, int] = {}

    def inside(schema: Any, level: int) -> int:
        if level > MAX_DEPTH:
            raise InputError(f"its fields nest more than {MAX_DEPTH} deep. Flatten the schema.")
        if isinstance(schema, dict) and id(schema) not in known:
            known[id(schema)] = 0
            known[id(schema)] = rule(schema, lambda child: inside(child, level + 1))
        return known.get(id(schema), 0)

    return inside(root, 0)


def _parts(schema: Any, root: Schema, branching: bool = True) -> list[Schema]:
    """The schemas that describe the same value as this one: always, or with `branching` in some case."""
    parts, waiting = {}, [schema]
    while waiting:
        if not isinstance(part := waiting.pop(), dict) or id(part) in parts:
            continue
        parts[id(part)] = part
        waiting += [target(part["$ref"], root)] if "$ref" in part else []
        waiting += [each for key in (_SAME_OBJECT if branching else ["allOf"]) for each in part.get(key, ())]
        if branching:
            waiting += [part.get("then"), part.get("else"), *_conditional(part).values()]
    return list(parts.values())


def _conditional(schema: Schema) -> dict[str, Any]:
    """The conditions of a schema, by the field that triggers each. One is a list of names, or a schema."""
    keywords = ("dependencies", "dependentRequired", "dependentSchemas")
    return {name: then for keyword in keywords for name, then in schema.get(keyword, {}).items()}


def _properties(parts: list[Schema]) -> list[tuple[str, Any]]:
    return [pair for part in parts for pair in part.get("properties", {}).items()]


def _items(parts: list[Schema]) -> Iterator[Any]:
    for part in parts:
        items = part.get("items")
        yield from [*part.get("prefixItems", ()), *(items if isinstance(items, list) else [items])]


def _names(schema: Any, root: Schema) -> set[str]:
    if isinstance(schema, list):
        return set(map(str, schema))
    parts = _parts(schema, root)
    parts += [each for part in parts for each in _parts(part.get("not"), root)]
    return {name for part in parts for name in (*part.get("required", ()), *part.get("properties", ()))}


def _dependent(schema: Schema, root: Schema) -> Iterator[str]:
    for trigger, then in _conditional(schema).items():
        yield from _names(then, root) - {trigger}
    if "if" in schema:
        ruled = _names(schema.get("then"), root) | _names(schema.get("else"), root)
        yield from ruled - _names(schema["if"], root)
    for keyword in ("oneOf", "anyOf"):
        yield from _of_variants([_parts(each, root, branching=False) for each in schema.get(keyword, ())])


def _of_variants(variants: list[list[Schema]]) -> set[str]:
    """Where a field's value tells the variants apart, the other fields on which they differ."""
    views = [
        (dict(_properties(parts)), {name for part in parts for name in part.get("required", ())})
        for parts in variants
    ]
    views = [(fields, required) for fields, required in views if fields or required]
    names = {name for fields, required in views for name in (*fields, *required)}
    differing = {
        name
        for name in names
        if len({repr((fields.get(name), name in required)) for fields, required in views}) > 1
    }
    tags = {name for name in differing if all(_is_fixed(fields.get(name)) for fields, _ in views)}
    return differing - tags if tags else set()


def _is_fixed(schema: Any) -> bool:
    return isinstance(schema, dict) and ("const" in schema or "enum" in schema)
