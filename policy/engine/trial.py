"""Trying a cached path on a family that the tests don't cover, against the model's own forward pass."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ..loading import precision

if TYPE_CHECKING:
    from .network import Network

_LENGTH, _FORK = 12, 5
# Of the typical logit's error, over the logits' spread. Rounding stays well below it, and a token that
# sees the wrong context well above.
_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.1}


class Trial:
    """Made before a network takes the model over."""

    @torch.no_grad()
    def __init__(self, base: Any) -> None:
        vocabulary = base.get_output_embeddings().out_features
        self._tokens = np.random.default_rng(0).integers(vocabulary // 8, vocabulary // 4, (3, _LENGTH))
        self._tokens[1, :_FORK] = self._tokens[0, :_FORK]
        self._tolerance = _TOLERANCE.get(base.dtype, 0.1)
        with precision(base):
            tokens = torch.from_numpy(self._tokens).to(base.device)
            self._expected = base(input_ids=tokens, use_cache=False).logits.float()

    def check(self, network: "Network") -> None:
        """Raise NotImplementedError unless a training pass, a prefill and a decode step all agree with it."""
        late = np.arange(_FORK, _LENGTH)
        with torch.no_grad():
            states = network.forward_train(list(self._tokens), [late] * len(self._tokens))
            self._compare("a training pass", network.head(states, None), self._expected[:, _FORK:])

        def read(sequences: list[np.ndarray], handles: Any) -> tuple[torch.Tensor, Any]:
            states, handles = network.forward_cached(sequences, handles)
            return network.head(states, None), handles

        self._check_states_are_used(network, self.check_rollout(read))

    @torch.inference_mode()
    def check_rollout(self, read: Callable[[list[np.ndarray], Any], tuple[torch.Tensor, Any]]) -> Any:
        """`read` takes sequences and their handles, and gives logits and new handles. The last are returned."""
        handles = [None] * len(self._tokens)
        for name, length in {
            "a prefill": _FORK + 2,
            "a second prefill": _LENGTH - 1,
            "a decode step": _LENGTH,
        }.items():
            logits, handles = read(list(self._tokens[:, :length]), handles)
            self._compare(name, logits, self._expected[:, length - 1])
        return handles

    @torch.inference_mode()
    def _check_states_are_used(self, network: "Network", handles: Any) -> None:
        """Some mixers start from zero whenever they get several tokens, which bfloat16's rounding could hide."""
        stores: dict[Any, torch.Tensor] = network.cache.snapshots.stores
        recurrent = [store.fill_(torch.nan) for (_, kind, _), store in stores.items() if kind == "recurrent"]
        longer = np.hstack([self._tokens, self._tokens[:, :2]])
        if recurrent and network.forward_cached(list(longer), handles)[0].isfinite().any():
            raise NotImplementedError("its recurrent layers can't go on from a saved state")

    def _compare(self, name: str, logits: torch.Tensor, expected: torch.Tensor) -> None:
        expected = expected.reshape(logits.shape)
        # The median, since rounding can send a single token to another expert.
        error = ((logits - expected).std(-1) / expected.std(-1)).median().item()
        if not error <= self._tolerance:
            raise NotImplementedError(
                f"in {name}, its logits differ from its own by {error:.1%} of their spread"
            )
