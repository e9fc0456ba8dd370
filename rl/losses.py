"""The losses, each with one term for each choice. The caller sums the terms and owns the denominator.

To add a policy loss, write a function here and name it in `POLICY_LOSSES`. `train.loss` then chooses it.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ..common.errors import InputError, did_you_mean

# From new logprobs, sampled logprobs, advantages and `train.clip`, to the loss and whether it was clipped.
PolicyLoss = Callable[[Tensor, Tensor, Tensor, float], tuple[Tensor, Tensor]]

_LARGEST_GAP = 20  # Between logprobs. It is far outside any clip range, and short of overflow.
_LARGEST_RATIO = 2.0  # Of a stale token's weight, so that no rare token swamps an update.


def ppo_loss(logprobs: Tensor, sampled: Tensor, advantages: Tensor, clip: float) -> tuple[Tensor, Tensor]:
    """-min(r A, clip(r, 1 - clip, 1 + clip) A), where r is the new probability over the sampled one."""
    ratio = (logprobs - sampled).clamp(max=_LARGEST_GAP).exp()
    plain, clipped = ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages
    return -torch.minimum(plain, clipped), clipped < plain


def cispo_loss(logprobs: Tensor, sampled: Tensor, advantages: Tensor, clip: float) -> tuple[Tensor, Tensor]:
    """-min(r, 1 + clip) A log p, with no gradient through r (arXiv:2506.13585). No token stops learning."""
    ratio = (logprobs.detach() - sampled).clamp(max=_LARGEST_GAP).exp()
    return -ratio.clamp(max=1 + clip) * advantages * logprobs, ratio > 1 + clip


POLICY_LOSSES: dict[str, PolicyLoss] = {"ppo": ppo_loss, "cispo": cispo_loss}


def find_policy_loss(name: str) -> PolicyLoss:
    if name not in POLICY_LOSSES:
        raise InputError(f"train.loss: there is no loss {name!r}. {did_you_mean(name, POLICY_LOSSES)}")
    return POLICY_LOSSES[name]


def with_truncated_ratio(loss: PolicyLoss) -> PolicyLoss:
    """The loss for one step on tokens that older weights sampled.

    Each token's gradient is weighted by its probability now over the sampled one, up to `_LARGEST_RATIO`. What
    the last update did to that ratio is no reason to clip it, so `loss` sees the present weights as the old ones.
    """

    def corrected(
        logprobs: Tensor, sampled: Tensor, advantages: Tensor, clip: float
    ) -> tuple[Tensor, Tensor]:
        ratio = (logprobs.detach() - sampled).exp()
        terms, _ = loss(logprobs, logprobs.detach(), ratio.clamp(max=_LARGEST_RATIO) * advantages, clip)
        return terms, ratio > _LARGEST_RATIO

    return corrected


def kl_loss(logprobs: Tensor, reference: Tensor) -> Tensor:
    """The k3 estimate of the divergence from the reference, which is unbiased and never negative."""
    gap = (reference - logprobs).clamp(max=_LARGEST_GAP)
    return gap.exp() - gap - 1


def expected_loss(logprobs: Tensor, option_rewards: Tensor, entropy: float) -> Tensor:
    """The sum over options of p (1 - reward + entropy log p): [choices, options] to [choices].

    Every option's reward is known, so the expectation is exact and needs no sample, ratio or baseline.
    """
    return (logprobs.exp() * (1 - option_rewards + entropy * logprobs)).sum(-1)


class ScoreLoss:
    """Minus a design's score of sigmoid(logit). The score is any Python function, so we interpolate a table of it."""

    _LIMIT, _POINTS = 6.0, 481  # Past a logit of 6, the stated number is 00 or 99 anyway.

    def __init__(self, score: Callable[[float, bool], float]) -> None:
        chances = torch.linspace(-self._LIMIT, self._LIMIT, self._POINTS, dtype=torch.float64).sigmoid()
        table = torch.tensor([[-score(c, won) for c in chances.tolist()] for won in (False, True)])
        # Every score gets the log loss's pull at even odds, so that one learning rate serves them all.
        middle, spacing = self._POINTS // 2, 2 * self._LIMIT / (self._POINTS - 1)
        pull = (table[:, middle + 1] - table[:, middle - 1]).abs().mean() / spacing
        self._table = (table - table.min()).float() / (pull.item() or 1.0)

    def __call__(self, logits: Tensor, successes: Tensor) -> Tensor:
        """[steps] and [steps] to [steps]. Beyond the table's ends, its last slope goes on if it leads back."""
        table, rows = self._table.to(logits.device), successes.long()
        place = (logits + self._LIMIT) / (2 * self._LIMIT) * (self._POINTS - 1)
        left = place.detach().floor().clamp(0, self._POINTS - 2).long()
        loss = table[rows, left] + (place - left) * (table[rows, left + 1] - table[rows, left])
        return torch.maximum(loss, table.amin(1)[rows])
