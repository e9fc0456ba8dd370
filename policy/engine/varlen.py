"""FlashAttention's variable-length kernel: one call for all sequences, with no padding and no mask."""

import logging
from collections.abc import Sequence
from functools import cache, cached_property
from importlib.util import find_spec
from inspect import signature

import numpy as np
import torch
from torch import Tensor
from torch.nn import attention
from torch.nn.attention.varlen import varlen_attn

from .cache import SCRATCH
from .tree import Branch

log = logging.getLogger(__name__)


@cache
def has_kernel(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    """Whether the kernel serves such heads on this device, in the backward pass too."""
    # torch 2.11's version has neither grouped heads nor a block table.
    if device.type != "cuda" or head_size % 8 or "block_table" not in signature(varlen_attn).parameters:
        return False
    with torch.inference_mode(False), torch.enable_grad():
        heads = torch.empty(1, 1, 16, head_size, dtype=dtype, device=device, requires_grad=True)
        call = torch.backends.cuda.SDPAParams(heads, heads, heads, None, 0.0, True, False)
        return torch.backends.cuda.can_use_flash_attention(call)


def reads_cache_in_place() -> bool:
    """FlashAttention 3 takes pages of one token, as ours are. Version 2, which torch ships, needs 256."""
    return attention.current_flash_attention_impl() == "FA3"


def prefer_flash_attention_3(device: torch.device) -> None:
    """Switch torch over to it, where it is installed and the GPU is one that it supports."""
    if device.type != "cuda" or attention.current_flash_attention_impl():
        return
    if find_spec("flash_attn_interface") and torch.cuda.get_device_capability(device)[0] == 9:
        try:
            attention.activate_flash_attention_impl("FA3")
        except (ImportError, RuntimeError) as error:
            log.warning(f"FlashAttention 3 is installed but does not load, so torch's own is used: {error}")


class Ragged:
    """Where each sequence's queries and keys begin. The kernel aligns the last query with the last key."""

    def __init__(self, branches: Sequence[Branch], device: torch.device) -> None:
        self._branches, self._device = branches, device
        queries, keys = [branch.unread for branch in branches], [len(branch.slots) for branch in branches]
        self._most_queries, self._most_keys = max(queries), max(keys)
        starts = np.cumsum([[0, *queries], [0, *keys]], axis=1, dtype=np.int32)
        self._query_starts, self._key_starts = torch.from_numpy(starts).to(device)

    def attend(
        self, query: Tensor, entries: Tensor, scale: float, window: int | None, cached: bool
    ) -> Tensor:
        """query: [tokens, heads, size]; entries: [slots, 2, key heads, size]. The result is like `query`."""
        if window is not None and window < self._most_keys:
            reach = window - 1, 0
        elif self._most_queries == 1:
            # The same as causal here. Only so does the kernel split long contexts among cores.
            reach = -1, -1
        else:
            reach = -1, 0
        if cached and reads_cache_in_place():
            keys, values = entries[:, :1], entries[:, 1:]  # [pages, 1, key heads, size]
            key_starts, paging = None, self._pages
        else:
            keys, values = entries.index_select(0, self._key_slots).unbind(1)
            key_starts, paging = self._key_starts, {}
        return varlen_attn(  # type: ignore
            query,
            keys,
            values,
            self._query_starts,
            key_starts,
            self._most_queries,
            self._most_keys,
            scale=scale,
            window_size=reach,
            enable_gqa=True,
            **paging,  # type: ignore
        )

    @cached_property
    def _key_slots(self) -> Tensor:
        return torch.from_numpy(np.concatenate([branch.slots for branch in self._branches])).to(self._device)

    @cached_property
    def _pages(self) -> dict[str, Tensor]:
        table = np.full((len(self._branches), self._most_keys), SCRATCH, dtype=np.int32)
        for row, branch in zip(table, self._branches, strict=True):
            row[: len(branch.slots)] = branch.slots
        return {"block_table": torch.from_numpy(table).to(self._device), "seqused_k": self._key_starts.diff()}
