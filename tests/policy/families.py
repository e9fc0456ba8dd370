"""A tiny random model of each family that the engine is tested on, beside those of `tests.tiny`."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from foresay.policy.decoding.prompt import Prompt
from foresay.policy.loading import adapt, trainable
from foresay.policy.policy import Policy
from foresay.policy.settings import ModelSettings, SamplingSettings
from tests import tiny

_DENSE = {
    "hidden_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 48,
}
_HEADS = _DENSE | {"head_dim": 8}
_SLIDING = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
_HYBRID = {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
_DELTA_NET = _HYBRID | {
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [1.5, 2.0, 3.0, 4.0]}
_VISION = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}

TESTED = tiny.FAST | tiny.PLAIN | {
    "gemma2": _HEADS | _SLIDING | {"final_logit_softcapping": 2.0, "attn_logit_softcapping": 0.1},
    "gemma4_text": _HEADS | {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "sliding_window": 12,
        "global_head_dim": 16,
        "num_kv_shared_layers": 2,
        "hidden_size_per_layer_input": 8,
        "vocab_size_per_layer_input": 1024,
        "final_logit_softcapping": 2.0,
    },
    "gpt_oss": _HEADS | _SLIDING | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "olmo3": _DENSE | _SLIDING,
    "phi3": _DENSE | {"rope_parameters": _LONG_ROPE, "original_max_position_embeddings": 64},
    "qwen3_5_text": _HEADS | _DELTA_NET,
    "qwen3_moe": _HEADS | _EXPERTS,
    "qwen3_next": _HEADS | _DELTA_NET | _EXPERTS | {"shared_expert_intermediate_size": 16},
    "smollm3": _DENSE | {"no_rope_layers": [1, 0, 1]},
}  # fmt: skip
# These have to pass the trial at loading. Each stands for a kind: what is special about it is on its line.
TRIED = {
    "cohere": _DENSE | {"logit_scale": 0.3},
    "phi": _DENSE,  # The head has a bias.
    "phimoe": _DENSE | {"num_local_experts": 4, "sliding_window": 12},  # The window is only in the mask.
    "stablelm": _DENSE,  # Its layers pass no extra argument on to attention.
    "deepseek_v3": _DENSE | {  # Values are smaller than keys.
        "num_key_value_heads": 4, "kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4,
        "qk_nope_head_dim": 8, "v_head_dim": 8,
    },
    "granitemoehybrid": _DENSE | _HYBRID | {  # Mamba 2.
        "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 16, "num_local_experts": 0,
        "shared_intermediate_size": 48, "logits_scaling": 6.0,
    },
}  # fmt: skip
MULTIMODAL = {
    "gemma3": {"vision_config": _VISION | {"image_size": 28, "patch_size": 14}, "mm_tokens_per_image": 4}
}
UNPACKABLE = {
    "bloom": {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4},
    "jamba": _DENSE | {"attn_layer_period": 3, "attn_layer_offset": 1, "num_experts": 1, "mamba_d_state": 8},
}
EVERY = TESTED | TRIED | MULTIMODAL | UNPACKABLE


def base_model(family, dtype=torch.float32):
    shared = {"vocab_size": len(tiny.tokenizer()), "bos_token_id": 1, "eos_token_id": 0, "pad_token_id": None}
    shared["initializer_range"] = 0.1
    if family in MULTIMODAL:
        shared["text_config"] = TESTED[f"{family}_text"] | shared
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **EVERY[family] | shared)
    eager = {"attn_implementation": "eager"} if family == "gemma2" else {}  # SDPA has no soft cap.
    return AutoModelForCausalLM.from_config(config, dtype=dtype, **eager).eval()


def tuned_model(family, dtype=torch.float32, lora_layers=None):
    """With an adapter that is not zero, so that forgetting it shows."""
    settings = ModelSettings(name=family, lora_rank=4, lora_alpha=8, lora_layers=lora_layers)
    model, generator = adapt(base_model(family, dtype), settings), torch.Generator().manual_seed(1)
    for weight in trainable(model).values():
        weight.data += 0.05 * torch.randn(weight.shape, generator=generator)
    return model


def policy(model, template=tiny.CHATML, batch_tokens=4096, **sampling):
    prompt = Prompt("Play.", show_admissible=False, max_steps=9)
    return Policy(
        model, tiny.tokenizer("split", template), prompt, SamplingSettings(**sampling), batch_tokens
    )
