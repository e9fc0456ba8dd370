"""Attention over packed branches, plugged into transformers so that no model's code is ours.

Every other part of a layer sees one row of unread tokens, with no padding. Only here are they sorted
back into sequences, each looking up its keys and values by slot.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from .cache import SCRATCH, KVCache
from .tree import Branch

IMPLEMENTATION = "foresay"
KEY_ALIGNMENT = 16  # CUDA's fused kernels copy a mask whose rows are not so aligned
_CPU_SCORES = 2**20  # attention scores that stay in a core's cache


@dataclass
class Block:
    """Branches of like size, which attend in one call."""

    queries: Tensor  # [rows, width]: places in the packed row
    keys: Tensor  # [rows, length]: slots, in order of position
    aligned: bool = False  # query i stands at position i, so plain causal attention needs no mask
    masks: dict[int | None, Tensor] = field(default_factory=dict)  # by window; every layer uses the same
    lookup: Tensor | None = None  # likewise: where each head's keys and values lie among the entries
    key_positions: Tensor | None = None  # [rows, length], where keys are not simply in order of position
    visible: Tensor | None = None  # [rows, width, length], where a query may see only some earlier keys


@dataclass
class Packing:
    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens]
    blocks: list[Block]
    order: Tensor  # [tokens]: the place of each among the blocks' outputs
    cache: KVCache | None  # None in training, where a token's slot is its place in the packed row
    frozen: int = 0  # how many layers at the bottom have nothing to train
    frozen_output: Tensor | None = None  # [1, tokens, hidden size]: theirs, once it is known
    context: Callable[[int], Tensor] | None = None  # by layer: constant entries, put before the new ones


def pack(branches: Sequence[Branch], cache: KVCache | None, device: torch.device) -> Packing:
    offsets = np.cumsum([0, *(branch.unread for branch in branches)])
    alike: dict[tuple[bool, int, int], list[int]] = defaultdict(list)
    for index, branch in enumerate(branches):
        aligned = branch.start < branch.unread
        alike[aligned, 0 if aligned else branch.unread.bit_length(), len(branch.tokens).bit_length()].append(
            index
        )

    def on_device(array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(device)

    blocks, order, outputs = [], np.empty(offsets[-1], dtype=np.int64), 0
    for (aligned, _, _), members in alike.items():
        length = max(len(branches[index].tokens) for index in members)
        length += -length % KEY_ALIGNMENT
        width = length if aligned else max(branches[index].unread for index in members)
        queries = np.empty((len(members), width), dtype=np.int64)
        for row, index in enumerate(members):
            branch, skipped = branches[index], branches[index].start if aligned else 0
            queries[row] = offsets[index] + (np.arange(width) - skipped).clip(0, branch.unread - 1)
            order[offsets[index] : offsets[index + 1]] = outputs + skipped + np.arange(branch.unread)
            outputs += width
        keys = slot_table([branches[index] for index in members], len(members), length)
        blocks.append(Block(on_device(queries), on_device(keys), aligned))
    return Packing(
        tokens=on_device(np.concatenate([branch.tokens[branch.start :] for branch in branches])),
        positions=on_device(np.concatenate([np.arange(b.start, len(b.tokens)) for b in branches])),
        slots=on_device(np.concatenate([branch.slots[branch.start :] for branch in branches])),
        blocks=blocks,
        order=on_device(order),
        cache=cache,
    )


def slot_table(branches: Sequence[Branch], rows: int, length: int) -> np.ndarray:
    table = np.full((rows, length), SCRATCH, dtype=np.int64)
    for row, branch in zip(table, branches, strict=False):
        row[: len(branch.slots)] = branch.slots
    return table


def attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    packing: Packing,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """[1, heads, tokens, size] in, and [1, tokens, heads, size] out, as transformers has it."""
    query = query[0].transpose(0, 1).to(value.dtype)
    entries = torch.stack([key[0].transpose(0, 1).to(value.dtype), value[0].transpose(0, 1)], dim=1)
    if packing.cache is not None:
        entries = packing.cache.write(module.layer_idx, packing.slots, entries)
    elif packing.context is not None:
        entries = torch.cat([packing.context(module.layer_idx), entries])
    outputs = [
        _attend_block(block, query, entries, packing.positions, scaling, sliding_window)
        for block in packing.blocks
    ]
    return torch.cat(outputs).index_select(0, packing.order)[None], None


def _attend_block(
    block: Block, query: Tensor, entries: Tensor, positions: Tensor, scaling: float | None, window: int | None
) -> Tensor:
    """query: [tokens, heads, size]; entries: [slots, 2, key heads, size]. Gives [rows x width, heads, size]."""
    (rows, width), (_, heads, size) = block.queries.shape, query.shape
    queries = query.index_select(0, block.queries.flatten()).view(rows, width, heads, size).transpose(1, 2)
    if block.lookup is None:
        parts = torch.arange(2 * entries.shape[2], device=entries.device).view(2, 1, -1, 1)
        block.lookup = block.keys[:, None] * parts.numel() + parts  # [2, rows, key heads, length]
    keys, values = (
        entries.flatten(0, 2).index_select(0, block.lookup.flatten()).unflatten(0, block.lookup.shape)
    )
    if block.aligned and (window is None or window >= width):
        output = scaled_dot_product_attention(
            queries, keys, values, is_causal=True, scale=scaling, enable_gqa=True
        )
    else:
        # Heads that share keys pass as further queries: CUDA has no fused kernel for them under a mask.
        sharing = heads // keys.shape[1]
        if window not in block.masks:
            block.masks[window] = _mask(block, positions, window, query.dtype).repeat(1, 1, sharing, 1)
        folded = queries.reshape(rows, -1, sharing * width, size)
        output = _masked_attention(folded, keys, values, block.masks[window], scaling or size**-0.5)
    return output.reshape(rows, heads, width, size).transpose(1, 2).reshape(-1, heads, size)


def _masked_attention(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float) -> Tensor:
    """On a CPU, torch's fused kernel is no faster in bfloat16 than in float32. Plain products are, forward."""
    rows = _CPU_SCORES // (queries.shape[1] * mask[0].numel())
    if queries.requires_grad or not (rows and queries.is_cpu and queries.dtype == torch.bfloat16):
        return scaled_dot_product_attention(queries, keys, values, mask, scale=scale)
    pieces = zip(*(tensor.split(rows) for tensor in (queries * scale, keys, values, mask)), strict=True)
    return torch.cat([(q @ k.mT).add_(hidden).softmax(-1) @ v for q, k, v, hidden in pieces])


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
