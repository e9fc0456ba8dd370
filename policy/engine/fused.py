"""LoRA layers and RMS norms in fewer kernels. The modules stay in place, so hooks on them still run."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor
from torch.func import functional_call
from torch.nn.functional import rms_norm

Replace = Callable[[torch.nn.Module, Callable], None]  # Gives a module another forward.


class FusedLora:
    """Adds each adapter's output inside its second product, where PEFT scales it and adds it in two more steps.

    A rollout also uses copies of the float32 weights in the model's precision, so that it casts nothing.
    The adapter is never merged into the model, since bfloat16 would round a small update away.
    """

    def __init__(self, layers: torch.nn.Module, dtype: torch.dtype, replace: Replace) -> None:
        self._dtype = dtype
        self._factors: list[torch.nn.Linear] = []  # A and B of each layer in turn.
        self._copies: list[Tensor] = []
        self._use_copies = False
        for module in layers.modules():
            if type(module) is lora.Linear and _is_ordinary(module):
                [name] = module.active_adapters
                replace(module, partial(self._forward, module, module.scaling[name], len(self._factors)))
                self._factors += [module.lora_A[name], module.lora_B[name]]  # type: ignore

    @torch.inference_mode()
    def refresh(self) -> None:
        """Bring the copies up to date. They keep their addresses, which CUDA graphs hold."""
        weights = [factor.weight for factor in self._factors]
        if not weights or hasattr(weights[0], "device_mesh"):  # A sharded weight is whole only while in use.
            self._copies = []
            return
        self._copies = self._copies or [torch.empty_like(weight, dtype=self._dtype) for weight in weights]
        torch._foreach_copy_(self._copies, weights)  # type: ignore

    @contextmanager
    def copies(self) -> Iterator[None]:
        self._use_copies = bool(self._copies)
        try:
            yield
        finally:
            self._use_copies = False

    def _forward(self, module: Any, scaling: float, place: int, inputs: Tensor) -> Tensor:
        if module._disable_adapters or module.merged_adapters:
            return lora.Linear.forward(module, inputs)
        rows = inputs.reshape(-1, inputs.shape[-1])
        output = module.base_layer(rows)
        if self._use_copies:
            down, up = self._copies[place : place + 2]
        else:
            down, up = (factor.weight.to(output.dtype) for factor in self._factors[place : place + 2])
        return output.addmm_(rows @ down.T, up.T, alpha=scaling).view(*inputs.shape[:-1], -1)


def _is_ordinary(module: Any) -> bool:
    """Whether it has one adapter, with no bias and no variant such as DoRA. Dropout is never on."""
    names = module.active_adapters
    return (
        len(names) == 1
        and names == list(module.lora_A)
        and not (module.lora_variant or module.lora_bias[names[0]])
    )


def fuse_norms(model: torch.nn.Module, replace: Replace) -> None:
    """transformers' RMS norm is eight kernels on a GPU, and torch's is one."""
    standard: dict[type, bool] = {}
    for module in model.modules():
        epsilon = getattr(module, "variance_epsilon", None)
        if not (epsilon and type(module).__name__.endswith("RMSNorm") and hasattr(module, "weight")):
            continue
        if type(module) not in standard:
            standard[type(module)] = _is_standard_norm(module, epsilon)
        if standard[type(module)]:
            replace(module, partial(_norm, module, epsilon))


def _norm(module: Any, epsilon: float, inputs: Tensor) -> Tensor:
    weight = module.weight
    if inputs.dtype != weight.dtype:
        return type(module).forward(module, inputs)
    # It would cast to float32, as the kernel does inside.
    with torch.autocast(inputs.device.type, enabled=False):
        return rms_norm(inputs, weight.shape, weight, epsilon)


def _is_standard_norm(module: Any, epsilon: float) -> bool:
    """Some families add one to the weight, or normalise in groups, so each class is tried once."""
    if module.weight is None or module.weight.ndim != 1:
        return False
    weight, inputs = torch.randn(
        2, len(module.weight), generator=torch.Generator().manual_seed(0), device="cpu"
    )
    output = functional_call(module, {"weight": weight}, (inputs[None, None],))
    return torch.allclose(output, rms_norm(inputs, weight.shape, weight, epsilon), atol=1e-5)
