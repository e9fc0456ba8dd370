"""Checks of what only a real GPU can show: its kernels, its graphs and its allocator. They use random models."""

import gc
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from ..policy.engine.packed import PackedNetwork
from ..policy.loading import adapt, base_of, precision, trainable
from ..policy.settings import ModelSettings
from ..rl.oom import economise_update, within_memory

_VOCABULARY = 1024
_DENSE = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
}
_SLIDING = {"sliding_window": 48, "layer_types": ["sliding_attention", "full_attention"]}
# A family for each way through the engine. Every token goes to every expert, so rounding can't reroute one.
FAMILIES = {
    "qwen2": _DENSE,
    "gemma3_text": _DENSE | _SLIDING,
    "qwen3_moe": _DENSE | {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 64},
    "gpt_oss": _DENSE | _SLIDING | {"num_local_experts": 2, "num_experts_per_tok": 2},
    "qwen3_5_text": _DENSE
    | {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
}
# Where the passes of a rollout end. The last is 64 more than a multiple of 128, where cuDNN's gradient is NaN.
_PASS_ENDS = (120, 150, 151, 152, 190, 192)
_FORK = 130


class CheckFailed(Exception):
    """The engine gave a wrong result on this device."""


def checks(device: torch.device) -> Iterator[tuple[str, Callable[[], str]]]:
    """Each check's name, and a function that says what it measured or raises."""
    for family in FAMILIES:
        for dtype in (torch.bfloat16, torch.float32):
            yield (
                f"{family} in {str(dtype).removeprefix('torch.')}",
                partial(check_exactness, device, family, dtype),
            )
    yield "CUDA graphs", partial(check_graphs, device)
    yield "memory in float32", partial(check_linear_memory, device)
    yield "recovery from a full GPU", partial(check_recovery, device)


def check_exactness(device: torch.device, family: str, dtype: torch.dtype) -> str:
    """A rollout, a side branch and an update must be as near to float32 as the model's own pass is."""
    model, tokens = _random_model(family, dtype, device), _forking_tokens()
    exact = _plain_pass(_random_model(family, dtype, device).float(), tokens)
    own = _plain_pass(model, tokens)
    network = PackedNetwork(model, batch_tokens=4096, cuda_graphs=True)
    ends = np.array(_PASS_ENDS)
    trained = network.forward_train(list(tokens), [ends - 1] * len(tokens))
    found = {
        "rollout": _roll_out(network, tokens),
        "side branch": _side_states(network, tokens),
        "update": trained.detach(),
        "gradient": _gradient(model, trained),
    }
    errors = []
    for name, values in found.items():
        error, allowed = _error(values, exact[name]), 2 * _error(own[name], exact[name]) + 2e-3
        if not error <= allowed:
            raise CheckFailed(f"the {name} is off by {error:.1e}, and at most {allowed:.1e} is rounding")
        errors.append(f"{name} {error:.0e}")
    return f"errors: {', '.join(errors)}. {network.description}"


def check_graphs(device: torch.device) -> str:
    """Captures must serve every pass, and stay right after the cache has moved and the weights have changed."""
    model, tokens = _random_model("qwen2", torch.bfloat16, device), _forking_tokens()
    network = PackedNetwork(model, batch_tokens=4096, cuda_graphs=True)
    before = _roll_out(network, tokens)
    with torch.no_grad():
        for weight in trainable(model).values():
            weight *= 2
    network.cache.shrink()
    replayed, graphs = _roll_out(network, tokens), network.graphs
    if graphs is None or graphs.eager:
        raise CheckFailed("some passes were not replayed")
    network.graphs = None
    eager = _roll_out(network, tokens)
    if not (error := _error(replayed, eager)) < _error(before, eager) / 10:
        raise CheckFailed(f"replayed and eager passes differ by {error:.1e}")
    return f"{graphs.replayed} passes replayed, within {error:.0e} of eager ones"


def check_linear_memory(device: torch.device) -> str:
    """Attention in float32 must not hold a score for every pair of tokens."""
    model, length = _random_model("qwen2", torch.float32, device), 16384
    network, tokens = PackedNetwork(model, length, cuda_graphs=False), _tokens(1, length)
    used = _peak_memory(device, partial(_update, network, model, tokens))
    if used > _DENSE["num_attention_heads"] * length**2 * torch.float32.itemsize:
        raise CheckFailed(f"an update on {length} tokens took {used / 2**30:.1f} GiB")
    return f"{used / 2**30:.1f} GiB for an update on {length} tokens"


def check_recovery(device: torch.device) -> str:
    """With this process's allocator held to half of what an update takes, it must give the same gradient."""
    model, tokens = _random_model("qwen2", torch.bfloat16, device), _tokens(64, 1024)
    network = PackedNetwork(model, tokens.size, cuda_graphs=False)
    update = partial(_update, network, model, tokens)
    expected, needed = update(), _peak_memory(device, update)
    gc.collect()
    torch.cuda.empty_cache()
    limit = torch.cuda.memory_reserved(device) + needed / 2
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info(device)[1], device)
    try:
        error = _error(within_memory(update, partial(economise_update, network)), expected)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, device)
    if network.batch_tokens == tokens.size:
        raise CheckFailed("the update never ran out of memory")
    if not error < 0.02:
        raise CheckFailed(f"the gradient changed by {error:.1e}")
    return f"went on with batch_tokens={network.batch_tokens}, and the gradient within {error:.0e}"


def _random_model(family: str, dtype: torch.dtype, device: torch.device) -> Any:
    torch.manual_seed(0)
    ids = {"vocab_size": _VOCABULARY, "bos_token_id": 1, "eos_token_id": 0, "pad_token_id": None}
    config = AutoConfig.for_model(family, initializer_range=0.05, **ids, **FAMILIES[family])
    model = adapt(AutoModelForCausalLM.from_config(config, dtype=dtype), ModelSettings(name=family))
    for weight in trainable(model).values():
        weight.data.normal_(std=0.03)  # A new adapter changes nothing, which would hide a fault in it.
    return model.to(device)


def _tokens(rows: int, length: int) -> np.ndarray:
    return np.random.default_rng(0).integers(2, _VOCABULARY, (rows, length))


def _forking_tokens() -> np.ndarray:
    tokens = _tokens(3, _PASS_ENDS[-1])
    tokens[1, :_FORK] = tokens[0, :_FORK]
    return tokens


def _plain_pass(model: Any, tokens: np.ndarray) -> dict[str, Tensor]:
    inputs = torch.from_numpy(tokens).to(model.device)
    with precision(model):
        states = base_of(model).base_model(inputs, use_cache=False).last_hidden_state
    at_ends = states[:, [end - 1 for end in _PASS_ENDS]].flatten(0, 1)
    side = states[:, -2:].detach()
    found = {"rollout": at_ends.detach(), "side branch": torch.cat([side, side]), "update": at_ends.detach()}
    return found | {"gradient": _gradient(model, at_ends)}


@torch.inference_mode()
def _roll_out(network: PackedNetwork, tokens: np.ndarray) -> Tensor:
    handles: Any = [None] * len(tokens)
    found = []
    for end in _PASS_ENDS:
        states, handles = network.forward_cached(list(tokens[:, :end]), handles)
        found.append(states)
    return torch.stack(found, dim=1).flatten(0, 1)


def _side_states(network: PackedNetwork, tokens: np.ndarray) -> Tensor:
    """The last two tokens as a side branch with no adapter: run in place, and then as for training."""
    handles: Any = [None] * len(tokens)
    found = []
    for once in (True, False):
        branches, handles = network.side_branches(list(tokens[:, :-2]), handles, tokens[:, -2:], 1, once)
        found += [states for _, states in branches.states(_no_adapter)]
    return torch.cat(found)


def _no_adapter(_: Tensor | None) -> torch.no_grad:
    return torch.no_grad()


def _update(network: PackedNetwork, model: Any, tokens: np.ndarray) -> Tensor:
    last = np.array([tokens.shape[1] - 1])
    passes = (
        network.forward_train(list(tokens[rows]), [last] * len(rows))
        for rows in network.batches(list(tokens))
    )
    return torch.stack([_gradient(model, states) for states in passes]).sum(0)


def _gradient(model: Any, states: Tensor) -> Tensor:
    loss = (states.float() @ torch.linspace(-1, 1, states.shape[1], device=states.device)).sum()
    return torch.cat([each.flatten() for each in torch.autograd.grad(loss, list(trainable(model).values()))])


def _error(found: Tensor, expected: Tensor) -> float:
    return ((found.float() - expected.float()).norm() / expected.float().norm()).item()


def _peak_memory(device: torch.device, work: Callable[[], object]) -> int:
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    work()
    return torch.cuda.max_memory_allocated(device) - before
