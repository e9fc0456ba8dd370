"""The fast way to run a model: each token is read once, and only the logits that are asked for are made."""

import logging
from collections.abc import Callable, Hashable
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear

from ..loading import Model, precision, trainable
from . import varlen
from .architecture import Architecture
from .attention import IMPLEMENTATION
from .branches import InPlaceBranches, PackedBranches, SideBranches
from .cache import KVHandle
from .fused import FusedLora, fuse_norms
from .graphs import CudaGraphs
from .long_rope import LongRope
from .network import KVHandles, Network, Sequences
from .packing import CURRENT, Packing, pack
from .recurrent import CachedScans, Mixer, plan_training
from .tree import Branch, grow_tree, in_batches
from .trial import Trial

log = logging.getLogger(__name__)


def is_packable(base: Any) -> bool:
    """Whether `PackedNetwork` gives this model's own logits. If it doesn't, the reason is logged."""
    try:
        if not Architecture(base).is_tested:
            trial = Trial(base)
            with closing(PackedNetwork(base, batch_tokens=4096, cuda_graphs=False)) as network:
                trial.check(network)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Unknown code can fail in any way on a packed row.
        log.warning(f"This {base.config.model_type} model can't take the fast path: {error}")
        return False
    return True


class PackedNetwork(Network):
    """Takes over the model's attention, so the model's own forward pass works again only after `close`."""

    def __init__(self, model: Model, batch_tokens: int, cuda_graphs: bool) -> None:
        super().__init__(model, batch_tokens)
        self._architecture = architecture = Architecture(self.base)
        self._undo = ExitStack()
        self._undo.callback(self.base.set_attn_implementation, self.base.config._attn_implementation)
        self.base.set_attn_implementation(IMPLEMENTATION)
        varlen.prefer_flash_attention_3(self.device)

        adapted = [len(trainable(layer)) for layer in self.layers]
        if architecture.can_skip_layers and sum(adapted) == len(trainable(model)):  # Embeddings are frozen.
            self.frozen = int(np.argmax(np.array(adapted) > 0))
        for index, layer in enumerate(self.layers):
            self._replace(layer, partial(self._run_layer, index, layer.forward))
        for index, module in architecture.mixers.items():
            self._replace(module, partial(_run_mixer, Mixer(module, index, architecture.mixer_states)))
        self._long_rope = LongRope(self.base, self._replace)
        self._lora = FusedLora(self.layers, self.base.dtype, self._replace)
        if self.device.type != "cpu":
            fuse_norms(self.base, self._replace)
            self.graphs = CudaGraphs(self.forward, batch_tokens) if cuda_graphs else None

    @property
    def description(self) -> str:
        config = self.base.config.get_text_config()
        if getattr(config, "is_heterogeneous", False):  # Gemma 4's heads differ from layer to layer.
            config = config.per_layer_config[0]
        head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        parts = ["packed passes with a shared KV cache"]
        if mixers := self._architecture.mixers:
            parts.append(f"{len(mixers)} recurrent layers")
        explicit = getattr(config, "attn_logit_softcapping", None) or any(
            hasattr(m, "sinks") for m in self.layers.modules()
        )
        if not explicit and varlen.has_kernel(self.device, self.base.dtype, head_size):
            parts.append("FlashAttention 3" if varlen.reads_cache_in_place() else "FlashAttention 2")
        if self.graphs and self.graphs.enabled:
            parts.append("CUDA graphs")
        return self._describe(", ".join(parts))

    def close(self) -> None:
        """Give the model back as it was."""
        self._undo.close()

    def forward(self, packing: Packing) -> Tensor:
        """The final hidden state of each packed token: [tokens, hidden size]."""
        tokens, positions = self._long_rope.unmark(packing.tokens)[None], packing.positions[None]
        with precision(self.base):
            output = self.base.base_model(tokens, position_ids=positions, use_cache=False, packing=packing)
        return output.last_hidden_state[0]

    def forward_cached(self, sequences: Sequences, handles: KVHandles) -> tuple[Tensor, KVHandles]:
        sequences = self._long_rope.mark(sequences)
        self.most_sequences = max(self.most_sequences, len(sequences))
        # The last token is always read again, for its state.
        known = [self.cache.lookup(kv, s[:-1]) for kv, s in zip(handles, sequences, strict=True)]
        if not all(map(len, known)):  # New weights void every handle, so they can't be missed.
            self._lora.refresh()
        scans = CachedScans(self.cache, handles, self.device) if self._architecture.mixers else None
        states, slots = [], {}
        for batch in in_batches(grow_tree(sequences, known, self.cache.allocate), self.batch_tokens, _unread):
            packing = pack(batch, self.cache, self.device)
            packing.scans = scans and scans.plan(batch, sequences)
            packed = self._infer(packing)
            places, offset = [], 0
            for branch in batch:
                for member in branch.members:
                    slots[member] = branch.slots[: len(sequences[member])]
                    places.append(offset + len(sequences[member]) - 1 - branch.start)
                offset += branch.unread
            states.append(packed[places])
        in_order = torch.cat(states)[np.argsort(list(slots)).tolist()]
        paths = [slots[index] for index in range(len(sequences))]
        snapshots = scans.hand_over(paths, list(map(len, known))) if scans else [()] * len(paths)
        return in_order, list(map(self.cache.store, sequences, paths, snapshots))

    def forward_train(self, sequences: Sequences, positions: Sequences, handles: KVHandles = ()) -> Tensor:
        asked = len(sequences)
        sequences, positions = self._long_rope.split(sequences, positions)
        branches = grow_tree(sequences)
        self._note_pass(branches)
        packing = pack(branches, None, self.device)
        packing.frozen = self.frozen
        if self._architecture.mixers:
            packing.scans = plan_training(branches, self.device)
        if self.frozen and handles and len(sequences) == asked:
            kept = [self.cache.lookup(handles[b.members[-1]], b.tokens)[b.start :] for b in branches]
            if sum(map(len, kept)) == _unread(branches):
                output = self.cache.read(("output", self.frozen - 1), np.concatenate(kept))
                packing.frozen_output = output[None]
        slots = {member: branch.slots for branch in branches for member in branch.members}
        places = np.concatenate([slots[index][wanted] for index, wanted in enumerate(positions)])
        return self.forward(packing)[torch.from_numpy(places).to(self.device)]

    def side_branches(
        self, contexts: Sequences, handles: KVHandles, tokens: np.ndarray, lowest: int, once: bool = False
    ) -> tuple[SideBranches, KVHandles]:
        contexts = self._long_rope.mark(contexts, following=tokens.shape[1])
        tokens = np.array(list(map(self._long_rope.mark_like, tokens, contexts)))
        handles = list(handles)
        unread = [row for row, kv in enumerate(handles) if not self._has_read(kv, contexts[row])]
        if unread and self._architecture.mixers:  # Reading takes the snapshots from a handle that rows share.
            passed_on = {handles[row] for row in unread}
            unread = [row for row, kv in enumerate(handles) if kv in passed_on]
        if unread:
            with torch.inference_mode():
                _, read = self.forward_cached([contexts[row] for row in unread], [handles[r] for r in unread])
            for row, kv in zip(unread, read, strict=True):
                handles[row] = kv
        self.last_pass = None
        if once:
            return InPlaceBranches(self._infer, self.cache, contexts, handles, tokens, self.device), handles
        lowest = lowest if self._architecture.can_skip_layers else 0
        branches = PackedBranches(self.forward, self.cache, contexts, handles, tokens, lowest, self.device)
        return branches, handles

    def tap(self, layers: Any) -> None:
        super().tap(layers)
        if self.graphs:
            self.graphs.release()  # They keep the outputs of the layers that were tapped before.

    def tapped_outputs(self, tokens: np.ndarray, positions: np.ndarray, kv: KVHandle | None) -> Tensor:
        slots = self.cache.lookup(kv, self._long_rope.mark_like(tokens, kv.tokens) if kv else tokens)[
            positions
        ]
        return torch.stack([self.cache.read(("output", layer), slots) for layer in self.tapped], dim=1)

    def head(self, states: Tensor, tokens: Tensor | None) -> Tensor:
        head = self.base.get_output_embeddings()
        if tokens is None:
            logits = linear(states.to(head.weight.dtype), head.weight, head.bias)
        else:  # These are few enough to afford float32.
            bias = None if head.bias is None else head.bias[tokens].float()
            logits = linear(states.float(), head.weight[tokens].float(), bias)
        return self._architecture.logit_rule(logits)

    def batches(self, sequences: Sequences) -> list[list[int]]:
        return super().batches(self._long_rope.mark(sequences))

    def cost(self, branches: list[Branch]) -> int:
        return branches[0].start + _unread(branches)

    def _infer(self, packing: Packing, adapter: Hashable = None) -> Tensor:
        """A pass against the KV cache. `adapter` tells apart the hooks that are on, which graphs capture too."""
        with precision(self.base), self._lora.copies():
            return self.graphs(packing, adapter) if self.graphs else self.forward(packing)

    def _has_read(self, kv: KVHandle | None, context: np.ndarray) -> bool:
        """Whether a side branch can start at the end of `context`. A hybrid needs a snapshot there."""
        snapshots = self.cache.snapshots_of(kv)
        if self._architecture.mixers and not (snapshots and snapshots[-1].length == len(context)):
            return False
        return len(self.cache.lookup(kv, context)) == len(context)

    def _replace(self, module: torch.nn.Module, forward: Callable) -> None:
        self._undo.callback(setattr, module, "forward", module.forward)
        module.forward = forward

    def _run_layer(self, index: int, forward: Any, *arguments: Any, packing: Packing, **options: Any) -> Any:
        """Keep the outputs that are wanted later, and skip the frozen layers when theirs were kept."""
        if packing.frozen_output is not None and index < packing.frozen:
            return packing.frozen_output
        packing.layer, packing.window = index, self._architecture.windows.get(index)
        before = CURRENT.set(packing)
        try:
            output = forward(*arguments, packing=packing, **options)
        finally:
            CURRENT.reset(before)
        if packing.context is not None and index == packing.frozen - 1:
            output = packing.frozen_output = output.detach()
        if packing.cache is not None and index in (*self.tapped, self.frozen - 1):
            hidden = output[0] if isinstance(output, tuple) else output
            packing.outside_graphs(partial(_keep_output, index), hidden[0])
        return output


def _run_mixer(mixer: Mixer, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
    return CURRENT.get().outside_graphs(mixer, hidden_states[0])[None]


def _keep_output(layer: int, packing: Any, output: Tensor) -> None:
    packing.cache.write(("output", layer), packing.slots, output)


def _unread(branches: list[Branch]) -> int:
    return sum(branch.unread for branch in branches)
