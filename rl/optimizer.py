"""AdamW on float32 master weights, with an EMA of them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import accumulate, groupby
from math import isfinite, sqrt
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from ..common.ranks import Ranks

_MASTER, _EMA = "weight", "mean"  # Their names in a checkpoint, beside AdamW's own.


class AdamWWithEMA:
    """Sums the ranks' gradients and steps in float32, since bfloat16 would round small updates away.

    Every rank has the whole state. But if FSDP2 has split some of the weights, a rank keeps the state of only
    its own rows of each matrix, those of the embeddings and the head included.
    """

    def __init__(
        self, weights: Mapping[str, Tensor], ranks: Ranks, lr_scales: Mapping[str, float] = {}
    ) -> None:
        """`lr_scales` multiplies the learning rate of the weights that it names."""
        self._weights, self._ranks = weights, ranks
        self._whole = {name: weight for name, weight in weights.items() if not isinstance(weight, DTensor)}
        self.is_sharded = len(self._whole) < len(weights)
        self._rows = {
            name: ranks.rows(len(w)) for name, w in weights.items() if self.is_sharded and w.ndim > 1
        }
        # A float32 weight is its own master.
        self._masters = {name: self._own_part(name, weight).float() for name, weight in weights.items()}
        self._emas = {name: master.clone() for name, master in self._masters.items()}
        runs = groupby(self._masters.items(), key=lambda item: lr_scales.get(item[0], 1.0))
        groups = [{"params": [master for _, master in run], "pace": pace} for pace, run in runs]
        self._adam = torch.optim.AdamW(groups, weight_decay=0.0, fused=True)
        for weight in self._whole.values():
            weight.grad_dtype = torch.float32  # type: ignore

    def zero_gradients(self) -> None:
        for weight in self._weights.values():
            weight.grad = None  # It is freed before the new one is made.
            weight.grad = torch.zeros_like(weight, dtype=torch.float32)

    @torch.no_grad()
    def step(self, learning_rate: float, max_norm: float) -> float:
        """Returns the summed gradient's norm. If that is not finite, nothing has changed."""
        # FSDP2 has already summed the gradients of the weights that it split.
        self._ranks.all_reduce([weight.grad for weight in self._whole.values()])  # type: ignore
        for name, master in self._masters.items():
            master.grad = self._own_part(name, self._weights[name].grad)
        own = torch.nn.utils.get_total_norm([self._masters[name].grad for name in self._share()])  # type: ignore
        norm = sqrt(sum(part * part for part in self._ranks.all_gather(own.item())))
        if isfinite(norm):
            torch.nn.utils.clip_grads_with_norm_(self._masters.values(), max_norm, torch.tensor(norm))
            for group in self._adam.param_groups:
                group["lr"] = learning_rate * group["pace"]
            self._adam.step()
            self._update_model()
        for weight in (*self._weights.values(), *self._masters.values()):
            weight.grad = None
        return norm

    def update_ema(self, step: int, horizon: int) -> None:
        """Move each weight's EMA over about `horizon` steps towards the weight, after step number `step`."""
        # Early on the EMA is over fewer steps, so that it doesn't keep the first weights.
        share = max(4 / (step + 4), 1 / horizon)
        for name, master in self._masters.items():
            self._emas[name].lerp_(master, share)

    def load_ema(self) -> None:
        """Give the model the EMA, once training is over. The last weights take the EMA's place."""
        self._ranks.barrier()  # Another rank may still be gathering this one's rows.
        for name, master in self._masters.items():
            swap_values(master, self._emas[name])
        self._update_model()

    @contextmanager
    def ema_loaded(self) -> Iterator[None]:
        """Give the model the EMA for a while."""
        self.load_ema()
        try:
            yield
        finally:
            self.load_ema()

    def state(self) -> dict[str, Tensor]:
        """This rank's share of the state, as `weight's name/what`."""
        state = {}
        for name in self._share():
            master = self._masters[name]
            own = self._adam.state[master] | {_MASTER: master, _EMA: self._emas[name]}
            state |= {f"{name}/{what}": value for what, value in own.items()}
        return state

    def load(self, shares: Sequence[Mapping[str, Tensor]]) -> None:
        """Take up the shares that any number of ranks saved, sharded or not. They are in rank order."""
        pieces: dict[str, dict[str, list[Tensor]]] = defaultdict(lambda: defaultdict(list))
        for key, piece in (item for share in shares for item in share.items()):
            name, _, what = key.partition("/")
            pieces[name][what].append(piece)
        moments = {}
        for index, (name, master) in enumerate(self._masters.items()):
            if name not in pieces:
                raise KeyError(name)
            state = {what: _join(each, self._rows.get(name)) for what, each in pieces[name].items()}
            master.copy_(state.pop(_MASTER, master))  # In the first format, the adapter's own file has it.
            self._emas[name].copy_(state.pop(_EMA, master))
            moments[index] = {what: value.to(master.device) for what, value in state.items()}
        self._adam.load_state_dict(self._adam.state_dict() | {"state": moments})
        self._update_model()

    def _own_part(self, name: str, tensor: Any) -> Tensor:
        return (
            local(tensor)[self._rows[name]] if name in self._rows and name in self._whole else local(tensor)
        )

    def _share(self) -> list[str]:
        """The weights whose state this rank counts and saves, so that the ranks cover each value once."""
        return [*self._rows, *self._ranks.shard([name for name in self._weights if name not in self._rows])]

    def _update_model(self) -> None:
        for name, weight in self._whole.items():
            self._own_part(name, weight).copy_(self._masters[name])
            if name in self._rows:
                self._ranks.join_rows(weight.detach())


def local(tensor: Tensor) -> Tensor:
    """The values that this rank holds, in their own memory."""
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def swap_values(first: Tensor, second: Tensor) -> None:
    """In place, since FSDP2 and CUDA graphs hold the weights' addresses."""
    spare = first.clone()
    first.copy_(second)
    second.copy_(spare)


def _join(pieces: list[Tensor], rows: slice | None) -> Tensor:
    """These rows of a tensor that was saved in pieces, or all of it. No other rows are read."""
    if not pieces[0].ndim:
        return pieces[0].clone()
    rows = rows or slice(0, sum(map(len, pieces)))
    starts = accumulate(map(len, pieces[:-1]), initial=0)
    placed = zip(pieces, starts, strict=True)
    return torch.cat(
        [piece[max(rows.start - start, 0) : max(rows.stop - start, 0)] for piece, start in placed]
    )
