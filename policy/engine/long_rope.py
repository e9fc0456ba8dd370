"""LongRoPE, as in Phi: once a sequence passes a length, all its positions rotate at other frequencies.

The same tokens then have other keys. So the ids of a long sequence are marked, which keeps it apart from
short ones in the tree and in the KV cache, and tells the rotary embedding which frequencies to give it.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .fused import Replace

_MARK = 2**40  # Far above any token id.


class LongRope:
    """For any other model, every method leaves its input as it is."""

    def __init__(self, base: Any, replace: Replace) -> None:
        self._limit: int | None = None  # The longest sequence that is short.
        self._is_long = torch.empty(0)  # [tokens], in the current pass.
        for module in base.modules():
            if getattr(module, "rope_type", None) == "longrope" and hasattr(module, "inv_freq"):
                self._limit = module.config.rope_parameters["original_max_position_embeddings"]
                replace(module, partial(self._rotate, partial(type(module).forward, module)))

    def mark(self, sequences: Sequence[np.ndarray], following: int = 0) -> Sequence[np.ndarray]:
        """Mark those that are long, or will be with so many `following` tokens."""
        if self._limit is None:
            return sequences
        return [each | _MARK if len(each) + following > self._limit else each for each in sequences]

    def mark_like(self, tokens: np.ndarray, marked: np.ndarray) -> np.ndarray:
        return tokens if self._limit is None else tokens | (marked[0] & _MARK)

    def split(
        self, sequences: Sequence[np.ndarray], positions: Sequence[np.ndarray]
    ) -> tuple[Sequence[np.ndarray], Sequence[np.ndarray]]:
        """Marked sequences, in which each position is read as it was when the sequence ended there."""
        if self._limit is None:
            return sequences, positions
        parts = [
            (sequence[: part.max() + 1], part)
            for sequence, wanted in zip(sequences, positions, strict=True)
            for part in np.split(wanted, [np.searchsorted(wanted, self._limit)])
            if len(part)
        ]
        return self.mark([sequence for sequence, _ in parts]), [part for _, part in parts]

    def unmark(self, tokens: Tensor) -> Tensor:
        """The ids for the model, whose next pass rotates each token as its mark says."""
        if self._limit is None:
            return tokens
        self._is_long = tokens >= _MARK
        return tokens % _MARK

    def _rotate(self, forward: Callable, inputs: Tensor, position_ids: Tensor) -> tuple[Tensor, ...]:
        """transformers chooses the frequencies by the largest position that it is given."""
        short = forward(inputs, position_ids * ~self._is_long)
        long = forward(inputs, torch.nn.functional.pad(position_ids, (0, 1), value=self._limit))
        return tuple(
            torch.where(self._is_long[:, None], a[:, :-1], b) for a, b in zip(long, short, strict=True)
        )
