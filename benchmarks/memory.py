"""What each GPU holds for the large presets, worked out from fake tensors. It needs no GPU and no download.

python -m benchmarks.memory
"""

from collections.abc import Iterable
from functools import cache
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
import typer
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM

from foresay.config.loading import load_settings
from foresay.config.settings import Settings
from foresay.policy.confidence.adapter import ConfidenceAdapter
from foresay.policy.engine.network import PlainNetwork
from foresay.policy.loading import adapt, base_of, decoder_layers, trainable
from foresay.policy.settings import ModelSettings
from foresay.policy.sharding import weights_to_split
from foresay.scripts.options import set_up_libraries

from .iteration import SIZES

_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
MODELS = {
    "Qwen/Qwen2.5-7B-Instruct": ("qwen2", (3584, 18944, 28, 28, 4), 152064, {}),
    "Qwen/Qwen3-8B": ("qwen3", (4096, 12288, 36, 32, 8), 151936, {}),
    "Qwen/Qwen3-30B-A3B-Instruct-2507": ("qwen3_moe", (2048, 6144, 48, 32, 4), 151936, _EXPERTS),
    "meta-llama/Llama-3.3-70B-Instruct": ("llama", (8192, 28672, 80, 64, 8), 128256, {}),
}
ONE_GPU = {"compute.batch_episodes": 16, "model.quantize": "nf4"}
RUNS = [  # A preset, its GPUs and any overrides.
    ("textworld-7b", 1, {"compute.gradient_checkpointing": True}),
    ("textworld-8b", 8, {}),
    ("textworld-30b", 8, {}),
    ("textworld-70b", 8, {}),
    ("textworld-70b", 1, ONE_GPU),
]
_HEAD_SIZE = 128
_LOGIT_ROWS = 512  # An update makes the whole vocabulary's logits for so many tokens at a time.
_CACHE_SLACK = 1.5  # The KV cache grows by half when it is full.
# For each weight: its code, and its share of two levels of scales.
_NF4_BYTES = 0.5 + 1 / 64 + 4 / (64 * 256)


class PeakMemory(TorchDispatchMode):
    """The most bytes that were alive at once, in tensors that were made under it."""

    def __init__(self) -> None:
        super().__init__()
        self.bytes, self._alive = 0, WeakSet()

    def __torch_dispatch__(self, operator: Any, _: Any, arguments: Any = (), options: Any = None) -> Any:
        def storages(tree: Any) -> set[Any]:
            return {leaf.untyped_storage() for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)}

        result = operator(*arguments, **(options or {}))
        self._alive |= storages(result) - storages((arguments, options))
        self.bytes = max(self.bytes, sum(storage.nbytes() for storage in self._alive))
        return result


def make_model(settings: ModelSettings, layers: int | None = None) -> Any:
    family, sizes, vocabulary, more = MODELS[settings.name]
    shape = dict(zip(SIZES, sizes, strict=True)) | ({"num_hidden_layers": layers} if layers else {})
    config = AutoConfig.for_model(
        family, vocab_size=vocabulary, head_dim=_HEAD_SIZE, tie_word_embeddings=False, **shape, **more
    )
    with torch.device("meta"):
        base = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        return base if settings.tuning == "full" else adapt(base, settings)


@cache
def pass_peak(settings: ModelSettings, tokens: int) -> float:
    """The most bytes, weights apart, that are alive in a checkpointed forward and backward pass.

    Two layers are traced. Each further one adds only its input, which checkpointing keeps.
    """
    model = make_model(settings, layers=2)
    with FakeTensorMode(allow_non_fake_inputs=True):
        for module in model.modules():
            for name, weight in module.named_parameters(recurse=False):
                fake = torch.empty(weight.shape, dtype=weight.dtype)
                setattr(module, name, torch.nn.Parameter(fake, weight.requires_grad))
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, torch.empty(buffer.shape, dtype=buffer.dtype))
        for weight in trainable(model).values():  # A gradient is added to the stored one, and freed.
            weight.register_post_accumulate_grad_hook(lambda weight: setattr(weight, "grad", None))
        network = PlainNetwork(model, tokens)
        network.enable_checkpointing()
        with PeakMemory() as peak:
            logits = network.forward_train([np.arange(tokens)], [np.arange(_LOGIT_ROWS)])
            logits.float().log_softmax(-1)[:, 0].sum().backward()
    hidden, _, layers, *_ = MODELS[settings.name][1]
    return peak.bytes + (layers - 2) * tokens * hidden * 2


def needs(settings: Settings, gpus: int, episode_tokens: int) -> dict[str, float]:
    """Bytes on one GPU."""
    model, compute, is_full = make_model(settings.model), settings.compute, settings.model.tuning == "full"
    base, ranks = base_of(model), gpus if compute.shard else 1
    layers = decoder_layers(base)[1]
    matrices = [weights_to_split(model, layer) for layer in layers]
    split = count(weight for each in matrices for weight in each)
    whole = set(model.parameters()) - {weight for each in matrices for weight in each}
    trained_whole = count(weight for weight in whole if weight.requires_grad)
    with torch.device("meta"):
        shape = settings.confidence.layers, settings.confidence.rank
        confidence = count(ConfidenceAdapter.on_top_layers(base, None, *shape, seed=0).parameters())  # type: ignore

    # In float32, a trained weight has its master copy, its gradient, AdamW's two moments and its EMA.
    if is_full:  # The masters of split weights are those weights, and whole ones have whole gradients.
        weight_bytes, state = 4, 16 * (split + trained_whole) / ranks + 4 * trained_whole
    else:
        weight_bytes, state = _NF4_BYTES if settings.model.quantize else 2, 16 * trained_whole
    # FSDP2 holds the layer in use, the buffer that it came in and the next one's. If it is trained, also its
    # gradient, and two float32 buffers of gradients that are being summed.
    in_flight = count(matrices[0]) * (6 + 10 * is_full) * (ranks > 1)
    if settings.model.quantize:  # A matrix is dequantized for each product.
        in_flight += 2 * max(weight.numel() for weight in matrices[0])
    episodes = min(compute.batch_episodes, settings.train.tasks * settings.train.attempts / gpus)
    token_bytes = len(layers) * 2 * base.config.num_key_value_heads * _HEAD_SIZE * 2
    return {
        "weights": weight_bytes * split / ranks + sum(weight.nbytes for weight in whole),
        "optimisers": state + 20 * confidence,
        "in flight": in_flight,
        "KV cache": _CACHE_SLACK * episodes * episode_tokens * token_bytes,
        "pass": pass_peak(settings.model.model_copy(update={"quantize": None}), compute.batch_tokens),
    }


def count(weights: Iterable[Tensor]) -> int:
    return sum(weight.numel() for weight in weights)


def main(episode_tokens: int = 1400) -> None:
    """Print a table in GiB. The total adds every column, though the KV cache is freed for a sharded update."""
    set_up_libraries()
    for index, (preset, gpus, overrides) in enumerate(RUNS):
        settings = load_settings(preset, overrides)
        parts = needs(settings, gpus, episode_tokens)
        if index == 0:
            print(" | ".join(["| preset", "GPUs", *parts, "total |"]))
        label = " ".join(filter(None, [preset, settings.model.tuning, settings.model.quantize]))
        figures = [f"{size / 2**30:.1f}" for size in (*parts.values(), sum(parts.values()))]
        print(f"| {' | '.join([label, str(gpus), *figures])} |", flush=True)


if __name__ == "__main__":
    app = typer.Typer(pretty_exceptions_enable=False)
    app.command()(main)
    app()
