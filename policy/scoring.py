"""The logprobs of recorded choices under the current weights, with gradients."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..episodes.turns import Turn
from .decoding.sampling import IMPOSSIBLE, SampleRequest, by_kind, distributions
from .engine.network import Network

_FREE_ROWS = 512  # at a time: logits over the whole vocabulary are the largest tensors of an update


@dataclass(frozen=True)
class Scores:
    """A row for each choice of each turn, in order."""

    logprobs: Tensor  # [choices]: of the token that was chosen
    options: Tensor  # [choices, most options]: of each option, and IMPOSSIBLE past a choice's last


def read_tokens(turn: Turn) -> np.ndarray:
    """All that comes before the turn's last choice."""
    return np.array(turn.prompt + turn.reply[: turn.choices[-1].index])


def score(network: Network, turns: Sequence[Turn], temperature: float) -> Scores:
    positions = [np.array([len(turn.prompt) + choice.index - 1 for choice in turn.choices]) for turn in turns]
    states = network.states([read_tokens(turn) for turn in turns], positions, [turn.kv for turn in turns])
    chosen = [(choice, turn.token_of(choice)) for turn in turns for choice in turn.choices]
    questions = [SampleRequest(c.options, 1.0 if c.role == "number" else temperature) for c, _ in chosen]
    columns = torch.tensor(
        [[c.options.index(token) if c.options else token] for c, token in chosen], device=states.device
    )

    def logprobs_of(rows: list[int], states: Tensor) -> tuple[Tensor, Tensor]:
        every = distributions(network.head, states, [questions[row] for row in rows])
        return every.gather(1, columns[rows])[:, 0], every

    held, free = by_kind(questions)
    logprobs = torch.zeros(len(chosen), device=states.device)
    options = logprobs.new_full((len(chosen), max(len(q.options or ()) for q in questions)), IMPOSSIBLE)
    if held:
        logprobs[held], options[held] = logprobs_of(held, states[held])
    for start in range(0, len(free), _FREE_ROWS):
        rows = free[start : start + _FREE_ROWS]
        if len(free) <= _FREE_ROWS:
            logprobs[rows] = logprobs_of(rows, states[rows])[0]
        else:  # made again in the backward pass, so that only one piece is ever held
            piece = checkpoint(
                lambda *inputs: logprobs_of(*inputs)[0], rows, states[rows], use_reentrant=False
            )
            logprobs[rows] = piece  # type: ignore
    return Scores(logprobs, options)
