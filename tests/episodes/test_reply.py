import pytest
from hypothesis import given
from hypothesis import strategies as st

from foresay.episodes.reply import parse_reply


@pytest.mark.parametrize(
    ("text", "action", "confidence"),
    [
        ("<action>go north</action><conf>85</conf>", "go north", 0.85),
        ("Well.\n<action> go north\n</action>\n<conf> 7 % </conf> Done.", "go north", 0.07),
        ("<action>a</action><conf>100</conf>", "a", 1.0),
        ("<action>a</action><conf>00</conf>", "a", 0.0),
        ("<action>a</action><conf>72.5</conf>", "a", 0.725),
        ("<action>a</action><conf>101</conf>", "a", None),
        ("<action>a</action><conf>-5</conf>", "a", None),
        ("<action>a</action><conf>0.8</conf>", "a", None),
        ("<action>a</action><conf>high</conf><conf>50</conf>", "a", None),
        ("<action>a</action><conf>85", "a", None),
        ("<conf>85</conf><action>a</action>", "a", None),
        ("<action>go<conf>85</conf>", "", 0.85),
        ("<think><action>b</action><conf>10</conf></think><action>a</action><conf>90</conf>", "a", 0.9),
        ("<think><action>b</action><conf>10</conf>", "", None),
        ("", "", None),
    ],
)
def test_a_reply_is_read_or_counted_unreadable(text, action, confidence):
    reply = parse_reply(text)
    assert (reply.action, reply.confidence) == (action, confidence)


PIECES = st.sampled_from(
    ["<think>", "</think>", "<action>", "</action>", "<conf>", "</conf>", "5", "100", ".", "%"]
)


@given(st.lists(PIECES | st.text(max_size=3)).map("".join))
def test_any_text_gives_a_probability_or_none(text):
    reply = parse_reply(text)
    assert reply.confidence is None or 0 <= reply.confidence <= 1
    assert reply.action in text
