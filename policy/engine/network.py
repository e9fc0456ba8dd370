"""What the policy needs of a model, and the plain way to get it, which is right for any architecture."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface

from ..loading import Model, base_of, decoder_layers, precision, routed_experts, trainable
from .branches import PlainBranches, SideBranches
from .cache import KVCache, KVHandle
from .graphs import CudaGraphs
from .own_cache import read_with_own_cache
from .tree import Branch, grow_tree, in_batches
from .trial import Trial

log = logging.getLogger(__name__)

Sequences = Sequence[np.ndarray]
KVHandles = Sequence[KVHandle | None]


# On a GPU, conversations shorter than this are read again together sooner than they go on one at a time.
_SHORTEST_CACHED_ON_GPU = 1024
_UNGROUPED = "foresay_ungrouped_sdpa"


class PassSize(NamedTuple):
    tokens: int
    divisible: bool  # Whether a lower `batch_tokens` would split it. One episode's turns stay together.


class Network(ABC):
    """A `state` is whatever `head` turns into the logits of the next token."""

    def __init__(self, model: Model, batch_tokens: int) -> None:
        self.base: Any = base_of(model)
        self.layers = decoder_layers(self.base)[1]
        self.device: torch.device = self.base.device
        self.batch_tokens = batch_tokens
        self.cache = KVCache()
        self.checkpointing = False
        self.tapped: tuple[int, ...] = ()  # The layers whose outputs `tapped_outputs` gives.
        self.frozen = 0  # An update can take the output of so many bottom layers from the KV cache.
        self.graphs: CudaGraphs | None = None
        # These two tell which setting to lower when memory runs out.
        self.last_pass: PassSize | None = None  # Of `forward_train`.
        self.most_sequences = 0  # In one call of `forward_cached`.
        if self.device.type == "cuda":
            # cuDNN's attention builds a plan for each new shape, and under a mask its backward pass gives
            # NaN at some lengths (pytorch#196678).
            torch.backends.cuda.enable_cudnn_sdp(False)

    @property
    @abstractmethod
    def description(self) -> str:
        """One line on the path that passes take through the model, for the run's log."""

    @abstractmethod
    def forward_cached(self, sequences: Sequences, handles: KVHandles) -> tuple[Tensor, KVHandles]:
        """The state after each sequence, and its new handle. What its old handle has read is not read again."""

    @abstractmethod
    def forward_train(self, sequences: Sequences, positions: Sequences, handles: KVHandles = ()) -> Tensor:
        """The states at each sequence's positions, one after another, from one pass that carries gradients."""

    @abstractmethod
    def side_branches(
        self, contexts: Sequences, handles: KVHandles, tokens: np.ndarray, lowest: int, once: bool = False
    ) -> tuple[SideBranches, KVHandles]:
        """A row of `tokens` after each context, for an adapter on the layers from `lowest` up.

        The contexts are read if they have not been, and their new handles are returned too. With `once`,
        the branches are run one time, without gradients, which needs no copy of the contexts.
        """

    @abstractmethod
    def tapped_outputs(self, tokens: np.ndarray, positions: np.ndarray, kv: KVHandle | None) -> Tensor:
        """[positions, tapped layers, hidden size], for a sequence that `forward_cached` has just read."""

    @abstractmethod
    def head(self, states: Tensor, tokens: Tensor | None) -> Tensor:
        """The logits of `tokens`, or of the whole vocabulary."""

    @abstractmethod
    def cost(self, branches: list[Branch]) -> int:
        """How many tokens `forward_train` would hold in memory for these."""

    def tap(self, layers: Sequence[int]) -> None:
        """From now on, keep the outputs of these layers for `tapped_outputs`."""
        self.tapped = tuple(layers)
        self.cache.clear()

    def batches(self, sequences: Sequences) -> list[list[int]]:
        """The sequences' indices, in batches that fit `batch_tokens`, with those that share tokens together."""
        return [
            [member for branch in batch for member in branch.members]
            for batch in in_batches(grow_tree(sequences), self.batch_tokens, self.cost)
        ]

    def enable_checkpointing(self) -> None:
        """transformers' own needs training mode, whose dropout would change the sampled tokens' logprobs."""

        def run(forward: Any, *arguments: Any, **options: Any) -> Any:
            if torch.is_grad_enabled():
                return checkpoint(forward, *arguments, use_reentrant=False, **options)
            return forward(*arguments, **options)

        self.checkpointing = True
        for layer in self.layers:
            layer.forward = partial(run, layer.forward)

    def _note_pass(self, branches: list[Branch]) -> None:
        self.last_pass = PassSize(self.cost(branches), divisible=len(branches) > 1)

    def _describe(self, path: str) -> str:
        dtype = str(self.base.dtype).removeprefix("torch.")
        line = f"{self.base.config.model_type} in {dtype} on {self.device}: {path}."
        experts = routed_experts(self.layers)
        if experts and trainable(self.layers) and not any(map(trainable, experts)):
            line += " LoRA does not reach the routed experts, which stay frozen."
        return line


class PlainNetwork(Network):
    """The model's own forward pass over whole sequences. Rollouts use its own cache, if that proves right."""

    def __init__(self, model: Model, batch_tokens: int) -> None:
        super().__init__(model, batch_tokens)
        uses_sdpa = (
            self.base.config._attn_implementation == "sdpa" and self.base._can_set_attn_implementation()
        )
        if uses_sdpa and self.device.type != "cpu" and self.base.dtype == torch.float32:
            self.base.set_attn_implementation(_UNGROUPED)
        self._shortest_cached = 0 if self.device.type == "cpu" else _SHORTEST_CACHED_ON_GPU

    @property
    def description(self) -> str:
        if self._has_own_cache:
            return self._describe("its own forward pass and KV cache, one conversation at a time")
        return self._describe("its own forward pass with no KV cache, so each choice reads its whole episode")

    def forward_cached(self, sequences: Sequences, handles: KVHandles) -> tuple[Tensor, KVHandles]:
        self.most_sequences = max(self.most_sequences, len(sequences))
        if self._has_own_cache and max(map(len, sequences)) >= self._shortest_cached:
            return read_with_own_cache(self.base, self.cache, sequences, handles)
        batches = self.batches(sequences)
        states = [
            self.forward_train(
                [sequences[i] for i in batch], [np.array([len(sequences[i]) - 1]) for i in batch]
            )
            for batch in batches
        ]
        return torch.cat(states)[np.argsort(np.concatenate(batches)).tolist()], [None] * len(sequences)

    def forward_train(self, sequences: Sequences, positions: Sequences, handles: KVHandles = ()) -> Tensor:
        branches = grow_tree(sequences)
        self._note_pass(branches)
        row_of = {member: row for row, branch in enumerate(branches) for member in branch.members}
        rows = np.repeat([row_of[index] for index in range(len(sequences))], [len(p) for p in positions])
        wanted = rows.tolist(), np.concatenate(positions).tolist()
        tokens = pad_sequence([torch.from_numpy(branch.tokens) for branch in branches], batch_first=True)
        return _logits_at(self.base, tokens.to(self.device), wanted)

    def side_branches(
        self, contexts: Sequences, handles: KVHandles, tokens: np.ndarray, lowest: int, once: bool = False
    ) -> tuple[SideBranches, KVHandles]:
        return PlainBranches(self.base, contexts, tokens, self.batch_tokens), handles

    def tapped_outputs(self, tokens: np.ndarray, positions: np.ndarray, kv: KVHandle | None) -> Tensor:
        outputs: dict[int, Tensor] = {}

        def keep(layer: int, _: Any, __: Any, output: Any) -> None:
            outputs[layer] = (output[0] if isinstance(output, tuple) else output)[0, positions.tolist()]

        with ExitStack() as hooks:
            for layer in self.tapped:
                hooks.enter_context(self.layers[layer].register_forward_hook(partial(keep, layer)))
            self.forward_train([tokens], [np.array([0])])
        return torch.stack([outputs[layer] for layer in self.tapped], dim=1)

    def head(self, states: Tensor, tokens: Tensor | None) -> Tensor:
        return states if tokens is None else states[:, tokens]

    def cost(self, branches: list[Branch]) -> int:
        return len(branches) * max(len(branch.tokens) for branch in branches)

    @cached_property
    def _has_own_cache(self) -> bool:
        """Some models keep state in their modules, where conversations would mix."""
        try:
            Trial(self.base).check_rollout(partial(read_with_own_cache, self.base, KVCache()))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Unknown code can fail in any way.
            log.warning(f"This model's own KV cache can't be used: {error}")
            return False
        return True


def _logits_at(model: Any, tokens: Tensor, places: tuple[Any, ...]) -> Tensor:
    """The model's own logits, made at these rows and positions alone.

    Rows are padded on the right, which needs no mask in a causal model and shifts no position.
    """
    head = model.get_output_embeddings()
    with precision(model), head.register_forward_pre_hook(lambda _, inputs: inputs[0][places][None]):
        return model(input_ids=tokens, use_cache=False).logits[0]


def _ungrouped_sdpa(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *rest: Any, **options: Any
) -> Any:
    """transformers' SDPA, with keys for every head. In float32, CUDA takes grouped heads only in quadratic memory."""
    key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], dim=1) for each in (key, value))
    ungrouped = SimpleNamespace(is_causal=getattr(module, "is_causal", True))
    return AttentionInterface()["sdpa"](ungrouped, query, key, value, *rest, **options)


AttentionInterface.register(_UNGROUPED, _ungrouped_sdpa)
AttentionMaskInterface.register(_UNGROUPED, AttentionMaskInterface()["sdpa"])
