"""Side branches: a few tokens after each context, run under an extra adapter, that nothing later reads.

The contexts are constants to them, so training that adapter takes a backward pass over those tokens alone.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..loading import precision
from .cache import KVCache, KVHandle, SlotPool
from .packing import KEY_ALIGNMENT, Block, Blocks, Packing, SideLayout, pack
from .recurrent import CachedScans, plan_side_branches
from .tree import Branch, grow_tree

# Switches the adapter on, for the tokens in a mask of [rows, length] or for all. CUDA graphs hold the addresses
# of the adapter's weights, so those must be changed only in place.
Activate = Callable[[Tensor | None], AbstractContextManager]


class SideBranches(Protocol):
    def states(self, activate: Activate) -> Iterator[tuple[np.ndarray, Tensor]]:
        """In one or more pieces: some contexts' indices, and their final hidden states, [indices, width, size].

        The adapter stays on until the next piece is asked for, so that a checkpointed backward pass sees it.
        The first call must come while the contexts' handles are held. Later ones need no cache.
        """
        ...

    @property
    def nbytes(self) -> int:
        """The memory that is kept for later calls."""
        ...


class InPlaceBranches:
    """For one run without gradients. Their keys and values go into spare slots, which no conversation sees."""

    nbytes = 0

    def __init__(
        self,
        infer: Callable[[Packing, Activate], Tensor],
        cache: KVCache,
        contexts: Sequence[np.ndarray],
        handles: Sequence[KVHandle | None],
        tokens: np.ndarray,
        device: torch.device,
    ) -> None:
        self._infer, self._shape = infer, tokens.shape
        firsts, self._copies = _distinct(contexts, tokens)
        with torch.inference_mode():  # The cache may grow.
            spare = cache.allocate(tokens[firsts].size)
        self._reservation = cache.store(spare, spare)
        branches = []
        for row, own in zip(firsts, spare.reshape(len(firsts), -1), strict=True):
            slots = np.concatenate([cache.lookup(handles[row], contexts[row]), own])
            branches.append(
                Branch(np.concatenate([contexts[row], tokens[row]]), slots, len(contexts[row]), [row])
            )
        self._packing = pack(branches, cache, device)
        if cache.snapshots.stores:
            self._packing.scans = CachedScans(cache, handles, device).plan_dead_ends(branches)

    def states(self, activate: Activate) -> Iterator[tuple[np.ndarray, Tensor]]:
        with activate(None), torch.inference_mode():
            states = self._infer(self._packing, activate).unflatten(0, (-1, self._shape[1]))
        yield np.arange(self._shape[0]), states[self._copies.tolist()]


class PackedBranches:
    """Keeps the contexts' keys, values and recurrent states in the adapted layers, and its own output below."""

    def __init__(
        self,
        forward: Callable[[Packing], Tensor],
        cache: KVCache,
        contexts: Sequence[np.ndarray],
        handles: Sequence[KVHandle | None],
        tokens: np.ndarray,
        lowest: int,
        device: torch.device,
    ) -> None:
        self._forward, self._shape, self._lowest = forward, tokens.shape, lowest
        slots = list(map(cache.lookup, handles, contexts))
        self._kept: dict[int, Tensor] = {}
        used, kept = np.unique(np.concatenate(slots)), self._kept

        def context(layer: int) -> Tensor:
            entries = kept[layer] if layer in kept else cache.read(layer, used)
            if layer >= lowest:
                kept[layer] = entries
            return entries

        firsts, self._copies = _distinct(contexts, tokens)
        self._packing = _pack_branches(
            [contexts[row] for row in firsts],
            [np.searchsorted(used, slots[row]) for row in firsts],
            tokens[firsts],
            len(used),
            device,
        )
        self._packing.frozen, self._packing.context = lowest, context

        self._recurrent = SlotPool(0, len(firsts))
        if cache.snapshots.stores:
            ends = np.concatenate([cache.snapshots_of(handles[row])[-1].slots for row in firsts])
            self._recurrent.stores = {
                name: cache.snapshots.read(name, ends) for name in cache.snapshots.stores
            }
            self._packing.scans = plan_side_branches(self._recurrent, tokens.shape[1], device)

    def states(self, activate: Activate) -> Iterator[tuple[np.ndarray, Tensor]]:
        with activate(None):
            states = self._forward(self._packing).unflatten(0, (-1, self._shape[1]))
            yield np.arange(self._shape[0]), states[self._copies.tolist()]
        for block in self._packing.layout.blocks.each:
            block.masks, block.lookups = {}, {}
        stores: dict[Any, Tensor] = self._recurrent.stores
        self._recurrent.stores = {name: store for name, store in stores.items() if name[0] >= self._lowest}

    @property
    def nbytes(self) -> int:
        return sum(entries.nbytes for entries in self._kept.values()) + self._recurrent.nbytes


def _distinct(contexts: Sequence[np.ndarray], tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Attempts that agree so far have the same branch. Gives the rows to run, and each row's place among them."""
    first_rows: dict[bytes, int] = {}
    pairs = enumerate(zip(contexts, tokens, strict=True))
    firsts = [first_rows.setdefault(context.tobytes() + own.tobytes(), row) for row, (context, own) in pairs]
    return np.unique(firsts, return_inverse=True)


def _pack_branches(
    contexts: Sequence[np.ndarray],
    places: Sequence[np.ndarray],
    tokens: np.ndarray,
    constants: int,
    device: torch.device,
) -> Packing:
    """`places` has each context's places among the `constants` entries, after which come the branches' own.

    The steps of an episode share a row of attention, since each one's context extends the one before.
    """
    count, width = tokens.shape
    lengths = np.array([len(context) for context in contexts])
    positions = (lengths[:, None] + np.arange(width)).ravel()
    alike: dict[tuple[int, int], list[list[int]]] = defaultdict(list)
    for episode in grow_tree(contexts):
        alike[len(episode.members).bit_length(), len(episode.tokens).bit_length()].append(episode.members)

    def on_device(array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(device)

    blocks, order, outputs = [], np.empty(count * width, dtype=np.int64), 0
    for episodes in alike.values():
        most = width * max(map(len, episodes))
        length = max(lengths[steps[-1]] for steps in episodes)
        length += -(length + most) % KEY_ALIGNMENT
        queries = np.empty((len(episodes), most), dtype=np.int64)
        is_real = np.zeros_like(queries, dtype=bool)
        context_keys = np.zeros((len(episodes), length), dtype=np.int64)
        for row, steps in enumerate(episodes):
            own = (np.array(steps)[:, None] * width + np.arange(width)).ravel()
            queries[row], is_real[row, : len(own)] = np.resize(own, most), True
            context_keys[row, : lengths[steps[-1]]] = places[steps[-1]]
            order[own] = outputs + np.arange(len(own))
            outputs += most
        step = queries // width
        in_context = np.arange(length) < lengths[step][:, :, None]
        in_branch = (step[:, :, None] == step[:, None, :]) & is_real[:, None, :]
        context_positions = np.broadcast_to(np.arange(length), context_keys.shape)
        blocks.append(
            Block(
                on_device(queries),
                on_device(np.hstack([context_keys, constants + queries])),
                key_positions=on_device(np.hstack([context_positions, positions[queries]])),
                visible=on_device(np.dstack([in_context, in_branch])),
            )
        )
    slots = np.arange(count * width)
    layout = SideLayout(Blocks(blocks, on_device(order)))
    return Packing(on_device(tokens.ravel()), on_device(positions), on_device(slots), layout, cache=None)


class PlainBranches:
    """Reads every context again with the model's own forward pass, which is right for any architecture."""

    nbytes = 0

    def __init__(self, base: Any, contexts: Sequence[np.ndarray], tokens: np.ndarray, budget: int) -> None:
        self._base, self._width = base, tokens.shape[1]
        self._sequences = [np.concatenate(pair) for pair in zip(contexts, tokens, strict=True)]
        self._rows_a_pass = max(1, budget // max(map(len, self._sequences)))

    def states(self, activate: Activate) -> Iterator[tuple[np.ndarray, Tensor]]:
        base, every = self._base, np.arange(len(self._sequences))
        for rows in np.split(every, every[self._rows_a_pass :: self._rows_a_pass]):
            sequences = [torch.from_numpy(self._sequences[row]) for row in rows]
            tokens = pad_sequence(sequences, batch_first=True).to(base.device)
            ends = tokens.new_tensor([[len(sequence)] for sequence in sequences])
            position = torch.arange(tokens.shape[1], device=base.device)
            in_branch = (position >= ends - self._width) & (position < ends)
            with activate(in_branch):
                with precision(base):
                    hidden = base.base_model(input_ids=tokens, use_cache=False).last_hidden_state
                yield rows, hidden[in_branch].unflatten(0, (len(rows), -1))
