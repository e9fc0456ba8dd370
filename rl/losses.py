"""The losses, each as one term a choice. The caller sums them and owns the denominator."""

import torch
from torch import Tensor


def clipped_loss(logprobs: Tensor, sampled: Tensor, advantages: Tensor, clip: float) -> tuple[Tensor, Tensor]:
    """PPO's surrogate, and whether each choice was clipped. All are [choices]."""
    ratio = (logprobs - sampled).clamp(max=20).exp()  # far outside any clip range, and short of overflow
    plain, clipped = ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages
    return -torch.minimum(plain, clipped), clipped < plain


def kl_loss(logprobs: Tensor, reference: Tensor) -> Tensor:
    """An unbiased estimate of the divergence from the reference that is never negative: [choices]."""
    gap = (reference - logprobs).clamp(max=20)
    return gap.exp() - gap - 1


def number_loss(logprobs: Tensor, payoffs: Tensor, entropy: float) -> Tensor:
    """The expected shortfall from a perfect score, less an entropy bonus: [choices, options] to [choices].

    Every option's payoff is known, so the expectation is exact and needs no sample, ratio or baseline.
    """
    return (logprobs.exp() * (1 - payoffs + entropy * logprobs)).sum(-1)
