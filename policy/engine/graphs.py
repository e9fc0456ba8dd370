"""Passes as CUDA graphs, so that a layer's dozens of small kernels are launched in one call.

A pass is captured in pieces, between the operations that depend on the layout or on the KV cache. Those run
eagerly. So a capture depends only on the number of tokens: it serves prefill and decode alike, at any
context length, and stays valid when the cache grows or moves.
"""

import logging
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .packing import Operation, Packing

log = logging.getLogger(__name__)

_FEWEST_TOKENS = 16
_STEP = 256  # Up to about so many tokens, a pass takes as long as reading the weights, so padding is free.


@dataclass(frozen=True)
class _Deferred:
    """An eager operation between two graphs, with the fixed buffers that it reads and fills."""

    operation: Operation
    inputs: list[Tensor]
    output: Tensor


@dataclass(frozen=True)
class _Capture:
    graphs: list[torch.cuda.CUDAGraph]
    between: list[_Deferred]  # One fewer than the graphs.
    output: Tensor


class CudaGraphs:
    """One capture for each padded number of tokens. It reads the weights in place."""

    def __init__(self, forward: Callable[[Packing], Tensor], most_tokens: int) -> None:
        self._forward, self._most_tokens = forward, _padded(most_tokens)
        self._captures: dict[tuple[int, Hashable], _Capture] = {}
        self._buffers: dict[tuple, Tensor] = {}  # Shared by all layers and captures.
        self._first: torch.cuda.CUDAGraph | None = None  # The others share its memory pool.
        self.replayed = self.eager = 0  # Counts of passes.
        self._too_many = self._most_tokens + 1  # Passes of so many tokens run eagerly.

    @property
    def enabled(self) -> bool:
        return self._too_many > _FEWEST_TOKENS

    def release(self) -> None:
        """Drop every capture, which frees their memory pool. They are made again when they are needed."""
        self._captures, self._buffers, self._first = {}, {}, None

    def __call__(self, packing: Packing, adapter: Hashable = None) -> Tensor:
        """The pass's states. Passes with other hooks on the model must give another `adapter`."""
        count = len(packing.tokens)
        if (capture := self._capture_for(packing, adapter)) is None:
            self.eager += 1
            return self._forward(packing)
        self.replayed += 1
        for name in ("tokens", "positions"):
            self._buffer(name, packing.tokens, count).copy_(getattr(packing, name))
        for graph, deferred in zip(capture.graphs, capture.between, strict=False):
            graph.replay()
            result = deferred.operation(packing, *(each[:count] for each in deferred.inputs))
            if result is not None:
                deferred.output[:count] = result
        capture.graphs[-1].replay()
        return capture.output[:count].clone()

    def _capture_for(self, packing: Packing, adapter: Hashable) -> _Capture | None:
        size = _padded(len(packing.tokens))
        if size >= self._too_many:
            return None
        if (size, adapter) not in self._captures:
            tokens, positions = (self._buffer(name, packing.tokens, size) for name in ("tokens", "positions"))
            try:
                self._captures[size, adapter] = self._capture(
                    replace(packing, tokens=tokens, positions=positions)
                )
            except torch.OutOfMemoryError:
                self.release()
                raise
            except RuntimeError as error:
                # On some GPUs, a mixture of experts waits for the host in large passes.
                log.warning(f"Passes of {size} tokens or more go on without CUDA graphs: {error}")
                self.release()
                self._too_many = size
        return self._captures.get((size, adapter))

    def _capture(self, packing: Packing) -> _Capture:
        graphs = []

        def new_graph() -> AbstractContextManager:
            graphs.append(torch.cuda.CUDAGraph())
            pool = self._first.pool() if self._first else None
            self._first = self._first or graphs[-1]
            # NCCL's watchdog thread makes CUDA calls of its own, which the default mode takes for errors.
            return torch.cuda.graph(graphs[-1], pool=pool, capture_error_mode="thread_local")

        # Libraries set themselves up on first use, which a graph can't hold. That run also makes the buffers.
        with _side_stream():
            self._in_pieces(packing, ExitStack)
            self._in_pieces(packing, _refusing_syncs)
        return _Capture(graphs, *self._in_pieces(packing, new_graph))

    def _in_pieces(
        self, packing: Packing, piece: Callable[[], AbstractContextManager]
    ) -> tuple[list[_Deferred], Tensor]:
        """Run a pass with each piece inside a context of its own, and only note the eager operations."""
        between, size = [], len(packing.tokens)
        with ExitStack() as current:

            def defer(operation: Operation, *inputs: Tensor) -> Tensor:
                buffers = [self._buffer(place, each, size).copy_(each) for place, each in enumerate(inputs)]
                current.close()
                between.append(_Deferred(operation, buffers, self._buffer("result", inputs[0], size)))
                current.enter_context(piece())
                return between[-1].output

            current.enter_context(piece())
            states = self._forward(replace(packing, defer=defer))
            return between, self._buffer("states", states, size).copy_(states)

    def _buffer(self, role: str | int, like: Tensor, tokens: int) -> Tensor:
        key = role, like.shape[1:], like.dtype
        if key not in self._buffers:
            self._buffers[key] = like.new_zeros(self._most_tokens, *like.shape[1:])
        return self._buffers[key][:tokens]


def _padded(tokens: int) -> int:
    if tokens > _STEP:
        return tokens + -tokens % _STEP
    return max(_FEWEST_TOKENS, 1 << (tokens - 1).bit_length())


@contextmanager
def _side_stream() -> Iterator[None]:
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    try:
        with torch.cuda.stream(side):
            yield
    finally:
        torch.cuda.current_stream().wait_stream(side)


@contextmanager
def _refusing_syncs() -> Iterator[None]:
    """A wait for the GPU would break a capture midway. Here it raises an ordinary error."""
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
