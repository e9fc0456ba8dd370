import pytest
from hypothesis import given
from hypothesis import strategies as st
from jsonschema import validate

from foresay.calls.call import Call
from foresay.calls.read import read_items
from foresay.calls.rebuild import STRATEGIES, Candidate, rebuild
from foresay.calls.tools import Tool
from foresay.common.errors import InputError
from tests.calls.samples import TRIP
from tests.test_docs import blocks

OPEN = [Tool.of({"name": name}) for name in "fg"]


def candidate(name="f", **scored):
    call = Call(name, {key: value for key, (value, _) in scored.items()})
    return Candidate(call, {"/name": 1.0, **{f"/arguments/{key}": s for key, (_, s) in scored.items()}})


def test_each_strategy_makes_its_own_choice():
    pool = [
        candidate(a=(1, 0.9), b=(1, 0.1)),
        candidate(a=(2, 0.2), b=(2, 0.8)),
        candidate(a=(3, 0.5), c=(3, 0.6)),
        candidate("g", a=(4, 1.0), b=(4, 0.0)),
    ]
    assert {strategy: rebuild(pool, OPEN, strategy).arguments for strategy in STRATEGIES} == {
        "call": {"a": 3, "c": 3},
        "values": {"a": 1, "b": 2},
        "fields": {"a": 1, "c": 3},
    }


def test_a_tie_goes_to_the_commoner_value_and_then_to_the_first():
    first, second = candidate(a=(1, -0.1)), candidate(a=(2, -0.1))
    assert rebuild([first, second], OPEN, "values") == first.call
    assert rebuild([first, second, second, second], OPEN, "values") == second.call


def test_a_value_that_would_break_a_condition_is_passed_over_and_the_others_are_still_taken():
    pool = [candidate("book_trip", mode=("plane", 0.1), seat=("1A", 0.1), legs=([], 1))]
    pool.append(candidate("book_trip", mode=("train", 0.9), seat=("2B", 0.9), coach=(1, 1), legs=([], 1)))
    assert rebuild(pool, [Tool.of(TRIP)], "values").arguments == {"mode": "plane", "seat": "2B", "legs": []}


@st.composite
def candidates(draw):
    name = draw(st.sampled_from(["book_trip", "twin", "unknown"]))
    marked = st.sampled_from([f"{name} 1", f"{name} 2", 3])
    legs = st.lists(st.fixed_dictionaries({"to": marked}), max_size=2) | marked
    optional = {"seat": marked, "coach": st.integers(0, 2)}
    modes = st.sampled_from(["train", "plane", "boat"])
    call = Call(name, draw(st.fixed_dictionaries({"mode": modes, "legs": legs}, optional=optional)))
    return Candidate(call, {field: draw(st.floats(-9, 1)) for field in call.fields})


@given(st.lists(candidates(), min_size=6, max_size=12), st.sampled_from(STRATEGIES))
def test_a_rebuilt_call_is_valid_and_holds_nothing_written_for_another_tool(pool, strategy):
    tools = [Tool.of(TRIP), Tool.of(TRIP["function"] | {"name": "twin"})]
    call = rebuild(pool, tools, strategy)
    if call is None:
        assert not any(e.call.name != "unknown" and tools[0].takes(e.call.arguments) for e in pool)
        return
    validate(call.arguments, TRIP["function"]["parameters"])
    assert [name for name in ("book_trip", "twin", "unknown") if name in str(call)] == [call.name]


def test_a_remote_reference_is_refused_and_never_fetched(monkeypatch):
    fetched = []
    monkeypatch.setattr("urllib.request.urlopen", fetched.append)
    remote = {"$ref": "http://schemas.invalid/a.json"}
    with pytest.raises(InputError, match="is not followed"):
        Tool.of({"name": "f", "parameters": {"properties": {"a": remote}}})
    with pytest.raises(InputError, match="out of the schema"):
        Tool("f", "", remote).takes({})
    assert not fetched


@pytest.mark.parametrize(
    ("schema", "cause"), [({"$ref": "#"}, "only to itself"), ({"minimum": "3"}, "minimum")]
)
def test_a_broken_schema_is_the_users_fault_not_the_calls(schema, cause):
    with pytest.raises(InputError, match=cause):
        Tool.of({"name": "f", "parameters": schema}).takes({})


def test_the_manuals_examples_work_as_they_stand(tmp_path, capsys):
    [example] = blocks("tool-calls.md", "python")
    exec(example, {})
    assert example.endswith(f"# {capsys.readouterr().out}")
    (tmp_path / "requests.json").write_text(blocks("tool-calls.md", "json")[0])
    [item] = read_items(tmp_path / "requests.json")
    assert item.tools[0].takes(item.calls[0].shortest.arguments)
