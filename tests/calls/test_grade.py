"""Reading requests and tools, and grading how hard they are."""

import gzip
import json
import re
import subprocess
import sys
from collections import Counter
from contextlib import suppress
from dataclasses import astuple

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from foresay import grade_calls
from foresay.calls.read import read_items
from foresay.common.errors import InputError
from foresay.scripts.cli import app
from tests.calls.samples import REQUESTS, TRIP, WEATHER, values, write


def measures(grades):
    return [astuple(grade)[1:6] for grade in grades]


def an_object(required=(), /, **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def test_the_command_prints_four_measures_and_a_level_and_loads_no_heavy_library(tmp_path):
    code = "import sys; from foresay.scripts.cli import app\n"
    code += "app(sys.argv[1:], standalone_mode=False); assert not {'torch', 'sklearn', 'polars'} & sys.modules.keys()"
    command = [sys.executable, "-c", code, "calls", "grade", write(tmp_path / "r.jsonl", REQUESTS), "--json"]
    printed = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    keys = ("nesting_depth", "dependent_fields", "carried_values", "carried_depth", "level")
    assert [[each[key] for key in keys] for each in printed] == [[2, 1, 0, 0, "medium"], [1, 0, 1, 3, "hard"]]


def test_tools_may_stand_in_a_file_of_their_own_and_a_missing_schema_is_reported(tmp_path):
    bare = write(tmp_path / "r.jsonl", [{k: v for k, v in each.items() if k != "tools"} for each in REQUESTS])
    tools = write(tmp_path / "tools.json", [[TRIP, WEATHER]])
    assert grade_calls(bare, tools) == grade_calls(write(tmp_path / "whole.jsonl", REQUESTS))
    assert measures(grade_calls(tools)) == [(2, 1, 0, 0, "medium"), (1, 0, 0, 0, "easy")]
    result = CliRunner().invoke(app, ["calls", "grade", str(bare)])
    assert "0 easy, 1 medium, 1 hard" in result.stdout
    assert "2 requests call a tool with no schema" in result.stderr


CARD, BANK = (
    an_object(["kind", key], kind={"const": key}, amount={}, **{key: {}}) for key in ("card", "iban")
)
SHARED = {f"d{n}": an_object("ab", **{key: {"$ref": f"#/$defs/d{n + 1}"} for key in "ab"}) for n in range(40)}


@pytest.mark.parametrize(
    ("schema", "depth", "dependent"),
    [
        (an_object(a=an_object("b", b={})), 0, 0),
        (an_object("a", a=an_object("b", b=an_object("c", c={}))), 3, 0),
        (an_object(["type", "if"], **{"type": {"type": "string"}, "if": {}, "required": {}}), 1, 0),
        (an_object(a={}, b={}, c={}) | {"dependentRequired": {"a": ["b", "c"], "b": ["c"]}}, 0, 2),
        (
            {"allOf": [{"if": an_object(a={"const": 1}), "then": an_object(b={}), "else": an_object("c")}]},
            1,
            2,
        ),
        (an_object(["pay"], pay={"oneOf": [CARD, BANK]}), 2, 2),
        (an_object(a={"anyOf": [an_object(b={}), {"type": "null"}]}), 0, 0),
        (an_object(["next"], next={"$ref": "#"}), 2, 0),
        ({"$ref": "#/$defs/d0", "$defs": SHARED | {"d40": {}}}, 40, 0),
    ],
)
def test_depth_follows_required_fields_and_dependence_follows_conditions(tmp_path, schema, depth, dependent):
    [grade] = grade_calls(write(tmp_path / "tool.json", [{"name": "f", "parameters": schema}]))
    assert (grade.nesting_depth, grade.dependent_fields) == (depth, dependent)


def test_every_reference_counts_and_neither_prices_nor_the_closing_entry_do(tmp_path):
    output = [
        {"name": "f", "arguments": {"price": "$100-$200", "early": "$var2.a$"}, "label": "var1"},
        {
            "name": "f",
            "arguments": {"a": "5 * $var1.Ask Price$ - $var1.Ask Price$", "b": ["$var1$"]},
            "label": "var2",
        },
        {"name": "var_result", "arguments": {"all": "$var2.a.b.c$"}},
    ]
    assert measures(grade_calls(write(tmp_path / "n.json", [{"input": "?", "output": output}]))) == [
        (1, 0, 3, 1, "hard")
    ]


def test_a_file_reads_the_same_however_it_was_saved(tmp_path):
    lines = [json.dumps(each) for each in REQUESTS]
    saved = {
        "windows.jsonl": ("\ufeff" + "\r\n\r\n".join(lines)).encode(),
        "list.json": json.dumps(REQUESTS, indent=2).encode(),
        "packed.jsonl.gz": gzip.compress("\n".join(lines).encode()),
    }
    for name, content in saved.items():
        (tmp_path / name).write_bytes(content)
        assert read_items(tmp_path / name) == read_items(write(tmp_path / "clean.jsonl", REQUESTS))


def test_an_openai_conversation_is_a_request(tmp_path):
    [call] = REQUESTS[0]["calls"]
    called = {"id": "1", "type": "function", "function": call | {"arguments": json.dumps(call["arguments"])}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": REQUESTS[0]["request"]}]},
        {"role": "assistant", "content": None, "tool_calls": [called]},
    ]
    chat = write(tmp_path / "chat.jsonl", [{"id": "trip", "messages": messages, "tools": [TRIP, WEATHER]}])
    assert read_items(chat) == read_items(write(tmp_path / "own.jsonl", REQUESTS[:1]))


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ('{"request": "Hi", "calls": [{"name": "f"}]}', ":2: `arguments` is missing"),
        ('{"request": "Hi", "calls": []}', ":2: its list of calls is empty"),
        ('{"request": "Hi", "answers": []}', ":2: `answers` would be ignored"),
        (
            '{"request": "Hi", "tools": [{"name": "f", "parameters": {"type": "strng"}}]}',
            "'strng' is not a type",
        ),
        ('{"query": "Hi"}', ":2: a record with the keys ['query'] is neither"),
        ('{"request": "Hi", "id": "trip"}', "2 requests have the id 'trip'"),
        ('{"request": "Hi', ":2: this is not valid JSON"),
        ("[" * 100 + "]" * 100, ":2: it nests more than 64 deep"),
    ],
    ids=range(8),
)
def test_a_fault_is_named_with_its_line(tmp_path, second, message):
    (tmp_path / "r.jsonl").write_text(f"{json.dumps(REQUESTS[0])}\n{second}")
    with pytest.raises(InputError, match=re.escape(message)):
        grade_calls(tmp_path / "r.jsonl")


SEEDS = [
    *REQUESTS,
    {
        "name": "f",
        "parameters": an_object(["pay"], pay={"oneOf": [CARD, BANK]}) | {"dependencies": {"a": ["b"]}},
    },
    {"request": "?", "tools": [WEATHER], "accepted": [{"weather": {"city": ["A", {"b": [1]}]}}]},
    {"id": "q", "question": [[{"role": "user", "content": "?"}]], "function": [WEATHER]},
    {"messages": [{"role": "user", "content": "?"}, {"tool_calls": [{"function": REQUESTS[1]["calls"][0]}]}]},
    {
        "name": "f",
        "arguments": {"a": {"required": True, "allowed_values": ["x"]}},
        "output_parameters": {"b": {}},
    },
    {"input": "?", "output": REQUESTS[1]["calls"]},
    {"f": [{"query": "?", "action": "f", "action_input": "{}", "api_descriptions": "Description: Any."}]},
]


def damaged(value, data):
    if not isinstance(value, dict | list) or not value or data.draw(st.integers(0, 5)) == 5:
        return data.draw(values)
    copy = value.copy()
    key = data.draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    copy[key] = damaged(value[key], data)
    return copy


@settings(max_examples=300)
@given(st.sampled_from(SEEDS), st.data())
def test_a_damaged_record_is_graded_or_refused_and_never_crashes(tmp_path_factory, record, data):
    path = tmp_path_factory.getbasetemp() / "damaged.json"
    assert grade_calls(write(path, [record]))
    with suppress(InputError):
        grade_calls(write(path, [damaged(record, data)]))


def test_the_public_files_are_read_as_they_are(public_data):
    counts = {
        "bfcl": 857,
        "ste": 600,
        "ste/API_descriptions.json.xz": 817,
        "nestful/executable-spec.json": 39,
    }
    assert {name: len(grade_calls(public_data / name)) for name in counts} == counts
    for path in (public_data / "nestful").glob("*-data.json"):
        calls = [json.dumps(item["output"][:-1]) for item in json.loads(path.read_bytes())]
        carried = [len(re.findall(r"\$var\d[^$]*\$", each)) for each in calls]
        assert [grade.carried_values for grade in grade_calls(path)] == carried
    assert Counter(bool(grade.missing_schemas) for grade in grade_calls(public_data / "nestful"))[True] == 8
