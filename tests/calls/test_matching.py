import json
import lzma
from collections import Counter
from itertools import permutations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from foresay.calls.bfcl import read_accepted
from foresay.calls.call import Call
from foresay.calls.items import Item, Progress
from foresay.calls.matching import Accepted
from foresay.calls.parsing import parse_call
from foresay.calls.read import read_items
from foresay.calls.tools import Tool
from tests.calls.samples import WEATHER, arguments


def as_json(value):
    """Equal only where JSON values are: 1 and 1.0, but not 1 and true."""
    return json.loads(json.dumps(value).replace("true", "[[[[[[1]]]]]]").replace("false", "[[[[[[0]]]]]]"))


@given(arguments, arguments)
def test_a_call_is_right_only_if_it_equals_the_accepted_one_and_every_field_gets_a_mark(accepted, other):
    for written in (accepted, other, accepted | other):
        marks = Accepted.only(Call("f", accepted)).mark(Call("f", written))
        assert marks.right == (as_json(written) == as_json(accepted))
        assert marks.fields.keys() == Call("f", written).fields.keys()


def test_nested_fields_are_marked_one_by_one():
    accepted = Accepted.only(
        Call("f", {"who": {"name": "Ada", "age": 36}, "legs": [{"to": "A"}, {"to": "B"}]})
    )
    marks = accepted.mark(Call("f", {"who": {"name": "Ada", "age": 37, "hat": 1}, "legs": [{"to": "A"}]}))
    assert [field for field, right in marks.fields.items() if not right] == [
        "/arguments/who/age",
        "/arguments/who/hat",
    ]
    assert marks.missing == ("/arguments/legs/1",)
    assert not any(accepted.mark(Call("g", accepted.shortest.arguments)).fields.values())


@pytest.mark.parametrize(
    ("written", "right"),
    [
        ({"city": "new-york"}, True),
        ({"city": "NYC", "days": 1.0, "range": {"low": 2}}, True),
        ({"city": "NYC", "days": True}, False),
        ({"city": "NYC", "days": "1"}, False),
        ({"city": "NYC", "days": ""}, False),
        ({"city": "NYC", "range": {"high": 9}}, False),
        ({}, False),  # its schema requires the city
    ],
)
def test_bfcl_accepts_any_listed_value_whatever_its_case_and_punctuation(written, right):
    choices = {"city": ["New York", "NYC", ""], "days": ["", 1], "range": ["", {"low": [2], "high": ["", 9]}]}
    [accepted] = read_accepted([{"weather": choices}], [Tool.of(WEATHER)])
    assert accepted.mark(Call("weather", written)).right == right


def disagreement(record, accepted):
    """Why our mark differs from that of STE's authors, by the evidence in their record. None if it doesn't."""
    output = record["model_output"]
    call = parse_call(output)
    marks = accepted.mark(call) if call else None
    if bool(marks and marks.right) == bool(record.get("args_correct")):
        return None
    if marks.right and record["no_call"]:
        assert output.index("Final Answer:") < output.index("Action Input:")
        return "call after Final Answer"
    if marks.right and record["err"]:
        rest = output.partition("Action Input:")[2]
        rest = rest[json.JSONDecoder().raw_decode(rest, rest.index("{"))[1] :]
        assert "}" in rest or "Action Input:" in rest
        return "more braces or calls follow"
    if call.name != accepted.name:
        return "another name"
    if "chatgpt_args_jud" in record:
        return "judge rejected" if marks.right else "judge accepted"
    if not marks.right and accepted.mark(Call(call.name, without_extras(call, accepted))).right:
        return "extra arguments"
    return "against their own rule"


def without_extras(call, accepted):
    return {key: value for key, value in call.arguments.items() if key in accepted.arguments}


def test_every_disagreement_with_stes_saved_grades_has_its_cause(public_data):
    causes = Counter()
    for path in (public_data / "ste" / "saved_results").iterdir():
        records = [
            each for queries in json.loads(lzma.decompress(path.read_bytes())).values() for each in queries
        ]
        causes.update(
            disagreement(r, item.calls[0]) for r, item in zip(records, read_items(path), strict=True)
        )
    assert causes == {
        None: 1449,
        "judge accepted": 113,
        "extra arguments": 105,
        "more braces or calls follow": 86,
        "against their own rule": 20,
        "another name": 14,
        "call after Final Answer": 10,
        "judge rejected": 3,
    }


def progress_after(accepted, calls):
    progress = Progress(Item("only", "Do it.", (), tuple(accepted)))
    for call in calls:
        _, progress = progress.after(call)
    return progress


@given(st.lists(st.tuples(st.sets(st.integers(0, 2), min_size=1), st.integers(0, 2)), min_size=1, max_size=5))
def test_calls_win_exactly_when_each_can_be_paired_with_an_accepted_one(drawn):
    choices, written = zip(*drawn, strict=True)
    accepted = [Accepted("f", {"x": sorted(each)}) for each in choices]
    can_pair = any(all(map(set.__contains__, order, written)) for order in permutations(choices))
    assert progress_after(accepted, [Call("f", {"x": x}) for x in written]).done == can_pair


def test_a_later_reference_decides_which_of_two_equal_calls_was_meant():
    accepted = [Accepted("f", {}), Accepted("f", {}), Accepted("g", {"x": ["$var2$"]})]
    assert progress_after(accepted, [Call("f", {}), Call("g", {"x": "$var1$"}), Call("f", {})]).done


def test_equal_calls_keep_one_assignment():
    assert len(progress_after([Accepted("f", {})] * 30, [Call("f", {})] * 15).assignments) == 1
