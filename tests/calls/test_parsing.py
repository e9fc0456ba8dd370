import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from foresay.calls.call import Call
from foresay.calls.parsing import UnreadableCall, field_spans, parse_call, read_call
from tests.calls.samples import arguments, texts


def test_objects_and_lists_of_objects_are_taken_apart_and_other_lists_are_not():
    call = Call("f", {"a/b": {"c": [1, 2], "d": {}}, "legs": [{"to": "x"}, 5]})
    assert call.fields == {
        "/name": "f",
        "/arguments/a~1b/c": [1, 2],
        "/arguments/a~1b/d": {},
        "/arguments/legs/0/to": "x",
        "/arguments/legs/1": 5,
    }


@given(
    texts,
    arguments,
    st.booleans(),
    st.sampled_from([None, 0, 2]),
    st.sampled_from(["arguments", "parameters"]),
)
def test_each_span_holds_exactly_its_fields_value(name, given, escaped, indent, key):
    text = f"Sure: {json.dumps({key: given, 'name': name}, ensure_ascii=escaped, indent=indent)} {{}}"
    call, spans = read_call(text)
    assert call == Call(name, given)
    found = {
        field: json.loads(text[start - isinstance(call.fields[field], str) : end])
        for field, (start, end) in spans.items()
    }
    assert found == call.fields


@given(arguments, st.data())
def test_damaged_text_gives_a_call_with_a_span_for_each_field_or_nothing(given, data):
    text = data.draw(
        st.sampled_from([str(Call("f", given)), f"Action: f\nAction Input: {json.dumps(given)}"])
    )
    start = data.draw(st.integers(0, len(text)))
    text = text[:start] + data.draw(texts) + text[start + data.draw(st.integers(0, 3)) :]
    call = parse_call(text)
    assert field_spans(text).keys() == (call.fields if call else {}).keys()


@pytest.mark.parametrize("name", ["Maps%%Find a place", " <tool_Maps%%Find a place> "])
def test_the_action_and_input_form_is_read_up_to_the_end_of_its_object(name):
    text = f'Thought: hm\nAction: {name}\nAction Input: {{"q": "}}"}}\nObservation: {{"found": 1}}'
    call, spans = read_call(text)
    assert call == Call("Maps%%Find a place", {"q": "}"})
    assert text[slice(*spans["/name"])] == call.name


@pytest.mark.parametrize(
    ("written", "cause"),
    [
        ('{"a": 1, "a": 2}', "same key twice"),
        ('{"a": ["\\ud83d"]}', "half of a character"),
        ('{"a": NaN}', "finite"),
        ('{"a": 1e999}', "finite"),
        ('{"a": __import__("os")}', "not valid JSON"),
        ('"{}"', "an object"),
        ('{"a": ' + "[" * 70 + "]" * 70 + "}", "nests more than 64"),
        ('{"a": ' + "[" * 90_000, "not valid JSON"),
        ('{"a": "' + "x" * 100_000 + '"}', "characters long"),
    ],
    ids=range(9),
)
def test_what_is_not_strict_json_within_the_limits_is_no_call(written, cause):
    with pytest.raises(UnreadableCall, match=cause):
        read_call(f'{{"name": "f", "arguments": {written}}}')
