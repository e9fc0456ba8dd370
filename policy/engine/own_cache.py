"""Rollouts with transformers' own cache, one conversation at a time, for a model that can't be packed."""

from copy import deepcopy
from inspect import signature
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from ..loading import precision
from .cache import KVCache, KVHandle
from .recurrent import CACHE_ARGUMENTS
from .tree import NO_SLOTS, shared_length

_MOST_SINGLE_STEPS = 16  # To read more tokens one by one would take longer than starting again.


def read_with_own_cache(
    base: Any, cache: KVCache, sequences: Any, handles: Any
) -> tuple[Tensor, list[KVHandle]]:
    """The logits after each sequence, and its new handle, which takes over the old one's cache."""
    logits, new_handles = [], []
    for row, (tokens, kv) in enumerate(zip(sequences, handles, strict=True)):
        past, pieces = None, [tokens]
        if kv is not None and kv in cache.own:
            is_shared = kv in handles[row + 1 :]
            past, pieces = _resume(
                deepcopy(cache.own[kv]) if is_shared else cache.own.pop(kv), kv.tokens, tokens
            )
        for piece in pieces:
            last, past = _forward(base, piece, past)
        logits.append(last)  # type: ignore
        new_handles.append(cache.store(tokens, NO_SLOTS))
        if past is not None:
            cache.own[new_handles[-1]] = past
    return torch.stack(logits), new_handles


def _resume(past: Cache, read: np.ndarray, tokens: np.ndarray) -> tuple[Cache | None, list[np.ndarray]]:
    """The cache to go on from, if any, and the pieces in which to read the rest of `tokens`."""
    shared = shared_length(read, tokens[:-1])
    kinds = set(map(type, past.layers)) if type(past) is DynamicCache else {type(past)}
    if shared < len(read):
        if kinds != {DynamicLayer} or not shared:  # No other kind can go back.
            return None, [tokens]
        past.crop(shared - len(read))
    unread = tokens[shared:]
    if kinds <= {DynamicLayer, DynamicSlidingWindowLayer}:
        return past, [unread]
    # Other kinds are sure to work only as `generate` uses them: one prefill, and then single tokens.
    return (past, list(unread[:, None])) if len(unread) <= _MOST_SINGLE_STEPS else (None, [tokens])


def _forward(base: Any, tokens: np.ndarray, past: Cache | None) -> tuple[Tensor, Cache | None]:
    names = [name for name in CACHE_ARGUMENTS if name in signature(base.forward).parameters]
    inputs = {"input_ids": torch.from_numpy(tokens)[None].to(base.device), **dict.fromkeys(names[:1], past)}
    only_last = base.get_output_embeddings().register_forward_pre_hook(lambda _, given: given[0][:, -1:])
    with precision(base), only_last:
        output = base(**inputs, use_cache=True)
    return output.logits[0, -1], next((each for each in output.values() if isinstance(each, Cache)), None)
