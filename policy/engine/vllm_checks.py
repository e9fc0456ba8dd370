"""Refusing a vLLM server that is set up wrongly, before any model is loaded."""

import shutil
from contextlib import suppress
from pathlib import Path

from peft import LoraConfig, PeftConfig
from safetensors.torch import save_file
from transformers import AutoConfig

from ...common.atomic import atomically
from ...common.errors import InputError
from ..loading import ADAPTER_WEIGHTS, weights_digest
from ..policy import context_limit
from ..settings import ModelSettings, SamplingSettings
from .vllm_engine import new_folder
from .vllm_server import RefusedRequestError, ServerDownError, VllmServer


def check_server(server: VllmServer, model: ModelSettings, sampling: SamplingSettings) -> None:
    """Raise an `InputError` that says what to change, unless the server can play this model's policy."""
    try:
        card = server.model_card()
        name, root, longest = card["id"], card["root"], card["max_model_len"]
    except (ServerDownError, RefusedRequestError, ValueError, LookupError, TypeError) as error:
        raise InputError(
            f"compute.vllm: no vLLM server answers at {server.url} ({error}). Start one, and wait until it is "
            f"ready:\nVLLM_ALLOW_RUNTIME_LORA_UPDATING=1 vllm serve {model.name} --enable-lora "
            "--logprobs-mode processed_logprobs"
        ) from error
    if _is_another_model(root, model.name):
        raise InputError(f"compute.vllm: {server.url} serves {root}. Start it as: vllm serve {model.name}")
    if longest < (needed := context_limit(AutoConfig.from_pretrained(model.name), sampling)):
        raise InputError(
            f"compute.vllm: {server.url} reads at most {longest} tokens. Start it with --max-model-len {needed}, "
            f"or set sampling.context_tokens={longest}."
        )
    server.check_logprobs_mode(name)
    _try_adapter(server, model)


def _is_another_model(served: str, wanted: str) -> bool:
    """A Hub name and a folder can't be compared here. The logprobs tell, once the model is loaded."""
    both_folders = Path(served).is_absolute() and Path(served).is_dir() and Path(wanted).is_dir()
    both_names = not any(Path(name).is_absolute() or Path(name).exists() for name in (served, wanted))
    if both_folders:
        return not Path(served).samefile(wanted) and weights_digest(served) != weights_digest(wanted)
    return both_names and served.lower() != wanted.lower()


def _try_adapter(server: VllmServer, model: ModelSettings) -> None:
    """Load an adapter that has the policy's configuration and no weights."""
    if model.adapter:
        config = PeftConfig.from_pretrained(model.adapter)
    else:
        config = LoraConfig(r=model.lora_rank, lora_alpha=model.lora_alpha, target_modules="all-linear")
    folder = new_folder()
    try:
        with atomically(folder) as draft:
            config.save_pretrained(str(draft))
            save_file({}, draft / ADAPTER_WEIGHTS)
        # For no known cause: the lack of weights may be all that is wrong.
        with suppress(RefusedRequestError):
            server.load(folder)
        server.unload(folder)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
