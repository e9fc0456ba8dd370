"""From the model's final states to distributions over tokens, and draws from them.

The rollout and the update both get their logprobs here, so temperature and options can't enter only one.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

# From states, and the tokens that are wanted or None for all, to logits.
Head = Callable[[Tensor, Tensor | None], Tensor]
IMPOSSIBLE = -1e30  # It is finite, so that a probability of 0 times its logprob is 0.


@dataclass(frozen=True)
class SampleRequest:
    options: tuple[int, ...] | None  # The tokens allowed, or None for the whole vocabulary.
    temperature: float  # 0 takes the likeliest token, and reports its logprob at temperature 1.
    scripted: int | None = None  # The token to take whatever its chance, when a reply is replayed.


@dataclass(frozen=True)
class SampledToken:
    token: int
    logprob: float
    entropy: float
    logprobs: tuple[float, ...] = ()  # Of each option, if the request had any.


def restrict_head(head: Head, unused: Tensor) -> Head:
    """The head with no chance left for the ids that `unused` marks: [vocabulary], boolean.

    Models pad their vocabulary to a round size, and the ids past the tokenizer's own spell nothing.
    """

    def restricted(states: Tensor, tokens: Tensor | None) -> Tensor:
        logits = head(states, tokens)
        return logits if tokens is not None else logits.float().masked_fill(unused, IMPOSSIBLE)

    return restricted


def distributions(head: Head, states: Tensor, requests: Sequence[SampleRequest]) -> Tensor:
    """Logprobs, [requests, options or vocabulary]. Either every request has options, or none has."""
    temperatures = torch.tensor([[request.temperature or 1.0] for request in requests], device=states.device)
    lists = [request.options for request in requests if request.options]
    if not lists:
        return (head(states, None).float() / temperatures).log_softmax(-1)
    table = np.full((len(lists), max(map(len, lists))), -1)
    for row, options in zip(table, lists, strict=True):
        row[: len(options)] = options
    tokens, columns = np.unique(table.clip(min=0), return_inverse=True)
    tokens, columns, padding = (torch.from_numpy(a).to(states.device) for a in (tokens, columns, table < 0))
    logits = head(states, tokens).float().gather(1, columns) / temperatures
    return logits.masked_fill(padding, IMPOSSIBLE).log_softmax(-1)


def by_kind(requests: Sequence[SampleRequest]) -> tuple[list[int], list[int]]:
    """The places of the requests that have options, and of those that are free."""
    constrained = [row for row, request in enumerate(requests) if request.options]
    return constrained, [row for row, request in enumerate(requests) if not request.options]


def draw(
    head: Head, states: Tensor, requests: Sequence[SampleRequest], uniforms: Sequence[float]
) -> list[SampledToken]:
    """Each row brings its own uniform number, so its draw doesn't depend on what shares the batch."""
    draws: dict[int, SampledToken] = {}
    for rows in filter(None, by_kind(requests)):
        asked = [requests[row] for row in rows]
        logprobs = distributions(head, states[rows], asked)
        chances = logprobs.exp()
        cumulative = chances.cumsum(-1)
        # Just short of the total, so that rounding can't step past the last possible token.
        targets = cumulative.new_tensor([[uniforms[row] * (1 - 1e-6)] for row in rows]) * cumulative[:, -1:]
        picks = torch.searchsorted(cumulative, targets, right=True).clamp(max=logprobs.shape[1] - 1)
        if greedy := [place for place, row in enumerate(rows) if requests[row].temperature == 0]:
            picks[greedy] = logprobs[greedy].argmax(-1, keepdim=True)
        for place, request in enumerate(asked):
            if (token := request.scripted) is not None:
                picks[place] = request.options.index(token) if request.options else token
        entropies = -torch.linalg.vecdot(chances, logprobs)
        picked = logprobs.gather(1, picks)[:, 0]
        if not torch.isfinite(picked).all():
            raise FloatingPointError("The model's logits are not finite. Check its weights, or use float32.")
        tables = logprobs.tolist() if asked[0].options else [[]] * len(rows)
        for row, pick, logprob, entropy, table in zip(
            rows, picks[:, 0].tolist(), picked.tolist(), entropies.tolist(), tables, strict=True
        ):
            options = requests[row].options or ()
            draws[row] = SampledToken(
                options[pick] if options else pick, logprob, entropy, tuple(table[: len(options)])
            )
    return [draws[row] for row in range(len(requests))]
