"""The KV cache: a slot for each token, shared between the episodes that have read the same tokens."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import numpy as np
import torch
from torch import Tensor

from .tree import NO_SLOTS, shared_length

SCRATCH = 0  # Padding reads and writes this slot.


@dataclass(frozen=True, eq=False)
class Snapshot:
    """Where the states of a hybrid's recurrent layers are kept, as they were after one token."""

    length: int  # The number of tokens up to and including that one.
    token_slot: int  # That token's slot in the KV cache.
    slots: np.ndarray  # The one slot that holds the states, in the pool of snapshots.

    def lies_on(self, token_slots: np.ndarray) -> bool:
        """Whether the sequence with these slots passes through this snapshot's token."""
        return self.length <= len(token_slots) and token_slots[self.length - 1] == self.token_slot


@dataclass(frozen=True, eq=False)
class KVHandle:
    """What one conversation has read. Its slots stay reserved for as long as anyone holds it."""

    tokens: np.ndarray
    slots: np.ndarray
    snapshots: list[Snapshot] = field(default_factory=list)


class SlotPool:
    """Named tensors of [capacity, ...], which grow together. A slot is free again once nothing holds it."""

    def __init__(self, smallest: int, capacity: int = 1) -> None:
        self.capacity, self._smallest = capacity, smallest
        self.stores: dict[Hashable, Tensor] = {}
        self._free = NO_SLOTS
        self._holders: WeakSet[Any] = WeakSet()
        self._handed_out: list[np.ndarray] = []  # Allocated for the current pass, and not yet held.

    @property
    def nbytes(self) -> int:
        return sum(store.nbytes for store in self.stores.values())

    def allocate(self, count: int) -> np.ndarray:
        if count > len(self._free):
            self._make_room(count)
        slots, self._free = self._free[:count], self._free[count:]
        self._handed_out.append(slots)
        return slots

    def hold(self, holder: KVHandle | Snapshot) -> None:
        """Reserve the holder's slots until it is garbage collected."""
        self._handed_out.clear()
        self._holders.add(holder)

    def write(self, name: Hashable, slots: Tensor, values: Tensor) -> Tensor:
        """Keep a value for each slot, and return the whole store of that name."""
        if name not in self.stores:
            self.stores[name] = values.new_zeros(self.capacity, *values.shape[1:])
        return self.stores[name].index_copy_(0, slots, values)

    def read(self, name: Hashable, slots: np.ndarray) -> Tensor:
        return self.stores[name][torch.from_numpy(slots)]

    def invalidate(self) -> None:
        """Void every handle, as is needed whenever the weights have changed."""
        self._holders.clear()

    def clear(self) -> None:
        """Invalidate, and give back the stores' memory too."""
        self.invalidate()
        self.stores.clear()

    def shrink(self) -> None:
        """Clear, and make the next stores only as large as they have to be."""
        self.clear()
        self.capacity, self._free, self._handed_out = 1, NO_SLOTS, []

    def _make_room(self, count: int) -> None:
        in_use = np.zeros(self.capacity, dtype=bool)
        in_use[np.concatenate([[SCRATCH], *self._handed_out, *(each.slots for each in self._holders)])] = True
        needed = int(in_use.sum()) + count
        if needed > 0.9 * self.capacity:  # Any fuller, and nearly every pass would come back here.
            added = max(int(1.5 * needed), self._smallest) - self.capacity
            for name, store in self.stores.items():
                self.stores[name] = torch.cat([store, store.new_zeros(added, *store.shape[1:])])
            self.capacity += added
            in_use = np.pad(in_use, (0, added))
        self._free = np.flatnonzero(~in_use)


class KVCache(SlotPool):
    """Each layer's keys and values by slot, with whatever else is kept for each token."""

    def __init__(self) -> None:
        super().__init__(smallest=2048)
        self.snapshots = SlotPool(smallest=8)
        # The plain path's transformers caches.
        self.own: WeakKeyDictionary[KVHandle, Any] = WeakKeyDictionary()
        self.stays_for_updates = True  # Until an update runs out of memory.

    def lookup(self, kv: KVHandle | None, tokens: np.ndarray) -> np.ndarray:
        """The slots that are still good for the start of `tokens`."""
        if kv is None or kv not in self._holders:
            return NO_SLOTS
        return kv.slots[: shared_length(kv.tokens, tokens)]

    def snapshots_of(self, kv: KVHandle | None) -> list[Snapshot]:
        return kv.snapshots if kv is not None and kv in self._holders else []

    def store(self, tokens: np.ndarray, slots: np.ndarray, snapshots: Sequence[Snapshot] = ()) -> KVHandle:
        kv = KVHandle(tokens, slots, list(snapshots))
        self.hold(kv)
        return kv

    def invalidate(self) -> None:
        super().invalidate()
        self.snapshots.invalidate()
        self.own.clear()

    def clear(self) -> None:
        super().clear()
        self.snapshots.clear()

    def shrink(self) -> None:
        super().shrink()
        self.snapshots.shrink()
