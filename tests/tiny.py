"""Real tokenizers and models, small enough to build in a moment."""

from functools import cache

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from foresay.policy.decoding.chat import Context
from foresay.policy.decoding.prompt import Prompt
from foresay.policy.exchange import Request
from foresay.policy.loading import adapt, trainable
from foresay.policy.policy import Policy
from foresay.policy.settings import ModelSettings, SamplingSettings

CHATML = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{{ '\\n' }}{% endif %}"
)
DROPS_REASONING = CHATML.replace(
    "m.content", "(m.content.split('</think>')[-1] if m.role == 'assistant' else m.content)"
)
_OFFERING = (
    "{% if tools %}<|start|>system\nFunctions:{% for tool in tools %}{{ '\\n' }}{{ tool | tojson }}{% endfor %}"
    "<|end|>{{ '\\n' }}{% endif %}"
)


def _calling(call):
    """A template that shows the tools, and writes each call, as `f`, in this way."""
    calls = "{% for each in m.tool_calls or [] %}{% set f = each.function %}" + call + "{% endfor %}"
    return _OFFERING + CHATML.replace("{{ m.content }}", "{{ m.content }}" + calls)


_AS_JSON = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}'
HERMES = _calling("<tool_call>\n" + _AS_JSON + "\n</tool_call>")
LLAMA = _calling(_AS_JSON.replace('"arguments"', '"parameters"'))
MISTRAL = _calling("[TOOL_CALLS] [" + _AS_JSON[:-1] + ', "id": "{{ each.id }}"}]')
XML_CALLS = _calling("<function={{ f.name }}>{% for key in f.arguments %}<parameter={{ key }}>{% endfor %}")
ACTIONS = ["go north", "go south", "take key", "take key from box", "wait"]
_TEXT = [
    *(
        f"<think>the key</think>\n<action>{a}</action><conf>{n:02d}</conf>"
        for a in ACTIONS
        for n in range(100)
    ),
    *["user\nassistant\nYou are in room. Steps left: Admissible actions: left; right"] * 50,
    *[Prompt.for_task("", 9, SamplingSettings()).instructions] * 50,
]
_SHAPE = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4}
_LLAMA = {**_SHAPE, "intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
FAST = {
    "llama": _LLAMA,
    "qwen2": _LLAMA,
    "qwen3": _LLAMA,
    "gemma": _LLAMA,
    "gpt2": {**_SHAPE, "scale_attn_by_inverse_layer_idx": True},
    "mistral": {**_LLAMA, "sliding_window": 12},
    "gemma3_text": {
        **_LLAMA,
        "sliding_window": 12,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    },
}
PLAIN = {
    "gemma2": {
        **_LLAMA,
        "sliding_window": 12,
        "final_logit_softcapping": 2.0,
        "attn_logit_softcapping": None,
    },
    "lfm2": {**_LLAMA, "layer_types": ["conv", "full_attention", "conv"], "block_auto_adjust_ff_dim": False},
}


@cache
def tokenizer(kind="split", template=CHATML, also=()):
    """`split` has a token a digit, `whole` a token a number, and `pieces` SentencePiece's leading space."""
    core = Tokenizer(models.BPE())
    if kind == "pieces":
        steps = [pre_tokenizers.Metaspace(prepend_scheme="first"), pre_tokenizers.Punctuation()]
        core.decoder, alphabet = decoders.Metaspace(prepend_scheme="first"), [*map(chr, range(32, 127)), "\n"]
    else:
        steps = [pre_tokenizers.ByteLevel(add_prefix_space=False)]
        core.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
    digits = [] if kind == "whole" else [pre_tokenizers.Digits(individual_digits=True)]
    core.pre_tokenizer = pre_tokenizers.Sequence([*digits, *steps] if kind != "pieces" else [*steps, *digits])
    trainer = trainers.BpeTrainer(
        vocab_size=640,
        special_tokens=["<|end|>", "<|start|>"],
        initial_alphabet=alphabet,
        show_progress=False,
    )
    core.train_from_iterator([*_TEXT, *also], trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|end|>", pad_token="<|end|>", chat_template=template
    )


def base_model(family="llama", vocabulary=None):
    torch.manual_seed(0)
    shape = (FAST | PLAIN)[family] | {"bos_token_id": 1, "eos_token_id": 0, "pad_token_id": None}
    config = AutoConfig.for_model(
        family, vocab_size=vocabulary or len(tokenizer()), initializer_range=0.1, **shape
    )
    return AutoModelForCausalLM.from_config(config).eval()


def tuned_model(family="llama", vocabulary=None, **settings):
    """With an adapter that is not zero, so that forgetting it shows."""
    model = adapt(
        base_model(family, vocabulary), ModelSettings(name=family, lora_rank=4, lora_alpha=4, **settings)
    )
    generator = torch.Generator().manual_seed(1)
    for weight in trainable(model).values():
        weight.data += 0.05 * torch.randn(weight.shape, generator=generator)
    return model


def policy(family="llama", kind="split", template=CHATML, lora_layers=None, batch_tokens=4096, **sampling):
    words, settings = tokenizer(kind, template), SamplingSettings(**sampling)
    model = tuned_model(family, len(words), lora_layers=lora_layers)
    return Policy(model, words, Prompt("Play.", show_admissible=False, max_steps=9), settings, batch_tokens)


def converse(policy, scripts, admissible=ACTIONS, seed=0):
    """Answer each script's observations in turn, all scripts at once. Gives each script's answers."""
    answers = [[] for _ in scripts]
    rngs = [np.random.default_rng((seed, index)) for index in range(len(scripts))]
    for turn in range(max(map(len, scripts))):
        live = [index for index, script in enumerate(scripts) if turn < len(script)]
        requests = [
            Request(
                answers[i][-1].context if turn else Context(), scripts[i][turn], admissible, 9 - turn, rngs[i]
            )
            for i in live
        ]
        for place, answer in policy.answer(requests):
            answers[live[place]].append(answer)
    return answers


def plain_logprobs(model, turn, temperature=1.0):
    """Each choice's logprob from transformers' own forward pass over this turn alone."""
    logits = model(torch.tensor([turn.prompt + turn.reply], device=model.device)).logits[
        0, len(turn.prompt) - 1 :
    ]
    found = []
    for choice in turn.choices:
        options = list(choice.options or range(logits.shape[1]))
        scaled = logits[choice.index, options] / (1.0 if choice.role == "number" else temperature)
        found.append(scaled.log_softmax(0)[options.index(turn.token_of(choice))])
    return torch.stack(found)
