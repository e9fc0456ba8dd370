"""Decode steps as CUDA graphs: a step's hundreds of small kernels are launched in one call."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from .attention import Block, Packing, slot_table
from .cache import SCRATCH, KVCache
from .tree import Branch

Step = Callable[[], Tensor]
_SHORTEST = 256


class CudaRecorder:
    """Records a step, and returns the function that replays it."""

    def __init__(self) -> None:
        self._first: torch.cuda.CUDAGraph | None = None  # the others share its memory, so it has to stay

    def __call__(self, step: Step) -> Step:
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            step()  # libraries set themselves up on first use, which a graph can't hold
        torch.cuda.current_stream().wait_stream(side)
        graph = torch.cuda.CUDAGraph()
        pool = self._first.pool() if self._first else None
        # NCCL's watchdog thread makes CUDA calls of its own, which the default mode takes for errors.
        with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
            output = step()
        self._first = self._first or graph

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay


class DecodeGraphs:
    """One recording for each padded shape. It reads its input from fixed buffers, and the weights in place."""

    def __init__(
        self,
        forward: Callable[[Packing], Tensor],
        cache: KVCache,
        device: torch.device,
        record: Callable[[Step], Step],
    ) -> None:
        self._forward, self._cache, self._device, self._record = forward, cache, device, record
        self._recordings: dict[tuple[int, int], tuple[Tensor, Tensor, Step]] = {}
        self._epoch = cache.epoch

    def __call__(self, branches: Sequence[Branch]) -> Tensor:
        """The states after branches that each have one unread token."""
        if self._epoch != self._cache.epoch:  # the cache has moved, and recordings point to the old one
            self._recordings.clear()
            self._epoch = self._cache.epoch
        shape = _round_up(len(branches)), _round_up(max(_SHORTEST, *(len(b.tokens) for b in branches)))
        inputs = np.array([[0], [0], [SCRATCH]]).repeat(shape[0], axis=1)
        inputs[:, : len(branches)] = np.transpose([(b.tokens[-1], b.start, b.slots[-1]) for b in branches])
        fresh = torch.from_numpy(inputs), torch.from_numpy(slot_table(branches, *shape))
        if shape not in self._recordings:
            self._recordings[shape] = self._start(*(tensor.to(self._device) for tensor in fresh))
        input_buffer, key_buffer, replay = self._recordings[shape]
        input_buffer.copy_(fresh[0])
        key_buffer.copy_(fresh[1])
        return replay()[: len(branches)].clone()

    def _start(self, inputs: Tensor, keys: Tensor) -> tuple[Tensor, Tensor, Step]:
        def step() -> Tensor:
            rows = torch.arange(len(keys), device=self._device)
            tokens, positions, slots = inputs
            return self._forward(
                Packing(tokens, positions, slots, [Block(rows[:, None], keys)], rows, self._cache)
            )

        return inputs, keys, self._record(step)


def _round_up(size: int) -> int:
    """To 2^k or 1.5 x 2^k: few shapes to record, and at most a third of each is padding."""
    power = 1 << (size - 1).bit_length()
    return power * 3 // 4 if size <= power * 3 // 4 else power
