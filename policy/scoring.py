"""The logprobs of recorded choices under the current weights, with gradients."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..episodes.turns import Turn
from .decoding.sampling import IMPOSSIBLE, SampleRequest, by_kind, distributions
from .engine.network import Network

# An unconstrained choice needs logits over the whole vocabulary, which are the largest tensors of an update.
# They are computed for this many choices at a time.
_FREE_ROWS = 512
# The most logits at a time on a CPU. Its allocator asks the system anew for each larger tensor, which is slow.
_CPU_LOGITS = 2**22


@dataclass(frozen=True)
class Scores:
    """A row for each choice of each turn, in order."""

    logprobs: Tensor  # [choices]: of the token that was chosen.
    options: Tensor  # [choices, most options]: of each option, and IMPOSSIBLE past a choice's last.


def read_tokens(turn: Turn) -> np.ndarray:
    """The input ids that scoring a turn needs: its prompt, and its reply up to the last choice."""
    return np.array(turn.prompt + turn.reply[: turn.choices[-1].index])


def score(network: Network, turns: Sequence[Turn], temperature: float) -> Scores:
    """The logprobs of the turns' choices, from one pass. Numbers are scored at temperature 1."""
    positions = [np.array([len(turn.prompt) + choice.index - 1 for choice in turn.choices]) for turn in turns]
    states = network.forward_train(
        [read_tokens(turn) for turn in turns], positions, [turn.kv for turn in turns]
    )
    chosen = [(choice, turn.token_of(choice)) for turn in turns for choice in turn.choices]
    requests = [SampleRequest(c.options, 1.0 if c.role == "number" else temperature) for c, _ in chosen]
    columns = torch.tensor(
        [[c.options.index(token) if c.options else token] for c, token in chosen], device=states.device
    )

    def logprobs_of(rows: list[int], states: Tensor) -> tuple[Tensor, Tensor]:
        every = distributions(network.head, states, [requests[row] for row in rows])
        return every.gather(1, columns[rows])[:, 0], every

    constrained, free = by_kind(requests)
    logprobs = torch.zeros(len(chosen), device=states.device)
    options = logprobs.new_full((len(chosen), max(len(q.options or ()) for q in requests)), IMPOSSIBLE)
    if constrained:
        logprobs[constrained], options[constrained] = logprobs_of(constrained, states[constrained])

    def score_free(rows: list[int], states: Tensor) -> Tensor:
        return logprobs_of(rows, states)[0]

    if len(free) > _FREE_ROWS:  # The backward pass makes the logits again, so only one chunk is in memory.
        score_free = partial(checkpoint, score_free, use_reentrant=False)  # type: ignore
    vocabulary = network.base.get_output_embeddings().out_features
    at_a_time = min(_FREE_ROWS, _CPU_LOGITS // vocabulary) if states.is_cpu else _FREE_ROWS
    for start in range(0, len(free), at_a_time):
        rows = free[start : start + at_a_time]
        logprobs[rows] = score_free(rows, states[rows])
    return Scores(logprobs, options)
