"""From the model's final states to distributions over tokens, and draws from them.

The rollout and the update both get their logprobs here, so temperature and options can't enter only one.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

Head = Callable[[Tensor, Tensor | None], Tensor]  # states, and the tokens wanted or None for all, to logits
IMPOSSIBLE = -1e30  # finite, so that a probability of 0 times its logprob is 0


@dataclass(frozen=True)
class SampleRequest:
    options: tuple[int, ...] | None  # None for the whole vocabulary
    temperature: float  # 0 takes the likeliest token, and reports its logprob at temperature 1
    scripted: int | None = None  # the token to take whatever its chance, when a reply is replayed


@dataclass(frozen=True)
class SampledToken:
    token: int
    logprob: float
    entropy: float
    logprobs: tuple[float, ...] = ()  # of each option, if the question had any


def distributions(head: Head, states: Tensor, questions: Sequence[SampleRequest]) -> Tensor:
    """Logprobs, [questions, options or vocabulary]. Either every question has options, or none has."""
    temperatures = torch.tensor(
        [[question.temperature or 1.0] for question in questions], device=states.device
    )
    lists = [question.options for question in questions if question.options]
    if not lists:
        return (head(states, None).float() / temperatures).log_softmax(-1)
    table = np.full((len(lists), max(map(len, lists))), -1)
    for row, options in zip(table, lists, strict=True):
        row[: len(options)] = options
    tokens, columns = np.unique(table.clip(min=0), return_inverse=True)
    tokens, columns, padding = (torch.from_numpy(a).to(states.device) for a in (tokens, columns, table < 0))
    logits = head(states, tokens).float().gather(1, columns) / temperatures
    return logits.masked_fill(padding, IMPOSSIBLE).log_softmax(-1)


def by_kind(questions: Sequence[SampleRequest]) -> tuple[list[int], list[int]]:
    """The places of the questions that have options, and of those that are free."""
    held = [row for row, question in enumerate(questions) if question.options]
    return held, [row for row, question in enumerate(questions) if not question.options]


def draw(
    head: Head, states: Tensor, questions: Sequence[SampleRequest], uniforms: Sequence[float]
) -> list[SampledToken]:
    """Each row brings its own uniform number, so its draw doesn't depend on what shares the batch."""
    draws: dict[int, SampledToken] = {}
    for rows in filter(None, by_kind(questions)):
        asked = [questions[row] for row in rows]
        logprobs = distributions(head, states[rows], asked)
        chances = logprobs.exp()
        cumulative = chances.cumsum(-1)
        # Just short of the total, so that rounding can't step past the last possible token.
        targets = cumulative.new_tensor([[uniforms[row] * (1 - 1e-6)] for row in rows]) * cumulative[:, -1:]
        picks = torch.searchsorted(cumulative, targets, right=True).clamp(max=logprobs.shape[1] - 1)
        if greedy := [place for place, row in enumerate(rows) if questions[row].temperature == 0]:
            picks[greedy] = logprobs[greedy].argmax(-1, keepdim=True)
        for place, question in enumerate(asked):
            if (token := question.scripted) is not None:
                picks[place] = question.options.index(token) if question.options else token
        entropies = -torch.linalg.vecdot(chances, logprobs)
        picked = logprobs.gather(1, picks)[:, 0]
        if not torch.isfinite(picked).all():
            raise FloatingPointError("The model's logits are not finite. Check its weights, or use float32.")
        tables = logprobs.tolist() if asked[0].options else [[]] * len(rows)
        for row, pick, logprob, entropy, table in zip(
            rows, picks[:, 0].tolist(), picked.tolist(), entropies.tolist(), tables, strict=True
        ):
            options = questions[row].options or ()
            draws[row] = SampledToken(
                options[pick] if options else pick, logprob, entropy, tuple(table[: len(options)])
            )
    return [draws[row] for row in range(len(questions))]
