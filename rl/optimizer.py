"""AdamW and a running mean of the weights, with each weight's state kept by one process alone."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import groupby
from math import isfinite, sqrt

import torch
from torch import Tensor

from ..common.ranks import Ranks, partition

# Among a weight's state: its float32 value, of which the model's own may be a rounding, and its running mean.
_PRECISE, _MEAN = "weight", "mean"


class ShardedAdam:
    """A weight's owner gets the summed gradient, steps it in float32, and sends the others the result.

    torch's ZeroRedundancyOptimizer steps bfloat16 weights as they are, which rounds small updates away.
    """

    def __init__(self, weights: Mapping[str, Tensor], ranks: Ranks, paces: Mapping[str, float] = {}) -> None:
        """`paces` multiplies the learning rate of the weights that it names."""
        self._weights, self._ranks = weights, ranks
        self._owners = partition([weight.numel() for weight in weights.values()], ranks.count)
        self.owned = {
            name: weight.detach().float()  # the weight's own memory, if that is float32
            for (name, weight), owner in zip(weights.items(), self._owners, strict=True)
            if owner == ranks.index
        }
        self._means = {name: precise.clone() for name, precise in self.owned.items()}
        runs = groupby(self.owned.items(), key=lambda item: paces.get(item[0], 1.0))
        groups = [{"params": [weight for _, weight in run], "pace": pace} for pace, run in runs]
        self._adam = torch.optim.AdamW(groups or [{"params": [], "pace": 1.0}], weight_decay=0.0, fused=True)
        for weight in weights.values():
            weight.grad_dtype = torch.float32  # type: ignore

    def zero_gradients(self) -> None:
        for weight in self._weights.values():
            weight.grad = None  # freed before the new one is made
            weight.grad = torch.zeros_like(weight, dtype=torch.float32)

    @torch.no_grad()
    def step(self, learning_rate: float, max_norm: float) -> float:
        """Gives the summed gradient's norm. If that is not finite, nothing has changed."""
        weights = list(self._weights.values())
        self._ranks.sum_at([weight.grad for weight in weights], self._owners)  # type: ignore
        for name, precise in self.owned.items():
            precise.grad = self._weights[name].grad
        own = torch.nn.utils.get_total_norm([precise.grad for precise in self.owned.values()])  # type: ignore
        norm = sqrt(sum(part * part for part in self._ranks.all_gather(own.item())))
        if isfinite(norm):
            torch.nn.utils.clip_grads_with_norm_(self.owned.values(), max_norm, torch.tensor(norm))
            for group in self._adam.param_groups:
                group["lr"] = learning_rate * group["pace"]
            self._adam.step()
            self._publish(self.owned)
        for weight in (*weights, *self.owned.values()):
            weight.grad = None
        return norm

    def update_ema(self, step: int, horizon: int) -> None:
        """Move each weight's EMA over about `horizon` steps towards the weight, after step number `step`."""
        # Early on the mean is of fewer steps, so that it doesn't keep the first weights.
        share = max(4 / (step + 4), 1 / horizon)
        for name, precise in self.owned.items():
            self._means[name].lerp_(precise, share)

    def load_ema(self) -> None:
        """Give the model the averaged weights, once training is over."""
        self._publish(self._means)

    @contextmanager
    def ema_loaded(self) -> Iterator[None]:
        """Give the model the averaged weights for a while."""
        latest = {name: precise.clone() for name, precise in self.owned.items()}
        self.load_ema()
        try:
            yield
        finally:
            self._publish(latest)

    def state(self) -> dict[str, Tensor]:
        """This process's part, as `weight's name/what`. Any number of processes can take the parts up."""
        state = {}
        for name, precise in self.owned.items():
            state |= {f"{name}/{what}": value for what, value in self._adam.state[precise].items()}
            state |= {f"{name}/{_PRECISE}": precise, f"{name}/{_MEAN}": self._means[name]}
        return state

    def load(self, state: Mapping[str, Tensor]) -> None:
        """Every process gives the state of the weights that it owns."""
        by_name: dict[str, dict[str, Tensor]] = {}
        for key, value in state.items():
            name, _, what = key.partition("/")
            by_name.setdefault(name, {})[what] = value
        for name, precise in self.owned.items():
            precise.copy_(by_name[name].pop(_PRECISE, precise))  # if absent, the adapter's file had it
            self._means[name].copy_(by_name[name].pop(_MEAN, precise))
        moments = dict(enumerate(by_name[name] for name in self.owned))
        self._adam.load_state_dict(self._adam.state_dict() | {"state": moments})
        self._publish(self.owned)

    def _publish(self, values: Mapping[str, Tensor]) -> None:
        for name, value in values.items():
            self._weights[name].detach().copy_(value)
        self._ranks.copy_from([weight.detach() for weight in self._weights.values()], self._owners)
