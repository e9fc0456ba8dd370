"""Merging a LoRA adapter into the model's own weights, so that the model computes what it did before."""

import warnings
from typing import Any

import torch
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from torch import Tensor
from transformers import PreTrainedModel

_DROPPED_BITS = 16  # bfloat16 is the upper half of float32.


@torch.no_grad()
def merge_adapter(model: PeftModel) -> PreTrainedModel:
    """The base model with the adapter merged in. The result is the same in every process."""
    base: Any = model.get_base_model()
    _untie_adapted_embeddings(base)
    generator = torch.Generator("cpu" if base.device.type == "meta" else base.device).manual_seed(0)
    for layer in [module for module in model.modules() if isinstance(module, LoraLayer)]:
        weight = getattr(layer.get_base_layer(), "weight", None)
        if weight is not None and weight.dtype == torch.bfloat16:
            weight.data = weight.data.float()  # One layer at a time, which costs little memory.
            layer.merge()
            weight.data = round_stochastically(weight.data, generator)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "All adapters are already merged")
        return model.merge_and_unload()  # type: ignore


def round_stochastically(values: Tensor, generator: torch.Generator) -> Tensor:
    """From float32 to bfloat16, up or down by chance, so that each value is right on average.

    A warm start changes most weights by less than bfloat16's spacing. Rounding to the nearest would undo that.
    """
    noise = torch.randint(2**_DROPPED_BITS, values.shape, generator=generator, device=values.device)
    bits = values.view(torch.int32) + noise.int()
    return (bits >> _DROPPED_BITS).to(torch.int16).view(torch.bfloat16)


def _untie_adapted_embeddings(base: Any) -> None:
    """An adapter on the head or the embeddings changes one of them, and a shared weight would change both."""
    layers = base.get_input_embeddings(), base.get_output_embeddings()
    config = base.config.get_text_config()
    if not getattr(config, "tie_word_embeddings", False) or not any(list(each.children()) for each in layers):
        return
    for module in layers[1].modules():
        if isinstance(module, torch.nn.Linear) and module.weight.shape == layers[0].weight.shape:
            module.weight = torch.nn.Parameter(module.weight.clone())
    config.tie_word_embeddings = base.config.tie_word_embeddings = False
