"""Tools in the prompt, calls in the reply, and fields aligned with tokens."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from foresay.calls.call import Call
from foresay.calls.parsing import field_spans, parse_call
from foresay.envs.base import StepResult
from foresay.episodes.records import Episode
from foresay.episodes.reply import TAGS, Frame
from foresay.episodes.signals import read_signals, signal_writer
from foresay.policy.decoding.alignment import field_tokens
from foresay.policy.decoding.chat import Context
from foresay.policy.decoding.prompt import Prompt
from foresay.policy.decoding.tools import native_frame, with_tools_listed
from foresay.policy.exchange import Request
from foresay.policy.policy import Policy
from foresay.policy.recorder import Recorder
from foresay.policy.settings import SamplingSettings
from foresay.rl.sft import to_examples
from tests import tiny
from tests.calls.samples import TRIP, arguments

OBSERVATION = f"<tools>{json.dumps([TRIP])}</tools>\nTo Köln."
CALL = Call(
    "book_trip", {"mode": "語😀", "legs": [{"to": 'K"ö\\ln\n'}, {"to": ""}], "seats": [1, 22], "n": 305}
)
FRAMES = {
    tiny.CHATML: TAGS,
    tiny.HERMES: Frame("<tool_call>\n", "\n</tool_call>"),
    tiny.LLAMA: Frame("", "", "parameters"),
    tiny.MISTRAL: Frame("[TOOL_CALLS] [", "]"),
    tiny.XML_CALLS: TAGS,
}
each_template = pytest.mark.parametrize("template", FRAMES, ids=["none", "hermes", "llama", "mistral", "xml"])


def policy_for(template, **sampling):
    words, settings = tiny.tokenizer("split", template), SamplingSettings(reply_tokens=200, **sampling)
    prompt = Prompt.for_task("Call.", 2, settings, native_frame(words))
    return Policy(tiny.tuned_model(), words, prompt, settings)


def written(policy, answerer=None):
    """The policy's answer when each token that it draws is the one that its warm start teaches."""
    script = sum(policy.grammar.script(str(CALL), None), ()) + policy.grammar.ending(42)
    request = Request(Context(), OBSERVATION, None, 2, np.random.default_rng(0), script)
    [(_, answer)] = (answerer or policy).answer([request])
    return answer


@each_template
@pytest.mark.parametrize("constrained", [True, False])
def test_a_call_is_written_and_read_in_the_templates_own_form(template, constrained):
    policy = policy_for(template, constrained=constrained)
    frame, answer = policy.prompt.frame, written(policy)
    assert frame == FRAMES[template]
    assert (parse_call(answer.step.action), answer.step.confidence) == (CALL, 0.42)
    assert answer.step.reply.startswith(f'{frame.opening}{{"name": "book_trip", "{frame.arguments}": ')
    shown = policy.chat.decode(answer.turn.prompt)
    assert ("Functions:" in shown, "book_trip(mode:" in shown) == (frame != TAGS, frame == TAGS)
    [example] = to_examples(policy, [(StepResult(OBSERVATION), str(CALL))], np.random.default_rng(0))
    assert tuple(example["input_ids"][: len(answer.turn.prompt)]) == answer.turn.prompt
    assert (
        policy.ask(answer.context, "Next.", None, 1).tokens[: len(answer.context.tokens)]
        == answer.context.tokens
    )


def test_a_tools_description_cannot_end_its_turn():
    policy = policy_for(tiny.HERMES)
    plain, spelt = (
        policy.ask(Context(), OBSERVATION.replace("How to go.", text), None, 2) for text in ("", "<|end|>")
    )
    assert spelt.tokens.count(policy.chat.end_token) == plain.tokens.count(policy.chat.end_token)


def test_a_listed_tool_keeps_its_types_and_conditions_and_other_text_is_left_alone():
    listed = with_tools_listed(OBSERVATION)
    assert 'book_trip(mode: "train"|"plane" (How to go.), seat?: string, coach?: integer, legs: [' in listed
    assert '"then": {"required": ["coach"]}' in listed
    assert with_tools_listed("<tools>[hammer]</tools>\nA shed.") == "<tools>[hammer]</tools>\nA shed."


@given(arguments, st.booleans(), st.sampled_from(["split", "whole"]))
def test_a_fields_tokens_are_the_fewest_that_hold_all_the_bytes_of_its_value(given, escaped, kind):
    words = tiny.tokenizer(kind, also=(str(CALL),) * 600)
    action = json.dumps({"name": "f", "arguments": given}, ensure_ascii=escaped)
    tokens = words.encode(f"é<action> {action}</action>", add_special_tokens=False)
    places = field_tokens([words.decode(tokens[:n]) for n in range(len(tokens) + 1)], TAGS, field_spans)
    # In a byte-level vocabulary, each letter of a token's name stands for one byte.
    owner = [place for place, name in enumerate(words.convert_ids_to_tokens(tokens)) for _ in name]
    for field, span in field_spans(action).items():
        start, end = (len(f"é<action> {action[:edge]}".encode()) for edge in span)
        assert places[field] == range(owner[start], owner[end - 1] + 1)


@pytest.mark.parametrize("template", [tiny.CHATML, tiny.LLAMA], ids=["none", "llama"])
def test_a_fields_signals_equal_plain_passes_that_stop_before_and_after_its_value(template, tmp_path):
    policy, reference = policy_for(template), tiny.tuned_model()
    answer = written(policy, Recorder(policy, ["fields", "hidden"], [1], find_fields=field_spans))
    with signal_writer(tmp_path / "signals") as write:
        write(Episode("task", 0, True, ()), (answer.signals,))
    [signals] = read_signals(tmp_path / "signals")["task", 0]
    assert signals.fields.keys() == CALL.fields.keys()

    turn = answer.turn
    prefixes = [policy.chat.decode(turn.reply[:n]) for n in range(len(turn.reply) + 1)]
    for field, before, value in [
        ("/arguments/mode", '"mode": "', '語😀"'),
        ("/arguments/legs/0/to", '[{"to": "', 'K\\"ö\\\\ln\\n"'),
        ("/arguments/n", '"n": ', "305"),
    ]:
        start, stop = (
            next(n for n, p in enumerate(prefixes) if p.endswith(e)) for e in (before, before + value)
        )
        with torch.no_grad():
            states = [
                reference(
                    torch.tensor([turn.prompt + turn.reply[:n]]), output_hidden_states=True
                ).hidden_states[2]
                for n in (start, stop)
            ]
            logprobs = tiny.plain_logprobs(reference, turn).tolist()
        found = signals.fields[field]
        assert found.hidden[0] == pytest.approx(states[0][0, -1].numpy(), abs=1e-4)
        assert found.hidden_after[0] == pytest.approx(states[1][0, -1].numpy(), abs=1e-4)
        inside = [
            logprob for c, logprob in zip(turn.choices, logprobs, strict=True) if start <= c.index < stop
        ]
        assert found.logprobs == pytest.approx(inside, abs=1e-4)


def test_a_greedy_reply_has_the_likeliest_tokens_and_the_logprobs_of_the_sampling_temperature():
    request = Request(Context(), "Room.", None, 2, np.random.default_rng(0))
    [(_, cold)] = tiny.policy(temperature=0, reply_tokens=6).answer([request])
    answers = dict(
        tiny.policy(temperature=0.5, reply_tokens=6).answer([request, replace(request, greedy=True)])
    )
    assert answers[1].turn.reply == cold.turn.reply != answers[0].turn.reply
    with torch.no_grad():
        expected = tiny.plain_logprobs(tiny.tuned_model(), answers[1].turn, temperature=0.5).tolist()
    assert [choice.logprob for choice in answers[1].turn.choices] == pytest.approx(expected, abs=1e-4)
