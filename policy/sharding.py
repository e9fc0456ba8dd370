"""A model whose layers are split over the ranks with FSDP2, for ranks that make different numbers of passes.

Gathering a layer takes every rank, and FSDP2 expects them all to make the same passes. Ours don't: episodes
differ in length, and a rank may have none. So the ranks agree on each gather first, and a rank that needs
another layer, or is waiting for the others, lends its part.
"""

import gc
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor, distributed
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn import Module, Parameter
from transformers import AutoConfig

from ..common.ranks import Ranks
from .loading import Model, base_of, choose_dtype, decoder_layers, load_model
from .quantization import checkpoint_quantization
from .settings import ModelSettings


def load_sharded(settings: ModelSettings, ranks: Ranks, seed: int = 0) -> Model:
    """As `load_model`, on every rank at once. No GPU ever holds the whole model, unless it is quantized.

    The main rank reads the model into the host's memory, and sends it out a layer at a time.
    """
    ranks.barrier()
    ranks.while_waiting = None  # This frees a model that was sharded before.
    gc.collect()
    dtype = choose_dtype(settings, ranks.device)
    settings = settings.model_copy(update={"dtype": str(dtype).removeprefix("torch.")})
    if settings.quantize or checkpoint_quantization(AutoConfig.from_pretrained(settings.name), settings):
        model, from_main = load_model(settings, ranks.device, seed), False  # This needs the device itself.
    else:
        model, from_main = load_model(settings, torch.device("cpu" if ranks.is_main else "meta"), seed), True
    base_of(model).sharding = Sharding(model, ranks, from_main)
    return model


def weights_to_split(model: Model, layer: Module) -> list[Parameter]:
    """A layer's matrices. Norms, biases and a LoRA are small, so every rank keeps those whole."""
    is_adapted, dtype = isinstance(model, PeftModel), base_of(model).dtype
    return [
        weight
        for weight in layer.parameters()
        if weight.ndim > 1 and weight.dtype == dtype and not (is_adapted and weight.requires_grad)
    ]


class Sharding:
    """The embeddings and the head stay whole, since logits are made outside the model's forward pass.

    A gather is known by its place in a cycle: the layers upwards for a forward pass, then downwards for a
    backward one. The ranks always take the next place that any of them wants, so their passes fall into step.
    """

    def __init__(self, model: Model, ranks: Ranks, from_main: bool) -> None:
        base = base_of(model)
        self._base, self._ranks = base, ranks
        self._prefix, layers = decoder_layers(base)
        self._layers: list[Any] = list(layers)
        self._cycle, self._next = 2 * len(layers), 0
        mesh = DeviceMesh.from_group(distributed.group.WORLD, ranks.device.type)  # type: ignore

        for index, layer in enumerate(self._layers):
            if from_main:
                _send_from_main(layer.modules(), ranks)
            _split(layer, weights_to_split(model, layer), base.dtype, mesh)
            layer.register_forward_pre_hook(partial(self._before_gather, index), prepend=True)
            layer.register_forward_hook(partial(self._after_forward, index), prepend=True, always_call=True)
        if from_main:
            in_layers = set(layers.modules())
            _send_from_main((module for module in base.modules() if module not in in_layers), ranks)
        # FSDP2 needs a root that every pass goes through. This one has no weights of its own.
        fully_shard(base.base_model, mesh=mesh, ignored_params=set(base.parameters()))
        base.base_model.register_forward_pre_hook(lambda *_: ranks.stop.check(), prepend=True)
        ranks.stop.waits_for_check = True  # A stop in the middle of a gather would strand the other ranks.
        ranks.while_waiting = self._lend_until

    def named_parameters(self) -> Iterator[tuple[str, Tensor]]:
        """The model's weights, each whole until the next is asked for. One rank may do this alone."""
        for index, layer in enumerate(self._layers):
            self._lend_until(index)
            layer.unshard()
            yield from layer.named_parameters(f"{self._prefix}.{index}")
            layer.reshard()
        for name, weight in self._base.named_parameters():
            if not name.startswith(f"{self._prefix}."):
                yield name, weight

    def _lend_until(self, wanted: int | None = None) -> None:
        """Join the other ranks' gathers until the `wanted` one is next or, without one, until no rank wants any."""
        while True:
            mine = self._cycle if wanted is None else (wanted - self._next) % self._cycle
            nearest = self._ranks.least(mine)
            if nearest == self._cycle:
                return
            place = (self._next + nearest) % self._cycle
            self._next = place + 1
            if place == wanted:
                return
            layer = self._layers[min(place, self._cycle - 1 - place)]
            layer.unshard()
            layer.reshard()

    def _before_gather(self, place: int, *_: Any) -> None:
        """Runs just before FSDP2's own hook, which then gathers the layer."""
        self._lend_until(place)

    def _after_forward(self, index: int, layer: Any, _: Any, output: Any) -> None:
        hidden = output[0] if isinstance(output, tuple) else output
        if hidden is None:  # The layer raised. Left whole, it would skip its next gather.
            layer.reshard()
        elif hidden.requires_grad:
            hidden.register_hook(partial(self._before_gather, self._cycle - 1 - index))


def _split(layer: Any, weights: list[Parameter], dtype: torch.dtype, mesh: DeviceMesh) -> None:
    """Weights that are trained are stored in float32, and gathered in `dtype`."""
    is_trained = any(weight.requires_grad for weight in weights)
    for weight in weights if is_trained else ():
        weight.data = weight.data.float()
    fully_shard(
        layer,
        mesh=mesh,
        reshard_after_forward=True,
        mp_policy=MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False),
        ignored_params=set(layer.parameters()) - set(weights),
    )
    layer.set_modules_to_backward_prefetch([layer])  # So that it fetches no layer that wasn't agreed on.
    layer.set_gradient_divide_factor(1.0)  # Our losses are already divided by the whole update's size.
    layer.set_force_sum_reduction_for_comms(True)
    # The first gather makes the tensors that later ones fill, and they must not be inference tensors.
    layer.unshard()
    layer.reshard()


def _send_from_main(modules: Iterable[Module], ranks: Ranks) -> None:
    """Give these modules the main rank's weights and buffers, on each rank's own device."""
    received: dict[Tensor, Parameter] = {}  # So that tied weights stay tied.

    def receive(tensor: Tensor) -> Tensor:
        if ranks.is_main:
            tensor = tensor.detach().to(ranks.device).contiguous()
        else:
            tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device=ranks.device)
        ranks.broadcast(tensor, source=0)
        return tensor

    for module in modules:
        for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if weight not in received:
                received[weight] = Parameter(receive(weight), weight.requires_grad)
            setattr(module, name, received[weight])
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            setattr(module, name, receive(buffer))
