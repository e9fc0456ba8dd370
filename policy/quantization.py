"""Quantized weights: which checkpoints can be trained, and loading a model in 4 bits for QLoRA."""

import logging
import sys
from contextlib import suppress
from functools import cache
from importlib import import_module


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
