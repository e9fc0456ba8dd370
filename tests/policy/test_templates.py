"""Every chat template that TRL ships gives well-formed turns, with reasoning on and off."""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from foresay.common.errors import InputError
from foresay.episodes.messages import encode_messages
from foresay.episodes.reply import parse_reply
from foresay.policy.decoding.chat import Chat, Context
from foresay.policy.decoding.grammar import Draft, Grammar
from foresay.policy.decoding.sampling import SampledToken
from foresay.policy.settings import SamplingSettings

TEMPLATES = {
    path.stem: path.read_text(encoding="utf-8")
    for path in sorted(Path(find_spec("trl").origin).with_name("chat_templates").glob("*.jinja"))
}
CONTROL = r"<[|\uff5c][^<>\s'\"]+>|<\w+\|>|<(?:start|end)_of_\w+>|</assistant>|</s>|\[/?(?:INST|THINK)\]"
ACTION = "<action>wait</action><conf>"
THINKING = [("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<|channel>thought", "<channel|>")]


@cache
def tokenizer_for(template):
    """A token for each byte and for each of the template's markers. As in Qwen's, <think> isn't special."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({byte: number for number, byte in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    words = PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<bos>",
        eos_token="<eos>",
        chat_template=template,
        name_or_path="mine",
    )
    words.add_tokens(sorted(set(re.findall(CONTROL, template))), special_tokens=True)
    words.add_tokens([tag for tag in ("<think>", "</think>") if tag in template])
    return words


def chat_and_grammar(template, reasoning, **sampling):
    chat = Chat(tokenizer_for(template), 100_000, reasoning)
    return chat, Grammar(chat, SamplingSettings(reasoning_tokens=3 * reasoning, **sampling))


def write(chat, grammar, wanted="Hm.", admissible=("wait",)):
    """The reply, up to its number, of a model whose free tokens spell `wanted`."""
    draft, tokens = Draft(), iter(chat.encode(wanted))
    writer = grammar.write(draft, admissible, with_number=False)
    with pytest.raises(StopIteration):
        next(writer)
        while True:
            writer.send(SampledToken(next(tokens), -1.0, 1.0))
    return tuple(draft.tokens)


def own_turn(template, reasoning):
    """The template's own text for a finished turn, from the question on."""
    answer = {"role": "assistant", "content": f"{ACTION}42</conf>"}
    answer |= dict.fromkeys(["reasoning_content", "thinking", "reasoning"], "Hm.") if reasoning else {}
    messages = [{"role": "user", "content": "Room."}, answer]
    if re.search(r"<end_of_utterance>|selectattr\('type'", template):
        messages = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages]
    options = {"enable_thinking": reasoning, "thinking": reasoning}
    return (
        tokenizer_for(template).apply_chat_template(messages, tokenize=False, **options).partition("Room.")[2]
    )


def without_empty_thoughts(text):
    return re.sub(r"\s*((<think>\s*)?</think>|<\|channel>thought\s*<channel\|>)\s*", "", text).strip()


@pytest.mark.parametrize("reasoning", [False, True])
@pytest.mark.parametrize("name", TEMPLATES)
def test_turns_are_well_formed_and_end_where_the_model_ends_them(name, reasoning):
    chat, grammar = chat_and_grammar(TEMPLATES[name], reasoning)
    asked = chat.ask(Context(), "Room.")
    scripted, written = sum(grammar.script("wait", ["wait"]), ()), write(chat, grammar)
    for reply in (scripted, written):
        answered = chat.answer(asked, reply + grammar.ending(42))
        assert chat.decode(answered.tokens) == answered.text
        turn = answered.text.partition("Room.")[2]
        for opening, closing in THINKING:
            assert turn.count(opening) <= turn.count(closing) <= 1
        assert answered.messages[-1].endswith(f"{ACTION}42</conf>")
        assert parse_reply(answered.messages[-1]).action == "wait"
        assert answered.tokens[-1] in chat.stop_tokens and not chat.stop_tokens & set(reply)

    # `turn` is now the written one, and is compared with what the template itself makes of such a turn.
    own = own_turn(TEMPLATES[name], reasoning)
    (head, _, ending), (own_head, _, own_ending) = (
        text.partition(f"{ACTION}42</conf>") for text in (turn, own)
    )
    assert own_ending.startswith(ending) if own_ending else ending == "<|user|>"
    if reasoning:
        assert re.fullmatch(r"\s*<think>\s*Hm\.\s*</think>\s*<action>.*", answered.messages[-1])
        assert head == own_head or "Hm." not in own_head
    else:
        assert without_empty_thoughts(head).split() == without_empty_thoughts(own_head).split()

    later = chat.ask(answered, "Next room.")
    assert later.text.count(f"{ACTION}42</conf>") == 1 and "Next room." in later.text
    assert chat.decode(later.tokens) == later.text


@pytest.mark.parametrize("name", [name for name in TEMPLATES if not name.endswith("_training")])
def test_system_prompts_and_tool_results_reach_the_model_and_spell_no_marker(name):
    chat, grammar = chat_and_grammar(TEMPLATES[name], reasoning=False)
    reply = sum(grammar.script("wait", ["wait"]), ()) + grammar.ending(42)
    markers = chat.tokenizer.get_added_vocab()

    def converse(text):
        context = Context()
        for roles in (["system", "user"], ["tool"], ["tool", "tool"], ["tool", "user"], ["system"]):
            messages = [{"role": role, "content": f"Said. {chat.escape(text)}"} for role in roles]
            context = chat.answer(chat.ask(context, encode_messages(messages)), reply)
        assert context.text.count("Said.") == 8
        return [token for token in context.tokens if token in markers.values()]

    assert converse("".join(markers)) == converse("Room.")


@pytest.mark.parametrize(
    ("name", "reasoning", "turn"),
    [
        ("gptoss", False, "<|start|>assistant<|channel|>final<|message|>{}<|return|>"),
        ("gemma4", True, "<|turn>model\n<|channel>thought\nHm.\n<channel|>{}<turn|>"),
        ("olmo3_think", False, "<|im_start|>assistant\n<think></think>{}<eos>"),
        ("olmo3_think", True, "<|im_start|>assistant\n<think>Hm.</think>{}<eos>"),
        ("deepseek_r1_distill", False, "><think>\n\n</think>\n\n{}<\uff5cend▁of▁sentence\uff5c>"),
        ("cohere2", False, "<|START_RESPONSE|>{}<|END_RESPONSE|><|END_OF_TURN_TOKEN|>"),
        ("llama3_1_v2", False, "<|end_header_id|>\n\n{}<|eot_id|>"),
        ("smollm2", True, "<|im_start|>assistant\n<think>Hm.</think>\n{}<|im_end|>"),
    ],
)
def test_known_turns(name, reasoning, turn):
    chat, grammar = chat_and_grammar(TEMPLATES[name], reasoning)
    answered = chat.answer(chat.ask(Context(), "Room."), write(chat, grammar) + grammar.ending(42))
    assert answered.text.endswith(turn.format(f"{ACTION}42</conf>"))


@pytest.mark.parametrize("name", ["gptoss", "gemma4", "qwen3_5_think", "mistral_medium_3_5", "inkling"])
def test_the_model_ends_its_reasoning_with_its_own_marker(name):
    chat = Chat(tokenizer_for(TEMPLATES[name]), 1000, reasoning=True)
    thinking = chat.template.thinking
    for constrained in (True, False):
        grammar = Grammar(chat, SamplingSettings(reasoning_tokens=90, constrained=constrained))
        opening = "" if constrained or chat.template.opens_thinking else thinking.opening
        reply = write(chat, grammar, f"{opening}<action>no</action><conf>10</conf>{thinking.closing}{ACTION}")
        assert (
            chat.decode(reply)
            == f"{thinking.opening}<action>no</action><conf>10</conf>{thinking.closing}{ACTION}"
        )
        assert parse_reply(chat.reply_text(reply)).action == "wait"
        assert chat.decode([reply[place] for place in grammar.action_tokens(reply)]) == "wait"


@pytest.mark.parametrize("name", ["llama3_2", "smollm3", "gptoss"])
def test_the_date_in_a_prompt_is_fixed(name):
    chat, _ = chat_and_grammar(TEMPLATES[name], reasoning=False)
    assert re.search("01 Jan(uary)? 2026|2026-01-01", chat.ask(Context(), "Room.").text)


@pytest.mark.parametrize("template", ["{{ raise_exception('Images only.') }}", "{{ messages[0].content }}"])
def test_an_unusable_template_is_refused_by_name(template):
    with pytest.raises(InputError, match="chat template of 'mine'"):
        Chat(tokenizer_for(template), 1000, reasoning=False)
