"""Running the model on token sequences: the fast way where it is exact, and the plain way elsewhere."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from peft import PeftModel
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .attention import IMPLEMENTATION, Packing, pack
from .cache import Cache, Memory
from .graphs import CudaRecorder, DecodeGraphs
from .loading import precision
from .tree import Branch, grow_tree, in_batches

# Tokens meet only in attention in these, and the head is one linear layer. Each is tested against transformers.
PACKABLE = frozenset({"gemma", "gemma3_text", "gpt2", "llama", "mistral", "qwen2", "qwen3"})


class Network(ABC):
    """A `state` is whatever `head` turns into the logits of the next token."""

    def __init__(self, model: PeftModel, batch_tokens: int) -> None:
        self.base: Any = model.get_base_model()
        self.device: torch.device = self.base.device
        self.batch_tokens = batch_tokens
        self.cache = Cache()

    @abstractmethod
    def read_on(
        self, sequences: Sequence[np.ndarray], memories: Sequence[Memory | None]
    ) -> tuple[Tensor, Sequence[Memory | None]]:
        """The state after each sequence, reusing what its memory has read, and its new memory."""

    @abstractmethod
    def states(self, sequences: Sequence[np.ndarray], positions: Sequence[np.ndarray]) -> Tensor:
        """The states at each sequence's positions, one after another, from one pass that carries gradients."""

    @abstractmethod
    def head(self, states: Tensor, tokens: Tensor | None) -> Tensor:
        """The logits of `tokens`, or of the whole vocabulary."""

    @abstractmethod
    def cost(self, branches: list[Branch]) -> int:
        """How many tokens `states` would hold in memory for these."""

    def batches(self, sequences: Sequence[np.ndarray]) -> list[list[int]]:
        """The sequences' indices, in batches that fit `batch_tokens`, with those that share tokens together."""
        return [
            [member for branch in batch for member in branch.members]
            for batch in in_batches(grow_tree(sequences), self.batch_tokens, self.cost)
        ]


class PackedNetwork(Network):
    """Reads each token once, keeps its keys and values, and makes only the logits that are asked for."""

    def __init__(self, model: PeftModel, batch_tokens: int, cuda_graphs: bool) -> None:
        super().__init__(model, batch_tokens)
        self.base.set_attn_implementation(IMPLEMENTATION)
        self.graphs = None
        if cuda_graphs and self.device.type == "cuda":
            self.graphs = DecodeGraphs(self.forward, self.cache, self.device, CudaRecorder())

    def forward(self, packing: Packing) -> Tensor:
        with precision(self.base):
            output = self.base.base_model(
                input_ids=packing.tokens[None],
                position_ids=packing.positions[None],
                use_cache=False,
                packing=packing,
            )
        return output.last_hidden_state[0]

    def read_on(
        self, sequences: Sequence[np.ndarray], memories: Sequence[Memory | None]
    ) -> tuple[Tensor, Sequence[Memory | None]]:
        known = [
            self.cache.recall(memory, tokens) for memory, tokens in zip(memories, sequences, strict=True)
        ]
        states, slots = [], {}
        branches = grow_tree(sequences, known, self.cache.allocate)
        for batch in in_batches(branches, self.batch_tokens, _unread):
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
        return in_order, [self.cache.remember(tokens, slots[index]) for index, tokens in enumerate(sequences)]

    def states(self, sequences: Sequence[np.ndarray], positions: Sequence[np.ndarray]) -> Tensor:
        branches = grow_tree(sequences)
        slots = {member: branch.slots for branch in branches for member in branch.members}
        places = np.concatenate([slots[index][wanted] for index, wanted in enumerate(positions)])
        return self.forward(pack(branches, None, self.device))[torch.from_numpy(places).to(self.device)]

    def head(self, states: Tensor, tokens: Tensor | None) -> Tensor:
        weight = self.base.get_output_embeddings().weight
        if tokens is None:
            return states.to(weight.dtype) @ weight.T
        return states.float() @ weight[tokens].float().T  # few enough to afford the precision

    def cost(self, branches: list[Branch]) -> int:
        return branches[0].start + _unread(branches)


class PlainNetwork(Network):
    """The model's own forward pass over whole sequences: slow, and right for any causal architecture."""

    def read_on(
        self, sequences: Sequence[np.ndarray], memories: Sequence[Memory | None]
    ) -> tuple[Tensor, Sequence[Memory | None]]:
        batches = self.batches(sequences)
        states = [
            self.states([sequences[i] for i in batch], [np.array([len(sequences[i]) - 1]) for i in batch])
            for batch in batches
        ]
        return torch.cat(states)[np.argsort(np.concatenate(batches)).tolist()], [None] * len(sequences)

    def states(self, sequences: Sequence[np.ndarray], positions: Sequence[np.ndarray]) -> Tensor:
        branches = grow_tree(sequences)
        row_of = {member: row for row, branch in enumerate(branches) for member in branch.members}
        rows = np.repeat([row_of[index] for index in range(len(sequences))], [len(p) for p in positions])
        wanted = rows.tolist(), np.concatenate(positions).tolist()
        # Padding on the right needs no mask in a causal model, and shifts no position.
        tokens = pad_sequence([torch.from_numpy(branch.tokens) for branch in branches], batch_first=True)
        head = self.base.get_output_embeddings()
        with precision(self.base), head.register_forward_pre_hook(lambda _, inputs: inputs[0][wanted][None]):
            return self.base(input_ids=tokens.to(self.device), use_cache=False).logits[0]

    def head(self, states: Tensor, tokens: Tensor | None) -> Tensor:
        return states if tokens is None else states[:, tokens]

    def cost(self, branches: list[Branch]) -> int:
        return len(branches) * max(len(branch.tokens) for branch in branches)


def make_network(model: PeftModel, batch_tokens: int, cuda_graphs: bool = True) -> Network:
    base: Any = model.get_base_model()
    head = base.get_output_embeddings()
    packable = (
        base.config.model_type in PACKABLE
        and type(head) is torch.nn.Linear
        and head.bias is None
        and not getattr(base.config, "final_logit_softcapping", None)
        and not getattr(base.config, "reorder_and_upcast_attn", None)
        # These two rescale every position once a sequence is long, which would outdate the cache.
        and not any(
            kind in str(getattr(base.config, "rope_parameters", "")) for kind in ("dynamic", "longrope")
        )
    )
    return PackedNetwork(model, batch_tokens, cuda_graphs) if packable else PlainNetwork(model, batch_tokens)


def _unread(branches: list[Branch]) -> int:
    return sum(branch.unread for branch in branches)
