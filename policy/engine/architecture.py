"""What the fast path has to know about a model, read from its configuration and its modules."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from ..loading import decoder_layers, precision
from .recurrent import is_mixer

# The tests compare each of these with transformers. Any other family is tried when it is loaded.
TESTED_FAMILIES = frozenset(
    "gemma gemma2 gemma3_text gemma4_text gpt2 gpt_oss lfm2 llama mistral olmo3 phi3 qwen2 qwen3 "  # noqa: SIM905
    "qwen3_5_text qwen3_moe qwen3_next smollm3".split()
)
_RECURRENT = frozenset({"linear_attention", "conv", "hybrid"})
_LAYER_TYPES = _RECURRENT | {"full_attention", "sliding_attention", "mlp", "moe"}


@dataclass(frozen=True)
class LogitRule:
    """What a model does to the output of its head."""

    scale: float = 1.0
    softcap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        if self.scale != 1:
            logits = logits.float() * self.scale
        if self.softcap:
            logits = self.softcap * torch.tanh(logits.float() / self.softcap)
        return logits


class Architecture:
    """Raises NotImplementedError, with the reason, for a model that the fast path is known not to fit."""

    def __init__(self, base: Any) -> None:
        config = base.config.get_text_config()
        self.is_tested = config.model_type in TESTED_FAMILIES
        if others := set(getattr(config, "layer_types", None) or ()) - _LAYER_TYPES:
            raise NotImplementedError(f"it has layers of {' and '.join(sorted(others))}")
        if getattr(config, "reorder_and_upcast_attn", None):
            raise NotImplementedError("its configuration sets reorder_and_upcast_attn")
        if not isinstance(base.get_output_embeddings(), torch.nn.Linear):
            raise NotImplementedError("its head is not one linear layer")
        if not base._can_set_attn_implementation():
            raise NotImplementedError("its attention can't be replaced")

        layers = decoder_layers(base)[1]
        self.mixers = {
            index: module
            for index, layer in enumerate(layers)
            for module in layer.modules()
            if is_mixer(module)
        }
        types = getattr(config, "layer_types", None) or ()
        recurrent = {index for index, kind in enumerate(types) if kind in _RECURRENT}
        for index, layer in enumerate(layers):
            if any(isinstance(module, torch.nn.Conv1d) for module in layer.modules()):
                recurrent.add(index)
        if recurrent - self.mixers.keys():
            raise NotImplementedError("its recurrent layers are of an unknown kind")
        self.mixer_states: int = getattr(config, "number_of_conv_states", 1)
        # Tested families pass their window to attention. Some others put it only in their mask.
        cached = [] if self.is_tested else DynamicCache(config=config).layers
        self.windows = {index: getattr(layer, "sliding_window", None) for index, layer in enumerate(cached)}
        # A layer can be skipped only if later ones take nothing from it but its output.
        self.can_skip_layers = self.is_tested and not getattr(config, "num_kv_shared_layers", 0)

        softcap = getattr(config, "final_logit_softcapping", None)
        self.logit_rule = LogitRule(softcap=softcap) if self.is_tested else _measure_logit_rule(base, softcap)


@torch.no_grad()
def _measure_logit_rule(base: Any, softcap: float | None) -> LogitRule:
    """Families name their scale in many ways. So the head is made to give a known ramp, to see what comes of it."""
    head = base.get_output_embeddings()
    ramp = torch.linspace(1 / 64, 64, head.out_features, device=base.device)
    with precision(base), head.register_forward_hook(lambda *_: ramp.clone()[None, None]):
        logits = base(
            input_ids=torch.ones(1, 1, dtype=torch.long, device=base.device), use_cache=False
        ).logits
    rule = LogitRule(float(f"{logits.flatten()[0].item() * 64:.5g}"), softcap)
    if logits.numel() != len(ramp) or not torch.allclose(logits.flatten().float(), rule(ramp), rtol=1e-3):
        raise NotImplementedError("it does more to its logits than scale them and cap them")
    return rule
