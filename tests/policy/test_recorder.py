import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from foresay.episodes.signals import KINDS
from foresay.estimators.bertscore import with_similarities
from foresay.policy.decoding.chat import Context
from foresay.policy.exchange import Request
from foresay.policy.recorder import Recorder
from tests import tiny
from tests.plain_mice import plain_bertscore, plain_lens

SCRIPTS = [["Room.", "A key.", "A box."], ["Room.", "Dark."]]


def answers_of(policy):
    return [answer for script in tiny.converse(policy, SCRIPTS) for answer in script]


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3_text", "gemma2"])
def test_signals_equal_a_plain_pass_that_ends_before_the_number(family, tiny_encoder):
    policy, reference = tiny.policy(family, reasoning_tokens=3), tiny.tuned_model(family)
    answers = answers_of(Recorder(policy, KINDS, layers=[1]))
    for answer, signals in zip(
        answers, with_similarities([a.signals for a in answers], tiny_encoder), strict=True
    ):
        turn = answer.turn
        number = min(choice.index for choice in turn.choices if choice.role == "number")
        assert policy.chat.decode(turn.reply[:number]).endswith("<conf>")
        with torch.no_grad():
            states = reference(torch.tensor([turn.prompt + turn.reply[:number]]), output_hidden_states=True)
            in_reply = [choice.replaced is None for choice in turn.choices]
            logprobs = tiny.plain_logprobs(reference, turn)[in_reply][:-2]
        assert signals.hidden[0] == pytest.approx(states.hidden_states[2][0, -1].numpy(), abs=1e-4)
        assert signals.logprobs == pytest.approx(logprobs.tolist(), abs=1e-4)
        assert signals.lens == plain_lens(reference, policy, turn)
        expected = [plain_bertscore(text, answer.step.action, tiny_encoder) for text in signals.lens]
        assert signals.similarities == pytest.approx(expected, abs=1e-5)


def test_recording_changes_no_answer_and_takes_only_what_is_asked_for():
    recorded = answers_of(Recorder(tiny.policy(), ["agreement", "lens"]))
    assert [answer.step for answer in recorded] == [answer.step for answer in answers_of(tiny.policy())]
    assert all(answer.signals.hidden is None and not answer.signals.logprobs for answer in recorded)


def test_agreement_estimates_the_actions_probability():
    for answer in answers_of(Recorder(tiny.policy(), ["agreement", "logprobs"], samples=150))[:2]:
        assert answer.signals.agreement == pytest.approx(math.exp(sum(answer.signals.logprobs)), abs=0.12)


def test_the_stated_number_does_not_reach_its_own_steps_signals():
    policy = tiny.policy()
    request = Request(Context(), "Room.", tiny.ACTIONS, 3, np.random.default_rng(0))
    _, action = policy.grammar.script("take key", tiny.ACTIONS)
    requests = [replace(request, script=action + policy.grammar.ending(percent)) for percent in (5, 95)]
    low, high = (
        a.signals for _, a in sorted(Recorder(policy, ["logprobs", "hidden", "lens"]).answer(requests))
    )
    assert (low.stated, high.stated) == (0.05, 0.95)
    assert (low.logprobs, low.lens, low.hidden.tolist()) == (high.logprobs, high.lens, high.hidden.tolist())


def test_free_replies_with_no_action_still_have_signals():
    for answer in answers_of(Recorder(tiny.policy(constrained=False, reply_tokens=3), KINDS)):
        assert (answer.signals.lens, answer.signals.hidden.shape) == (("", "", ""), (1, 32))
        assert sum(answer.signals.logprobs) < -5


def test_a_replayed_reply_has_the_same_logprobs_even_if_the_model_broke_off_its_text():
    policy = tiny.policy(reasoning_tokens=20, reply_tokens=20)
    policy.base.get_output_embeddings().weight.data[policy.chat.end_token] *= 8
    recorder = Recorder(policy, ["logprobs"])
    answers = [answer for [answer] in tiny.converse(recorder, [["Room."]] * 12, admissible=None)]
    assert any(len(answer.signals.logprobs) < 20 for answer in answers)
    for answer in answers:
        [(_, again)] = recorder.answer(
            [Request(Context(), "Room.", None, 9, np.random.default_rng(), answer.turn.reply)]
        )
        assert (again.step, again.signals.logprobs) == (
            answer.step,
            pytest.approx(answer.signals.logprobs, abs=1e-4),
        )
