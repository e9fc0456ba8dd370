"""Tools and requests of our own making."""

import json

from hypothesis import strategies as st

TRIP = {
    "type": "function",
    "function": {
        "name": "book_trip",
        "description": "Book a trip.",
        "parameters": {
            "type": "object",
            "properties": {
                "mode": {"enum": ["train", "plane"], "description": "How to go."},
                "seat": {"type": "string"},
                "coach": {"type": "integer"},
                "legs": {"type": "array", "items": {"$ref": "#/$defs/leg"}},
            },
            "required": ["mode", "legs"],
            "if": {"properties": {"mode": {"const": "train"}}},
            "then": {"required": ["coach"]},
            "$defs": {
                "leg": {"type": "object", "properties": {"to": {"type": "string"}}, "required": ["to"]}
            },
        },
    },
}
WEATHER = {
    "name": "weather",
    "parameters": {"properties": {"city": {"type": "string"}}, "required": ["city"]},
}
REQUESTS = [
    {
        "id": "trip",
        "request": "A train to Köln, in coach 4.",
        "tools": [TRIP, WEATHER],
        "calls": [
            {"name": "book_trip", "arguments": {"mode": "train", "coach": 4, "legs": [{"to": "Köln"}]}}
        ],
    },
    {
        "id": "chain",
        "request": "The weather in Oslo, in Bergen, and in the town nearest Bergen.",
        "tools": [WEATHER],
        "calls": [
            {"name": "weather", "arguments": {"city": "Oslo"}},
            {"name": "weather", "arguments": {"city": "Bergen"}, "label": "west"},
            {"name": "weather", "arguments": {"city": "$west.near[0].name$"}},
        ],
    },
]

texts = st.text(st.sampled_from('aZ 0"\\\n/~{}[],:é語😀'), max_size=6)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=8,
)
arguments = st.dictionaries(texts, values, max_size=4)


def write(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records), "utf-8")
    return path
