"""The losses, each as one term a choice. The caller sums them and owns the denominator."""

import torch
from torch import Tensor

from ..policy.decoding.sampling import IMPOSSIBLE

_GAIN = 12  # makes up for what centring takes from the gradient; chosen on the study's validation games


def clipped_loss(logprobs: Tensor, sampled: Tensor, advantages: Tensor, clip: float) -> tuple[Tensor, Tensor]:
    """PPO's surrogate, and whether each choice was clipped. All are [choices]."""
    ratio = (logprobs - sampled).clamp(max=20).exp()  # far outside any clip range, and short of overflow
    plain, clipped = ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages
    return -torch.minimum(plain, clipped), clipped < plain


def kl_loss(logprobs: Tensor, reference: Tensor) -> Tensor:
    """An unbiased estimate of the divergence from the reference that is never negative: [choices]."""
    gap = (reference - logprobs).clamp(max=20)
    return gap.exp() - gap - 1


def expected_loss(logprobs: Tensor, payoffs: Tensor, entropy: float) -> Tensor:
    """The expected shortfall from a perfect score, less an entropy bonus: [choices, options] to [choices].

    Every option's payoff is known, so the expectation is exact and needs no sample, ratio or baseline.
    """
    return (logprobs.exp() * (1 - payoffs + entropy * logprobs)).sum(-1)


def regression_loss(logprobs: Tensor, payoffs: Tensor, entropy: float) -> Tensor:
    """Least squares towards that loss's optimum, where entropy x logprob is the mean payoff plus a constant.

    It learns about every option at once, and not mostly about those that are likely already.
    """
    allowed = logprobs > IMPOSSIBLE / 2
    count = allowed.sum(-1)
    errors = (entropy * logprobs - payoffs).where(allowed, 0)
    errors = (errors - (errors.sum(-1) / count)[:, None]).where(allowed, 0)
    # Scaled so that one choice among 100 numbers pulls as hard as one among 10 digits.
    return _GAIN * errors.square().sum(-1) / (10 * count).sqrt() / (2 * entropy)
