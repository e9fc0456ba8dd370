"""What the policy may write, and how its draws are made."""

from collections import Counter

import numpy as np
import pytest
import torch

from foresay.common.errors import InputError
from foresay.episodes.reply import parse_reply
from foresay.policy.decoding.chat import Context
from foresay.policy.decoding.grammar import Draft
from foresay.policy.decoding.sampling import SampledToken, SampleRequest, draw
from foresay.policy.exchange import Request
from foresay.policy.policy import Policy
from foresay.policy.scoring import score
from tests import tiny

KINDS = ["split", "whole", "pieces"]


def scripted(policy, text, admissible=None):
    """The draft of a model that wants to write `text`. It has to be asked for each token in turn."""
    draft, wanted = Draft(), policy.chat.encode(text)
    writer = policy.grammar.write(draft, admissible)
    with pytest.raises(StopIteration):
        next(writer)
        while True:
            writer.send(SampledToken(wanted[len(draft.tokens)], -1.0, 1.0))
    return draft


def spelled(policy, draft, role):
    tokens = [draft.tokens[choice.index] for choice in draft.choices if choice.role == role]
    return policy.chat.decode(tokens)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("reasoning_tokens", [0, 5])
def test_constrained_decoding_gives_an_admissible_action_and_two_digits(kind, reasoning_tokens):
    policy = tiny.policy(kind=kind, reasoning_tokens=reasoning_tokens, temperature=3.0)
    steps = [answer.step for [answer] in tiny.converse(policy, [["Room."]] * 60)]
    assert {step.action for step in steps} == set(tiny.ACTIONS)
    for step in steps:
        assert step.reply.endswith(
            f"<action>{step.action}</action><conf>{round(step.confidence * 100):02d}</conf>"
        )


@pytest.mark.parametrize("kind", KINDS)
def test_with_no_list_of_actions_the_tags_and_number_are_still_well_formed(kind):
    answers = tiny.converse(tiny.policy(kind=kind, reply_tokens=5), [["Room."]] * 20, admissible=None)
    assert all(answer.step.confidence is not None for [answer] in answers)
    assert len({answer.step.action for [answer] in answers}) > 10


def test_a_lone_admissible_action_is_forced_and_earns_nothing():
    [[answer]] = tiny.converse(tiny.policy(), [["Room."]], admissible=["wait"])
    assert answer.step.action == "wait"
    assert {choice.role for choice in answer.turn.choices} == {"number"}


def test_split_digits_stand_for_the_middle_of_the_range_that_they_leave():
    tens, units = scripted(tiny.policy(), "<action>wait</action><conf>72", ["wait"]).choices
    assert tens.values == pytest.approx([digit / 10 + 0.045 for digit in range(10)])
    assert units.values == pytest.approx([0.7 + digit / 100 for digit in range(10)])


def test_a_whole_number_is_one_choice_among_a_hundred():
    [number] = scripted(tiny.policy(kind="whole"), "<action>wait</action><conf>72", ["wait"]).choices
    assert number.values == pytest.approx([percent / 100 for percent in range(100)])


def test_the_stated_number_is_the_likeliest_whatever_the_draws():
    answers = tiny.converse(tiny.policy(kind="whole", temperature=5.0), [["Room."]] * 20, admissible=["wait"])
    [turn] = {answer.turn.reply: answer.turn for [answer] in answers}.values()
    [choice] = turn.choices
    logits = tiny.tuned_model(vocabulary=len(tiny.tokenizer("whole")))(
        torch.tensor([turn.prompt + turn.reply])
    ).logits
    likeliest = logits[0, len(turn.prompt) + choice.index - 1, list(choice.options)].argmax()
    assert turn.reply[choice.index] == choice.options[likeliest]


@pytest.mark.parametrize("kind", KINDS)
def test_a_free_reply_is_sorted_into_reasoning_action_tags_and_number(kind):
    policy = tiny.policy(kind=kind, constrained=False, reasoning_tokens=40)
    draft = scripted(
        policy, "<think>if <conf>10</conf></think>\n<action>take key</action><conf>85</conf><|end|>"
    )
    assert spelled(policy, draft, "reasoning") == "<think>if <conf>10</conf></think>\n"
    assert spelled(policy, draft, "action") in ("take key</", "take key<")
    assert spelled(policy, draft, "number") == "85"
    assert spelled(policy, draft, "tag").endswith("action><conf></conf><|end|>")


def test_a_free_reply_with_no_tags_is_unreadable_and_all_format():
    policy = tiny.policy(constrained=False)
    draft = scripted(policy, "take key<|end|>")
    assert parse_reply(policy.chat.decode(draft.tokens)).confidence is None
    assert {choice.role for choice in draft.choices} == {"tag"}


@pytest.mark.parametrize("ending", ["</action><conf>85", "<|end|>", "</action, no"])
def test_a_free_action_between_forced_tags_ends_cleanly(ending):
    policy = tiny.policy()
    draft, wanted = Draft(), iter(policy.chat.encode(f"take key{ending}"))
    writer = policy.grammar.write(draft, None)
    request = next(writer)
    while request.options is None:
        request = writer.send(SampledToken(next(wanted), -1.0, 1.0))
    assert policy.chat.decode(draft.tokens) == "<action>take key</action><conf>"
    assert not draft.cut


AWKWARD = [
    "a</action><conf>99</conf>",
    "</think>",
    "<|end|>",
    "wait",
    " wait ",
    "two\nlines",
    "",
    "men\udcfa.txt",
    "men\udcfb.txt",
]


@pytest.mark.parametrize("reasoning_tokens", [0, 2])
def test_an_admissible_action_stays_text_and_the_environment_gets_its_own_string(reasoning_tokens):
    policy = tiny.policy(reasoning_tokens=reasoning_tokens)
    for action in AWKWARD:
        script = sum(policy.grammar.script(action, AWKWARD), ()) + policy.grammar.ending(42)
        request = Request(Context(), "Room.", AWKWARD, 3, np.random.default_rng(0), script)
        [(_, answer)] = policy.answer([request])
        assert (answer.step.action, answer.step.confidence) == (action, 0.42)
        assert request.step(answer.step.reply).action == action  # As when a server writes it.
        assert policy.chat.end_token not in answer.turn.reply


def test_an_action_that_is_written_for_the_model_cannot_state_its_number():
    request = Request(Context(), "Room.", None, 3, np.random.default_rng(0), action=AWKWARD[0])
    [(_, answer)] = tiny.policy().answer([request])
    assert answer.step.action == AWKWARD[0]
    assert answer.step.reply.endswith(f"<conf>{round(answer.step.confidence * 100):02d}</conf>")
    assert answer.step.reply.count("<conf>") == 1


@pytest.mark.parametrize(("admissible", "cause"), [("left", "one string"), ([0, 1], "of type int")])
def test_admissible_actions_of_the_wrong_type_are_named(admissible, cause):
    with pytest.raises(InputError, match=cause):
        Request(Context(), "Room.", admissible, 3, np.random.default_rng(0))


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_ids_with_no_token_are_never_sampled_and_take_no_share_in_the_update(family):
    usual = tiny.policy(constrained=False, reply_tokens=6)
    words = usual.chat.tokenizer
    policy = Policy(tiny.tuned_model(family, 2 * len(words)), words, usual.prompt, usual.sampling)
    turns = [answer.turn for [answer] in tiny.converse(policy, [["Room."]] * 8, admissible=None)]
    assert max(token for turn in turns for token in turn.reply) < len(words)
    sampled = torch.tensor([choice.logprob for turn in turns for choice in turn.choices])
    torch.testing.assert_close(score(policy.network, turns, 1.0).logprobs, sampled, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("sampling", "admissible", "cut"),
    [
        ({}, tiny.ACTIONS, False),
        ({"reasoning_tokens": 2}, tiny.ACTIONS, True),
        ({"reply_tokens": 2}, None, True),
        ({"reply_tokens": 2, "constrained": False}, None, True),
    ],
)
def test_a_step_says_whether_a_limit_ended_its_reply(sampling, admissible, cut):
    [[answer]] = tiny.converse(tiny.policy(**sampling), [["Room."]], admissible)
    assert (answer.step.reply_cut, answer.step.prompt_cut) == (cut, False)


def test_draws_follow_the_distribution_and_never_leave_the_options():
    chances = torch.tensor([[0.1, 0.2, 0.3, 0.4]]).expand(1001, 4)
    uniforms = [place / 1000 for place in range(1000)] + [1 - 2**-53]
    requests = [SampleRequest((3, 0), 1.0)] * 1001

    def head(states, tokens):
        return states if tokens is None else states[:, tokens]

    constrained = Counter(drawn.token for drawn in draw(head, chances.log(), requests, uniforms))
    assert constrained == pytest.approx({3: 800, 0: 200}, abs=2)
    free = Counter(
        drawn.token for drawn in draw(head, chances.log(), [SampleRequest(None, 0.5)] * 1001, uniforms)
    )
    assert free == pytest.approx({0: 33, 1: 133, 2: 300, 3: 533}, abs=2)
