"""The engine's CUDA path on a simulated accelerator, which enforces CUDA's rules and counts kernels.

The simulator is `second_device.py`, in the folder above FORESAY_TEST_DATA. This adds the two kernels that
the engine needs beyond it. FlashAttention's follows the checks in torch's `flash_api.cpp`.
"""

import contextlib
from importlib.util import module_from_spec, spec_from_file_location
from itertools import pairwise
from types import SimpleNamespace
from unittest.mock import patch

import torch

from foresay.policy.engine import attention, fused, varlen


def load_simulator(path):
    """It registers a device and replaces torch's attention for good, so it needs a process of its own."""
    spec = spec_from_file_location("second_device", path)
    simulator = module_from_spec(spec)
    spec.loader.exec_module(simulator)
    return simulator


def flash_attention(q, k, v, starts, key_starts, most_q, most_k, causal, scale, window, _, used, table, __):
    assert q.dtype == k.dtype == v.dtype and q.stride(-1) == k.stride(-1) == v.stride(-1) == 1
    assert q.shape[-1] % 8 == 0 and k.shape == v.shape and causal == (window == [-1, 0])
    for each in (starts, key_starts, used, table):
        assert each is None or (
            each.dtype == torch.int32 and each.is_contiguous() and each.device == q.device
        )
    if table is None:
        spans = [slice(*span) for span in pairwise(key_starts.tolist())]
    else:
        assert key_starts is None and k.shape[1] == 1 and not q.requires_grad
        spans, k, v = [row[:n].long() for row, n in zip(table, used.tolist(), strict=True)], k[:, 0], v[:, 0]
    outputs = []
    assert starts[-1] == len(q)
    for (start, end), span in zip(pairwise(starts.tolist()), spans, strict=True):
        keys, values = (each[span].repeat_interleave(q.shape[1] // k.shape[1], 1).float() for each in (k, v))
        assert end - start <= most_q and len(keys) <= most_k
        places = torch.arange(len(keys), device=q.device)
        distance = places[start - end :, None] - places  # The last query stands at the last key.
        left, right = (len(keys) if side < 0 else side for side in window)
        scores = torch.einsum("qhd,khd->hqk", q[start:end].float(), keys) * scale
        weights = scores.masked_fill((distance > left) | (-distance > right), -torch.inf).softmax(-1)
        outputs.append(torch.einsum("hqk,khd->qhd", weights, values).to(q.dtype))
    return torch.cat(outputs), None, None


@contextlib.contextmanager
def device(simulator, flash):
    """`flash` is the version of FlashAttention, or None. Unlike the real one, it takes float32 too."""
    stats, fused_norm = simulator.STATS, torch.nn.functional.rms_norm

    def as_kernels(count, function):
        """Count a function as so many kernels, however many it takes here."""

        def call(*arguments):
            before, tape = stats.copy(), simulator.STATE.tape
            recorded = len(tape or ())
            result = function(*arguments)
            stats.clear()
            stats.update(before + type(stats)(kernels=count))
            if tape is not None:
                simulator.SURPLUS[id(tape)] += len(tape) - recorded - count
            return result

        return call

    class Graph(simulator.Graph):
        def replay(self):
            super().replay()
            stats["replayed kernels"] -= simulator.SURPLUS[id(self.tape)]

    def stream(*_):
        return SimpleNamespace(wait_stream=lambda _: None)

    simulator.SURPLUS = type(stats)()
    stats.clear()
    simulator.SHAPES.clear()
    with contextlib.ExitStack() as stack:
        for target, name, value in [
            (attention, "scaled_dot_product_attention", simulator._attention),
            (fused, "rms_norm", as_kernels(1, fused_norm)),  # CUDA has `_fused_rms_norm`.
            # The kernel itself, the one that joins a split context, and torch's zeros for the dropout state.
            (torch.ops.torch_attn, "_varlen_attn", as_kernels(3, flash_attention)),
            (varlen, "has_kernel", lambda device, *_: bool(flash) and device == simulator.CARD),
            (torch.nn.attention, "current_flash_attention_impl", lambda: "FA3" if flash == 3 else None),
            (torch.cuda, "Stream", stream),
            (torch.cuda, "current_stream", stream),
            (torch.cuda, "stream", lambda _: contextlib.nullcontext()),
            (torch.cuda, "CUDAGraph", Graph),
            (torch.cuda, "graph", simulator._capture),
            (torch.cuda, "get_sync_debug_mode", lambda: 0),
            (torch.cuda, "set_sync_debug_mode", lambda _: None),
            (torch.nn.Module, "_apply", simulator._apply),
        ]:
            stack.enter_context(patch.object(target, name, value))
        torch._C._set_only_lift_cpu_tensors(True)
        stack.callback(torch._C._set_only_lift_cpu_tensors, False)
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.enter_context(simulator._Mode())
        yield simulator.CARD
