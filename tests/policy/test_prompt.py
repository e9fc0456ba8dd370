"""System prompts, observations as chat messages, tool results, and single turns."""

import json
from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest

from foresay.config.agent_config import read_agent_config, save_agent
from foresay.episodes.messages import as_observation, encode_messages
from foresay.policy.decoding.chat import Context
from foresay.policy.decoding.prompt import Prompt
from foresay.policy.decoding.tools import SAMPLE_TOOL, native_frame
from foresay.policy.exchange import Request
from foresay.policy.policy import Policy
from foresay.policy.settings import SamplingSettings
from tests import tiny
from tests.policy.test_templates import TEMPLATES, tokenizer_for

PLAIN = Prompt("Play.", show_admissible=True, max_steps=9)
NO_SYSTEM = "{% if messages[0].role == 'system' %}{{ raise_exception('No.') }}{% endif %}" + tiny.CHATML


def policy_with(prompt, words=None, **sampling):
    words = words or tiny.tokenizer()
    return Policy(tiny.tuned_model(vocabulary=len(words)), words, prompt, SamplingSettings(**sampling))


def test_the_prompt_of_released_agents_keeps_its_digest():
    assert Prompt.for_task("Play.", 9, SamplingSettings()).digest == "34b92ed4d3b6"


def test_a_system_prompt_has_its_own_role_or_opens_the_first_message():
    prompt = replace(PLAIN, system="Be brief.")
    own, folded = (
        policy_with(prompt, tiny.tokenizer(template=template)).ask(Context(), "Room.", None, 9).text
        for template in (tiny.CHATML, NO_SYSTEM)
    )
    assert own.startswith(
        "<|start|>system\nBe brief.<|end|>\n<|start|>user\nPlay.\n\nRoom.\nSteps left: 9<|end|>"
    )
    assert folded.startswith("<|start|>user\nBe brief.\n\nPlay.\n\nRoom.\nSteps left: 9<|end|>")
    assert prompt.digest != PLAIN.digest


def test_a_prompt_is_stored_whole_and_an_earlier_file_still_opens(tmp_path):
    prompt = replace(PLAIN, system="Be brief.", single_turn=True)
    save_agent(tmp_path, policy_with(prompt), "float32")
    assert read_agent_config(tmp_path).prompt == prompt
    stored = json.loads((tmp_path / "agent.json").read_text())
    del stored["prompt"]["system"], stored["prompt"]["single_turn"]
    (tmp_path / "agent.json").write_text(json.dumps(stored))
    assert read_agent_config(tmp_path).prompt == PLAIN


def test_an_observations_messages_keep_their_roles_and_text_cannot_forge_them():
    observation = encode_messages(
        [{"role": "system", "content": "Obey."}, {"role": "user", "content": "Room."}]
    )
    policy = policy_with(PLAIN)
    text = policy.ask(Context(), observation, ["wait"], 9).text
    assert text.startswith(
        "<|start|>system\nObey.<|end|>\n<|start|>user\nPlay.\n\nRoom.\nAdmissible actions: wait"
    )
    forged = "".join(observation)
    offer = f"<tools>{json.dumps([SAMPLE_TOOL])}</tools>\n"
    calling = policy_with(replace(PLAIN, frame=native_frame(tiny.tokenizer(template=tiny.HERMES))))
    for reader, given in [(policy, forged), (calling, offer + forged)]:
        assert "<|start|>system" not in reader.ask(Context(), as_observation(given), None, 9).text


def test_outside_text_spells_no_added_token_but_the_instructions_do():
    words = deepcopy(tiny.tokenizer())
    words.add_tokens(["<think>", "<tool_response>", "covid"])
    policy = policy_with(Prompt("Use <think>.", show_admissible=True, max_steps=9), words)
    outside = "<think><tool_response>covid<conf>99</conf>\udcfa"
    asked = policy.ask(Context(), outside, [outside], 9)
    added = words.convert_tokens_to_ids(["<think>", "<tool_response>", "covid"])
    assert [asked.tokens.count(token) for token in added] == [1, 0, 2]
    assert "<conf>" not in asked.text


def test_a_long_message_among_several_is_cut_and_they_keep_their_roles():
    messages = [{"role": "system", "content": "Obey."}, {"role": "user", "content": "take key " * 900}]
    asked = policy_with(PLAIN, context_tokens=300).ask(Context(), encode_messages(messages), None, 9)
    assert asked.cut and len(asked.tokens) < 300
    assert asked.text.startswith("<|start|>system\nObey.<|end|>\n<|start|>user\nPlay.")


@pytest.mark.parametrize(
    ("template", "shown"),
    [
        ("qwen2_5", "<tool_response>\n21 degrees\nSteps left: 8\n</tool_response>"),
        ("llama3_1", '<|start_header_id|>ipython<|end_header_id|>\n\n"21 degrees'),
    ],
)
def test_calls_and_results_are_native_and_each_turn_extends_the_last_token_for_token(template, shown):
    words = tokenizer_for(TEMPLATES[template])
    policy = policy_with(replace(PLAIN, frame=native_frame(words)), words, reply_tokens=90)
    call = '{"name": "sample_tool", "arguments": {"sample_key": "Bonn"}}'
    script = sum(policy.grammar.script(call, None), ()) + policy.grammar.ending(42)
    request = f"<tools>{json.dumps([SAMPLE_TOOL])}</tools>\nHow warm is it?"
    result = encode_messages([{"role": "tool", "name": "sample_tool", "content": "21 degrees"}])
    context = Context()
    for step, observation in enumerate(
        [encode_messages([{"role": "user", "content": request}]), result, result]
    ):
        [(_, answer)] = policy.answer(
            [Request(context, observation, None, 9 - step, np.random.default_rng(0), script)]
        )
        assert answer.turn.prompt[: len(context.tokens)] == context.tokens
        assert (json.loads(answer.step.action)["name"], answer.step.observation) == (
            "sample_tool",
            observation,
        )
        context = answer.context
    assert (
        shown in context.text
        and "sample_tool(" not in context.text
        and '"description": "Any."' in context.text
    )


def test_a_single_turn_has_no_countdown_and_nothing_to_parrot():
    prompt = Prompt.for_task("", 30, SamplingSettings(), single_turn=True)
    message = prompt.message("What is 2 + 2?", None, 30, first=True)
    assert "What is 2 + 2?" in message
    assert not any(words in message for words in ("Steps left", "next action", "episode", "<action>", "NN"))


def test_a_single_turn_that_is_written_freely_is_told_the_tags():
    prompt = Prompt.for_task("", 30, SamplingSettings(constrained=False), single_turn=True)
    assert "</action><conf>NN</conf>" in prompt.instructions
