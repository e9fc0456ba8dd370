"""Attention over packed branches, plugged into transformers so that no model's code is ours.

Every other part of a layer sees one row of unread tokens, with no padding. Only here are they sorted
back into sequences, each looking up its keys and values by slot.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from . import varlen
from .packing import CURRENT, Block, Packing

IMPLEMENTATION = "foresay"
_CPU_SCORES = 2**20  # So many attention scores stay in a core's cache.
_BAND = 256  # Queries that attend at a time in a CPU's causal attention.
_LONGEST_KEPT = 2048  # Past this length, its backward pass makes the scores again, to keep memory linear.
_EXPLICIT_SCORES = 2**27  # At most so many are held at once where no fused kernel applies.
_HARMLESS = frozenset({"position_ids", "cache_position"})  # Tensors that models pass on for other kernels.


@dataclass(frozen=True)
class _Variant:
    """What sets one layer's attention apart."""

    layer: int
    scale: float
    window: int | None
    softcap: float | None  # Scores are squashed to within plus or minus this.
    sinks: Tensor | None  # [heads]: one more score in each softmax, with no value behind it.

    @property
    def has_fused_kernel(self) -> bool:
        return self.softcap is None and self.sinks is None


def attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """[1, heads, tokens, size] in, and [1, tokens, heads, size] out, as transformers has it."""
    unknown = [name for name, option in options.items() if torch.is_tensor(option) and name not in _HARMLESS]
    if unknown or attention_mask is not None:
        raise NotImplementedError(f"its attention takes {' and '.join(unknown) or 'a mask of its own'}")
    packing = CURRENT.get()
    window = options.get("sliding_window", packing.window)
    variant = _Variant(packing.layer, scaling or query.shape[-1] ** -0.5, window, softcap, s_aux)
    query, key, value = (each[0].transpose(0, 1).to(value.dtype) for each in (query, key, value))
    value_size = value.shape[-1]
    if value_size < key.shape[-1]:  # As in DeepSeek's latent attention.
        value = pad(value, (0, key.shape[-1] - value_size))
    output = packing.outside_graphs(partial(_attend, variant), query, torch.stack([key, value], dim=1))
    return output[None, ..., :value_size], None


def _attend(variant: _Variant, packing: Packing, query: Tensor, entries: Tensor) -> Tensor:
    """query: [tokens, heads, size]; entries: [tokens, 2, key heads, size], which holds keys and values."""
    if packing.cache is not None:
        entries = packing.cache.write(variant.layer, packing.slots, entries)
    elif packing.context is not None:
        entries = torch.cat([packing.context(variant.layer), entries])
    flash = variant.has_fused_kernel and varlen.has_kernel(query.device, query.dtype, query.shape[-1])
    if flash and (ragged := packing.layout.ragged):
        return ragged.attend(query, entries, variant.scale, variant.window, packing.cache is not None)
    blocks = packing.layout.blocks
    outputs = [_attend_block(block, query, entries, packing.positions, variant) for block in blocks.each]
    return (torch.cat(outputs) if len(outputs) > 1 else outputs[0]).index_select(0, blocks.order)


def _attend_block(
    block: Block, query: Tensor, entries: Tensor, positions: Tensor, variant: _Variant
) -> Tensor:
    """query: [tokens, heads, size]; entries: [slots, 2, key heads, size]. Gives [rows x width, heads, size]."""
    (rows, width), (_, heads, size) = block.queries.shape, query.shape
    queries = query.index_select(0, block.queries.flatten()).view(rows, width, heads, size).transpose(1, 2)
    keys, values = _gather(block, entries)
    window, group = variant.window, heads // keys.shape[1]
    if variant.has_fused_kernel and block.aligned and (window is None or window >= width):
        output = _causal_attention(queries, keys, values, variant.scale)
    else:
        # The heads of a group pass as further queries: CUDA has no fused kernel for them under a mask.
        if (window, group) not in block.masks:
            block.masks[window, group] = _mask(block, positions, window, query.dtype).repeat(1, 1, group, 1)
        attention = _masked_attention if variant.has_fused_kernel else _explicit_attention
        folded = queries.reshape(rows, -1, group * width, size)
        output = attention(folded, keys, values, block.masks[window, group], variant)
    return output.reshape(rows, heads, width, size).transpose(1, 2).reshape(-1, heads, size)


def _gather(block: Block, entries: Tensor) -> Tensor:
    """The block's keys and values: [2, rows, key heads, length, size]."""
    key_heads = entries.shape[2]
    if key_heads not in block.lookups:
        parts = torch.arange(2 * key_heads, device=entries.device).view(2, 1, -1, 1)
        block.lookups[key_heads] = block.keys[:, None] * parts.numel() + parts
    lookup = block.lookups[key_heads]
    return entries.flatten(0, 2).index_select(0, lookup.flatten()).unflatten(0, lookup.shape)


def _causal_attention(queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
    """All are [rows, heads, length, size].

    On CUDA, only FlashAttention takes grouped heads. Where that doesn't apply, as in float32, they would
    fall to a kernel whose memory is quadratic in the length, so each query head gets a copy.
    """
    if _prefers_products(queries):
        return _causal_products(queries * scale, keys, values)
    group = queries.shape[1] // keys.shape[1]
    if group > 1 and not queries.is_cpu:
        keys, values = keys.repeat_interleave(group, dim=1), values.repeat_interleave(group, dim=1)
    grouped = keys.shape[1] < queries.shape[1]
    return scaled_dot_product_attention(
        queries, keys, values, is_causal=True, scale=scale, enable_gqa=grouped
    )


def _prefers_products(queries: Tensor) -> bool:
    """On a CPU, torch's fused kernel gains little from bfloat16. Plain products take half its time."""
    return queries.is_cpu and queries.dtype == torch.bfloat16


def _causal_products(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """A band of queries at a time, so that its scores stay in the core's cache and later keys are skipped."""
    length, key_heads = keys.shape[2], keys.shape[1]
    keys = keys.mT.contiguous()  # Otherwise the bands' gradients would be added up across strides.
    later = queries.new_full((_BAND, _BAND), -torch.inf).triu(1)

    def attend_band(band: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """band: [key heads, group, width, size]. It ends where the keys do."""
        width = band.shape[2]
        scores = torch.bmm(band.flatten(1, 2), keys)
        # Adding a constant changes no gradient, so autograd need not see it.
        scores.detach().unflatten(1, (-1, width))[..., -width:].add_(later[:width, :width])
        return torch.bmm(scores.softmax(-1), values).unflatten(1, (-1, width))

    if torch.is_grad_enabled() and length > _LONGEST_KEPT:
        attend_band = partial(checkpoint, attend_band, use_reentrant=False)  # type: ignore
    rows = []
    for row, row_keys, row_values in zip(queries.unflatten(1, (key_heads, -1)), keys, values, strict=True):
        bands = zip(row.split(_BAND, dim=2), range(_BAND, length + _BAND, _BAND), strict=True)
        outputs = [attend_band(band, row_keys[..., :end], row_values[:, :end]) for band, end in bands]
        rows.append(torch.cat(outputs, dim=2))
    return torch.stack(rows)


def _masked_attention(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, variant: _Variant
) -> Tensor:
    """queries: [rows, key heads, group x width, size]; mask: [rows, 1, group x width, length]."""
    rows = _CPU_SCORES // (queries.shape[1] * mask[0].numel())
    if not (rows and _prefers_products(queries)):
        return scaled_dot_product_attention(queries, keys, values, mask, scale=variant.scale)
    pieces = zip(*(each.split(rows) for each in (queries * variant.scale, keys, values, mask)), strict=True)
    return torch.cat([(q @ k.mT).add_(hidden).softmax(-1) @ v for q, k, v, hidden in pieces])


def _explicit_attention(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, variant: _Variant
) -> Tensor:
    """As `_masked_attention`, with sinks or a soft cap. The backward pass makes a long row's scores again."""

    def attend_piece(queries: Tensor, mask: Tensor, sinks: Tensor | None = None) -> Tensor:
        scores = (queries @ keys.mT).float() * variant.scale
        if variant.softcap is not None:
            scores = variant.softcap * torch.tanh(scores / variant.softcap)
        scores = scores + mask
        if sinks is not None:
            scores = torch.cat([scores, sinks.expand(len(scores), -1, -1, -1)], dim=-1)
        return scores.softmax(-1)[..., : keys.shape[2]].to(values.dtype) @ values

    rows, key_heads, count, _ = queries.shape
    inputs = [queries, mask]
    if variant.sinks is not None:
        by_head = variant.sinks.view(1, key_heads, -1, 1)
        inputs.append(by_head.repeat_interleave(count // by_head.shape[2], dim=2))
    at_once = max(1, _EXPLICIT_SCORES // (rows * key_heads * keys.shape[2]))
    if torch.is_grad_enabled() and 8 * count > at_once:
        attend_piece = partial(checkpoint, attend_piece, use_reentrant=False)  # type: ignore
    return torch.cat(list(map(attend_piece, *(each.split(at_once, dim=2) for each in inputs))), dim=2)


def _mask(block: Block, positions: Tensor, window: int | None, dtype: torch.dtype) -> Tensor:
    """[rows, 1, width, length]. Padding lies past the last query's position, so causality hides it too."""
    keys = torch.arange(block.keys.shape[1], device=positions.device)
    if block.key_positions is not None:
        keys = block.key_positions[:, None, None]
    distance = positions[block.queries][:, None, :, None] - keys
    hidden = distance < 0 if window is None else (distance < 0) | (distance >= window)
    if block.visible is not None:
        hidden |= ~block.visible[:, None]
    return torch.zeros_like(distance, dtype=dtype).masked_fill_(hidden, -torch.inf)


AttentionInterface.register(IMPLEMENTATION, attend)
