"""Quantized weights: which checkpoints can be trained, and loading a model in 4 bits for QLoRA."""

import logging
import sys
from contextlib import suppress
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from transformers.utils.quantization_config import BitsAndBytesConfig, Mxfp4Config

from ..common.errors import InputError
from .settings import ModelSettings

log = logging.getLogger(__name__)


@cache
def import_bitsandbytes_offline() -> None:
    """PEFT imports it wherever it is installed, and it would then ask the Hub for a kernel that we never use."""
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    kernels = sys.modules.pop("kernels", None)
    sys.modules["kernels"] = None  # type: ignore  # Importing it now fails.
    try:
        with suppress(ImportError):
            import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        if kernels:
            sys.modules["kernels"] = kernels


def checkpoint_quantization(config: Any, settings: ModelSettings) -> str | None:
    """How the checkpoint is quantized, if it is. Methods that pass no gradient on are refused."""
    described = getattr(config, "quantization_config", None)
    if not described:
        return None
    method = str(described.get("quant_method", "bitsandbytes"))
    if method != "mxfp4" and (method, settings.tuning) != ("bitsandbytes", "lora"):
        raise InputError(
            f"model.name: {settings.name} is quantized with {method}, and model.tuning={settings.tuning!r} "
            "can't train that. Name the model's unquantized version."
        )
    if settings.quantize:
        raise InputError(
            f"model.name: {settings.name} is already quantized with {method}. Unset model.quantize."
        )
    return method


def require_bitsandbytes() -> None:
    if not find_spec("bitsandbytes"):
        raise InputError('model.quantize needs bitsandbytes. Install it with: pip install ".[nf4]"')


def quantization_options(config: Any, settings: ModelSettings, dtype: torch.dtype) -> dict[str, Any]:
    """The arguments of `from_pretrained` that give trainable weights of the kind that the settings ask for."""
    if checkpoint_quantization(config, settings) == "mxfp4":
        return {"quantization_config": Mxfp4Config(dequantize=True)}
    if not settings.quantize:
        return {}
    require_bitsandbytes()
    four_bits = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=settings.quantize,
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
        bnb_4bit_quant_storage=dtype,  # FSDP2 then splits the packed bytes as it would any matrix.
    )
    return {"quantization_config": four_bits}


def prepare_quantized(base: Any) -> None:
    """Make a model's 4-bit layers, if it has any, fit to train."""
    layers = [module for module in base.modules() if type(module).__name__ == "Linear4bit"]
    for layer in layers:
        # On such a CPU, a pass without gradients would repack the weight, and later gradients would be wrong.
        layer.support_avx512bf16_for_cpu = False
    if layers and any(".experts." in name and weight.ndim == 3 for name, weight in base.named_parameters()):
        log.warning(
            "bitsandbytes can't quantize this model's experts, so it saves little. Use compute.shard."
        )
