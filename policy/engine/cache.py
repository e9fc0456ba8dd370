"""Keys and values, a slot a token, shared between the episodes that have read the same tokens."""

from collections.abc import Hashable
from dataclasses import dataclass
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor

from .tree import NO_SLOTS, shared_length

SCRATCH = 0  # padding reads and writes this slot


@dataclass(frozen=True, eq=False)
class KVHandle:
    """What one conversation has read. Its slots stay reserved for as long as anyone holds it."""

    tokens: np.ndarray
    slots: np.ndarray


class KVCache:
    def __init__(self) -> None:
        self.capacity = 1
        self.epoch = 0  # changes whenever the stores move
        self.stays_for_updates = True  # until one runs out of memory
        self._stores: dict[Hashable, Tensor] = {}
        self._free = NO_SLOTS
        self._handles: WeakSet[KVHandle] = WeakSet()
        self._handed_out: list[np.ndarray] = []  # in the current read, and so in no memory yet

    def lookup(self, kv: KVHandle | None, tokens: np.ndarray) -> np.ndarray:
        """The slots that are still good for the start of `tokens`."""
        if kv is None or kv not in self._handles:
            return NO_SLOTS
        return kv.slots[: shared_length(kv.tokens, tokens)]

    def store(self, tokens: np.ndarray, slots: np.ndarray) -> KVHandle:
        self._handed_out.clear()
        kv = KVHandle(tokens, slots)
        self._handles.add(kv)
        return kv

    def invalidate(self) -> None:
        """Void every memory, as when the weights have changed."""
        self._handles.clear()

    def clear(self) -> None:
        """Forget, and give back the stores' memory too."""
        self.invalidate()
        self._stores.clear()
        self.epoch += 1

    def shrink(self) -> None:
        """Clear, and make the next stores only as large as they have to be."""
        self.clear()
        self.capacity, self._free, self._handed_out = 1, NO_SLOTS, []

    def allocate(self, count: int) -> np.ndarray:
        if count > len(self._free):
            self._make_room(count)
        slots, self._free = self._free[:count], self._free[count:]
        self._handed_out.append(slots)
        return slots

    def write(self, name: Hashable, slots: Tensor, values: Tensor) -> Tensor:
        """Keep a value for each slot, and return the whole store of that name: [capacity, ...]."""
        if name not in self._stores:
            self._stores[name] = values.new_zeros(self.capacity, *values.shape[1:])
        return self._stores[name].index_copy_(0, slots, values)

    def read(self, name: Hashable, slots: np.ndarray) -> Tensor:
        return self._stores[name][torch.from_numpy(slots)]

    def _make_room(self, count: int) -> None:
        in_use = np.zeros(self.capacity, dtype=bool)
        in_use[np.concatenate([[SCRATCH], *self._handed_out, *(m.slots for m in self._handles)])] = True
        needed = int(in_use.sum()) + count
        if needed > 0.9 * self.capacity:  # any fuller, and nearly every read would come back here
            added = max(int(1.5 * needed), 2048) - self.capacity
            for name, store in self._stores.items():
                self._stores[name] = torch.cat([store, store.new_zeros(added, *store.shape[1:])])
            self.capacity += added
            self.epoch += 1
            in_use = np.pad(in_use, (0, added))
        self._free = np.flatnonzero(~in_use)
