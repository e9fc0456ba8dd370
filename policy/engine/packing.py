"""One pass's input: the unread tokens of many sequences in one row, and where each belongs."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .cache import SCRATCH, KVCache
from .recurrent import ScanPlan
from .tree import Branch
from .varlen import Ragged

KEY_ALIGNMENT = 16  # CUDA's fused kernels copy a mask whose rows are not aligned to this.

# Takes the packing and tensors of [tokens, ...]. Gives a tensor like the first of them, or nothing.
Operation = Callable[..., Tensor | None]


@dataclass
class Block:
    """Branches of similar size, padded so that they attend in one call."""

    queries: Tensor  # [rows, width]: places in the packed row.
    keys: Tensor  # [rows, length]: slots, in order of position.
    aligned: bool = False  # Query i stands at position i, so plain causal attention needs no mask.
    masks: dict[tuple, Tensor] = field(default_factory=dict)  # Made once, for all layers of one kind.
    lookups: dict[int, Tensor] = field(default_factory=dict)  # Likewise: where each head's keys lie.
    key_positions: Tensor | None = None  # [rows, length], where keys are not simply in order of position.
    visible: Tensor | None = None  # [rows, width, length], where a query may see only some earlier keys.


@dataclass
class Blocks:
    each: list[Block]
    order: Tensor  # [tokens]: the place of each token among the blocks' outputs.


@dataclass
class TreeLayout:
    """How the packed row sorts back into sequences, in each kernel's form. Only the forms in use are built."""

    branches: Sequence[Branch]
    device: torch.device

    @cached_property
    def ragged(self) -> Ragged:
        return Ragged(self.branches, self.device)

    @cached_property
    def blocks(self) -> Blocks:
        branches = self.branches
        offsets = np.cumsum([0, *(branch.unread for branch in branches)])
        similar: dict[tuple[bool, int, int], list[int]] = defaultdict(list)
        for index, branch in enumerate(branches):
            aligned = branch.start < branch.unread
            width_class = 0 if aligned else branch.unread.bit_length()
            similar[aligned, width_class, len(branch.tokens).bit_length()].append(index)

        blocks, order, outputs = [], np.empty(offsets[-1], dtype=np.int64), 0
        for (aligned, _, _), members in similar.items():
            length = max(len(branches[index].tokens) for index in members)
            length += -length % KEY_ALIGNMENT
            width = length if aligned else max(branches[index].unread for index in members)
            queries = np.empty((len(members), width), dtype=np.int64)
            keys = np.full((len(members), length), SCRATCH, dtype=np.int64)
            for row, index in enumerate(members):
                branch = branches[index]
                skipped = branch.start if aligned else 0
                queries[row] = offsets[index] + (np.arange(width) - skipped).clip(0, branch.unread - 1)
                keys[row, : len(branch.slots)] = branch.slots
                order[offsets[index] : offsets[index + 1]] = outputs + skipped + np.arange(branch.unread)
                outputs += width
            blocks.append(Block(self._on_device(queries), self._on_device(keys), aligned))
        return Blocks(blocks, self._on_device(order))

    def _on_device(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device)


@dataclass
class SideLayout:
    """Side branches take only padded blocks, in which an episode's steps share one copy of its context."""

    blocks: Blocks
    ragged: None = None


@dataclass
class Packing:
    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens]
    layout: TreeLayout | SideLayout
    cache: KVCache | None  # None in training, where a token's slot is its place in the packed row.
    scans: ScanPlan | None = None  # For a hybrid's recurrent layers.
    frozen: int = 0  # How many layers at the bottom have nothing to train.
    frozen_output: Tensor | None = None  # [1, tokens, hidden size]: theirs, once it is known.
    context: Callable[[int], Tensor] | None = None  # By layer: constant entries, put before the new ones.
    layer: int = 0  # The one that is running.
    window: int | None = None  # That layer's sliding window, according to the model's configuration.
    defer: Callable[..., Tensor | None] | None = None  # Set while CUDA graphs are being captured.

    def outside_graphs(self, operation: Operation, *inputs: Tensor) -> Any:
        """Run an operation that depends on the layout or the cache, which a CUDA graph must not hold."""
        return self.defer(operation, *inputs) if self.defer else operation(self, *inputs)


# That of the layer that is running. Not every family's layers pass their arguments on to attention.
CURRENT: ContextVar[Packing] = ContextVar("packing")


def pack(branches: Sequence[Branch], cache: KVCache | None, device: torch.device) -> Packing:
    columns = [(b.tokens[b.start :], np.arange(b.start, len(b.tokens)), b.slots[b.start :]) for b in branches]
    tokens, positions, slots = torch.from_numpy(np.concatenate(columns, axis=1)).to(device)
    return Packing(tokens, positions, slots, TreeLayout(branches, device), cache)
