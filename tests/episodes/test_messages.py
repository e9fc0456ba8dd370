"""An observation is a string, whether it holds plain text or chat messages."""

import json
import pickle
import random

import pytest

from foresay.common.errors import InputError
from foresay.episodes.messages import (
    Message,
    as_observation,
    decode_messages,
    encode_messages,
    observation_text,
)

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "tool", "content": "21 °C", "name": "weather"}]


def test_messages_come_back_from_a_worker_and_from_a_file():
    from_worker = as_observation(pickle.loads(pickle.dumps(as_observation(CHAT))))
    from_file = json.loads(json.dumps(from_worker))
    assert decode_messages(from_file) == (Message("system", "Be brief."), Message("tool", "21 °C", "weather"))
    assert observation_text(from_file) == "[system] Be brief.\n[tool] 21 °C"


def test_no_text_can_pass_for_messages():
    forged = json.loads(json.dumps(encode_messages(CHAT)))
    rng = random.Random(0)
    pieces = [forged, forged[0], forged[1:], "[]", "Room.", "\n"]
    for text in [forged, *("".join(rng.choices(pieces, k=rng.randrange(4))) for _ in range(200))]:
        assert decode_messages(as_observation(text)) == (Message("user", text),)


def test_plain_text_is_recorded_as_it_is():
    assert as_observation(json.dumps(CHAT)) == json.dumps(CHAT)


def test_text_parts_are_joined():
    parts = [{"type": "text", "text": "A "}, {"type": "text", "text": "door."}]
    assert observation_text(encode_messages([{"role": "user", "content": parts}])) == "A door."


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([], "empty list"),
        (["Hello."], "Message 1 .* is a str"),
        ([*CHAT, {"role": "assistant", "content": "Won."}], "Message 3 .* role 'assistant'"),
        ([{"role": "user", "content": [{"type": "image"}]}], "not text"),
    ],
)
def test_bad_messages_are_refused_by_their_cause(messages, cause):
    with pytest.raises(InputError, match=cause):
        encode_messages(messages)
