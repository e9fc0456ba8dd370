"""The fast way to run a model: each token is read once, and only the logits that are asked for are made."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..loading import Model, precision, trainable
from .attention import IMPLEMENTATION, Packing, pack
from .branches import PackedBranches, SideBranches
from .cache import KVHandle
from .graphs import CudaRecorder, DecodeGraphs
from .network import KVHandles, Network, Sequences
from .tree import Branch, grow_tree, in_batches

# Tokens meet only in attention in these, and the head is one linear layer. Each is tested against transformers.
FAMILIES = frozenset({"gemma", "gemma3_text", "gpt2", "llama", "mistral", "qwen2", "qwen3"})


def is_packable(base: Any) -> bool:
    config, head = base.config, base.get_output_embeddings()
    return (
        config.model_type in FAMILIES
        and type(head) is torch.nn.Linear
        and head.bias is None
        and not getattr(config, "final_logit_softcapping", None)
        and not getattr(config, "reorder_and_upcast_attn", None)
        # These two rescale every position once a sequence is long, which would outdate the cache.
        and not any(kind in str(getattr(config, "rope_parameters", "")) for kind in ("dynamic", "longrope"))
    )


class PackedNetwork(Network):
    def __init__(self, model: Model, batch_tokens: int, cuda_graphs: bool) -> None:
        super().__init__(model, batch_tokens)
        self.base.set_attn_implementation(IMPLEMENTATION)
        adapted = [len(trainable(layer)) for layer in self.layers]
        if sum(adapted) == len(trainable(model)):  # the embeddings are frozen too
            self.frozen = int(np.argmax(np.array(adapted) > 0))
        for index, layer in enumerate(self.layers):
            layer.forward = partial(self._run_layer, index, layer.forward)
        self.graphs = None
        if cuda_graphs and self.device.type == "cuda":
            self.graphs = DecodeGraphs(self.forward, self.cache, self.device, CudaRecorder())

    def forward(self, packing: Packing) -> Tensor:
        tokens, positions = packing.tokens[None], packing.positions[None]
        with precision(self.base):
            output = self.base.base_model(tokens, position_ids=positions, use_cache=False, packing=packing)
        return output.last_hidden_state[0]

    def forward_cached(self, sequences: Sequences, handles: KVHandles) -> tuple[Tensor, KVHandles]:
        # The last token is always read again, for its state.
        known = [self.cache.lookup(kv, s[:-1]) for kv, s in zip(handles, sequences, strict=True)]
        states, slots = [], {}
        for batch in in_batches(grow_tree(sequences, known, self.cache.allocate), self.batch_tokens, _unread):
            if self.graphs and _unread(batch) == len(batch):
                packed = self.graphs(batch)
            else:
                packed = self.forward(pack(batch, self.cache, self.device))
            places, offset = [], 0
            for branch in batch:
                for member in branch.members:
                    slots[member] = branch.slots[: len(sequences[member])]
                    places.append(offset + len(sequences[member]) - 1 - branch.start)
                offset += branch.unread
            states.append(packed[places])
        in_order = torch.cat(states)[np.argsort(list(slots)).tolist()]
        return in_order, [self.cache.store(tokens, slots[index]) for index, tokens in enumerate(sequences)]

    def states(self, sequences: Sequences, positions: Sequences, handles: KVHandles = ()) -> Tensor:
        branches = grow_tree(sequences)
        packing = pack(branches, None, self.device)
        packing.frozen = self.frozen
        if self.frozen and handles:
            kept = [self.cache.lookup(handles[b.members[-1]], b.tokens)[b.start :] for b in branches]
            if sum(map(len, kept)) == _unread(branches):
                packing.frozen_output = self.cache.read(("output", self.frozen - 1), np.concatenate(kept))[
                    None
                ]
        slots = {member: branch.slots for branch in branches for member in branch.members}
        places = np.concatenate([slots[index][wanted] for index, wanted in enumerate(positions)])
        return self.forward(packing)[torch.from_numpy(places).to(self.device)]

    def side_branches(
        self, contexts: Sequences, handles: KVHandles, tokens: np.ndarray, lowest: int
    ) -> tuple[SideBranches, KVHandles]:
        handles = list(handles)
        pairs = enumerate(zip(handles, contexts, strict=True))
        if unread := [row for row, (kv, each) in pairs if len(self.cache.lookup(kv, each)) < len(each)]:
            with torch.inference_mode():
                _, read = self.forward_cached([contexts[row] for row in unread], [handles[r] for r in unread])
            for row, kv in zip(unread, read, strict=True):
                handles[row] = kv
        slots = [self.cache.lookup(kv, context) for kv, context in zip(handles, contexts, strict=True)]
        branches = PackedBranches(self.forward, self.cache, contexts, slots, tokens, lowest, self.device)
        return branches, handles

    def tapped_outputs(self, tokens: np.ndarray, positions: np.ndarray, kv: KVHandle | None) -> Tensor:
        slots = self.cache.lookup(kv, tokens)[positions]
        return torch.stack([self.cache.read(("output", layer), slots) for layer in self.tapped], dim=1)

    def head(self, states: Tensor, tokens: Tensor | None) -> Tensor:
        weight = self.base.get_output_embeddings().weight
        if tokens is None:
            return states.to(weight.dtype) @ weight.T
        return states.float() @ weight[tokens].float().T  # few enough to afford the precision

    def cost(self, branches: list[Branch]) -> int:
        return branches[0].start + _unread(branches)

    def _run_layer(
        self, index: int, forward: Any, *arguments: Any, packing: Packing, **options: Any
    ) -> Tensor:
        """Keep the outputs that are wanted later, and skip the frozen layers when theirs were kept."""
        if packing.frozen_output is not None and index < packing.frozen:
            return packing.frozen_output
        output = forward(*arguments, packing=packing, **options)
        if packing.context is not None and index == packing.frozen - 1:
            output = packing.frozen_output = output.detach()
        if packing.cache is not None and index in (*self.tapped, self.frozen - 1):
            packing.cache.write(("output", index), packing.slots, output[0])
        return output


def _unread(branches: list[Branch]) -> int:
    return sum(branch.unread for branch in branches)
