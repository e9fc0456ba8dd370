"""The recurrent layers of hybrid models: gated delta nets, state-space layers and short convolutions.

Such a mixer carries a state along one sequence, so it can't run over a packed row. The tree is cut at its
forks instead, and the model's own mixer scans each piece from the state that the piece before it left.

The KV cache keeps each token's input to the mixer. A snapshot of the state therefore only saves time: one
that is missing, as when a chat template rewrites history, is made again without running any other layer.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from inspect import signature
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import Cache, LinearAttentionLayer

from .cache import KVCache, KVHandle, SlotPool, Snapshot
from .tree import Branch

CACHE_ARGUMENTS = ("cache", "cache_params", "past_key_values")  # Its name differs between versions.


@dataclass(frozen=True)
class Scan:
    """Pieces of one length, which a mixer reads in one call."""

    slots: Tensor  # [rows, length]: of the tokens' inputs.
    starts: Tensor | None  # [rows]: the slots of the states to start from. None at a sequence's beginning.
    ends: Tensor | None  # [rows]: where to keep the final states. None if nothing goes on from them.


@dataclass(frozen=True)
class ScanPlan:
    scans: list[Scan]  # Each comes after those whose states it starts from.
    order: Tensor  # [tokens]: the place of each packed token among the scans' outputs.
    states: Callable[[], SlotPool]


def is_mixer(module: torch.nn.Module) -> bool:
    """Each of transformers' mixers has a convolution of its own, and takes the cache."""
    convolves = any(isinstance(child, torch.nn.Conv1d) for child in module.children())
    return convolves and any(name in signature(type(module).forward).parameters for name in CACHE_ARGUMENTS)


class Mixer:
    """Runs one layer's mixer over a plan's pieces."""

    def __init__(self, module: torch.nn.Module, layer: int, state_count: int) -> None:
        self._forward, self._layer, self._state_count = (
            partial(type(module).forward, module),
            layer,
            state_count,
        )
        self._cache_argument = next(
            n for n in CACHE_ARGUMENTS if n in signature(type(module).forward).parameters
        )

    def __call__(self, packing: Any, inputs: Tensor) -> Tensor:
        """[tokens, hidden size] in and out."""
        if packing.cache is not None:
            inputs = packing.cache.write(("mixer input", self._layer), packing.slots, inputs)
        plan: ScanPlan = packing.scans
        pool = plan.states()
        outputs = [self._scan(scan, inputs, pool).flatten(0, 1) for scan in plan.scans]
        return torch.cat(outputs).index_select(0, plan.order)

    def _scan(self, scan: Scan, inputs: Tensor, pool: SlotPool) -> Tensor:
        pieces = inputs.index_select(0, scan.slots.flatten()).unflatten(0, scan.slots.shape)
        if scan.starts is None and scan.ends is None:
            return self._forward(pieces)
        states: Any = _States(self._state_count)
        if scan.starts is not None:
            for (layer, kind, index), store in pool.stores.items():  # type: ignore
                if layer == self._layer:
                    states.restore(kind, index, store.index_select(0, scan.starts))
        output = self._forward(pieces, **{self._cache_argument: Cache(layers=[states] * (self._layer + 1))})
        if scan.ends is not None:
            for kind, kept in ("conv", states.conv_states), ("recurrent", states.recurrent_states):
                for index, state in kept.items():
                    if state is not None:
                        pool.write((self._layer, kind, index), scan.ends, state)
        return output


class _States(LinearAttentionLayer):
    """transformers' cache of one recurrent layer, started from given states and safe to differentiate."""

    def restore(self, kind: str, index: int, state: Tensor) -> None:
        self.has_previous_state[index] = True
        if kind == "conv":
            self.conv_states[index], self.conv_kernel_size[index] = state, state.shape[-1]
            self.is_conv_states_initialized[index] = True
        else:
            self.update_recurrent_state(state, index)

    def update_recurrent_state(self, recurrent_states: Any, state_idx: int = 0, **_: Any) -> Tensor:
        """The original overwrites the old state, which the backward pass needs."""
        self.recurrent_states[state_idx] = recurrent_states
        self.is_recurrent_states_initialized[state_idx] = True
        return recurrent_states


class _Planner:
    """Cuts sequences into pieces, each of which goes on from the nearest snapshot before it."""

    def __init__(
        self, known: Iterable[Snapshot], allocate: Callable[[int], np.ndarray], shortest: int
    ) -> None:
        self.snapshots = {snapshot.token_slot: snapshot for snapshot in known}
        self._lengths = {snapshot.length for snapshot in self.snapshots.values()}
        self._allocate, self._shortest = allocate, shortest
        self._rounds: dict[int, int] = defaultdict(int)  # By token slot: how many scans lead up to its state.
        self._pieces: dict[tuple, list[tuple[np.ndarray, Snapshot | None, Snapshot | None]]] = defaultdict(
            list
        )

    def reach(self, paths: Iterable[np.ndarray]) -> None:
        """Make a snapshot at the end of each of these sequences of slots."""
        for path in sorted(filter(len, paths), key=len):
            if (last := int(path[-1])) in self.snapshots:
                continue
            start, piece = self._last_piece(path)
            self.snapshots[last] = end = Snapshot(len(path), last, self._allocate(1))
            self._lengths.add(len(path))
            self._rounds[last] = 1 + (self._rounds[start.token_slot] if start else 0)
            self._pieces[self._rounds[last], start is None, len(piece)].append((piece, start, end))

    def finish(self, paths: Iterable[np.ndarray]) -> None:
        """Read these to their ends and keep no state, so that pieces of similar length can be padded."""
        for path in paths:
            start, piece = self._last_piece(path)
            self._pieces[np.inf, start is None, len(piece).bit_length()].append((piece, start, None))

    def plan(self, wanted: np.ndarray, states: Callable[[], SlotPool], device: torch.device) -> ScanPlan:
        """`wanted` has the slots of the packed tokens."""

        def slots_of(snapshots: Sequence[Any]) -> Tensor | None:
            return snapshots[0] and torch.from_numpy(np.concatenate([s.slots for s in snapshots])).to(device)

        scans, read = [], []
        for key in sorted(self._pieces):
            pieces, starts, ends = zip(*self._pieces[key], strict=True)
            table = np.full((len(pieces), max(map(len, pieces))), -1)
            for row, piece in zip(table, pieces, strict=True):
                row[: len(piece)] = piece
            scans.append(
                Scan(torch.from_numpy(table.clip(min=0)).to(device), slots_of(starts), slots_of(ends))
            )
            read.append(table.ravel())
        slots, places = np.unique(np.concatenate(read), return_index=True)
        return ScanPlan(scans, torch.from_numpy(places[np.searchsorted(slots, wanted)]).to(device), states)

    def _last_piece(self, path: np.ndarray) -> tuple[Snapshot | None, np.ndarray]:
        for length in sorted(self._lengths, reverse=True):
            if length <= len(path) - self._shortest and (start := self.snapshots.get(int(path[length - 1]))):
                return start, path[length:]
        return None, path


# A mixer takes a single token for a decode step, whose kernels have no backward pass.
_SHORTEST_WITH_GRADIENTS = 2


def plan_training(branches: Sequence[Branch], device: torch.device) -> ScanPlan:
    """Gradients flow through the states at the forks, so shared tokens are scanned once here too."""
    numbers = count()
    planner = _Planner((), lambda _: np.array([next(numbers)]), _SHORTEST_WITH_GRADIENTS)
    planner.reach(branch.slots[: branch.start] for branch in branches)
    planner.finish(branch.slots for branch in branches)
    return planner.plan(_unread_slots(branches), lambda: SlotPool(0, len(planner.snapshots)), device)


def plan_side_branches(pool: SlotPool, width: int, device: torch.device) -> ScanPlan:
    """Row i of the packed tokens goes on from the states in slot i of `pool`."""
    rows = torch.arange(pool.capacity, device=device)
    columns = torch.arange(max(width, _SHORTEST_WITH_GRADIENTS), device=device)
    slots = rows[:, None] * width + columns.clamp(max=width - 1)
    order = rows[:, None] * len(columns) + columns[:width]
    return ScanPlan([Scan(slots, rows, None)], order.flatten(), lambda: pool)


class CachedScans:
    """Plans the passes of one `forward_cached`, and chooses the snapshots that each conversation keeps."""

    def __init__(self, cache: KVCache, handles: Sequence[KVHandle | None], device: torch.device) -> None:
        self._cache, self._device = cache, device
        self._old = [cache.snapshots_of(kv) for kv in handles]
        self._known = {snapshot.token_slot: snapshot for old in self._old for snapshot in old}

    def plan(self, branches: Sequence[Branch], sequences: Sequence[np.ndarray]) -> ScanPlan:
        pool = self._cache.snapshots
        planner = _Planner(self._known.values(), pool.allocate, shortest=1)
        forks = [branch.slots[: branch.start] for branch in branches]
        ends = [branch.slots[: len(sequences[member])] for branch in branches for member in branch.members]
        planner.reach(forks + ends)
        self._known = planner.snapshots
        for snapshot in self._known.values():
            pool.hold(snapshot)
        return planner.plan(_unread_slots(branches), lambda: pool, self._device)

    def plan_dead_ends(self, branches: Sequence[Branch]) -> ScanPlan:
        """For branches that start at a snapshot, and that nothing will go on from."""
        pool = self._cache.snapshots
        planner = _Planner(self._known.values(), pool.allocate, shortest=1)
        planner.finish(branch.slots for branch in branches)
        return planner.plan(_unread_slots(branches), lambda: pool, self._device)

    def hand_over(self, slots: Sequence[np.ndarray], reused: Sequence[int]) -> list[list[Snapshot]]:
        """Each conversation's snapshots: where it last went back to, if it ever did, and at its end.

        A template that rewrites the latest turn sends it back a little further on each time. Snapshots are
        large, so the old handles give theirs up.
        """
        kept = []
        for old, path, length in zip(self._old, slots, reused, strict=True):
            went_back = length and not (old and old[-1].length == length)
            anchors = [self._known.get(int(path[length - 1]))] if went_back else old[:-1]
            anchors = [anchor for anchor in anchors if anchor and anchor.lies_on(path)]
            kept.append([*anchors, self._known[int(path[-1])]])
        for old in self._old:
            old.clear()
        return kept


def _unread_slots(branches: Sequence[Branch]) -> np.ndarray:
    return np.concatenate([branch.slots[branch.start :] for branch in branches])
