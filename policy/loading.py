"""Loading a chat model to train, with a LoRA adapter on it or whole."""

import re
from hashlib import sha256
from pathlib import Path
from typing import Any, cast

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.lora import LoraLayer
from safetensors import safe_open
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from ..common.digests import file_digest, short_digest
from ..common.errors import InputError, did_you_mean
from .settings import ModelSettings

Model = PeftModel | PreTrainedModel

ADAPTER_WEIGHTS = "adapter_model.safetensors"
_HASHED_WHOLE = 2**28  # Bytes. Of larger weights, only samples are hashed.
_SAMPLES, _SAMPLE_BYTES = 16, 4096  # For each tensor.
_PRESET_MODELS = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "Qwen/Qwen2.5-1.5B-Instruct",
    "Qwen/Qwen2.5-7B-Instruct",
)


def load_tokenizer(settings: ModelSettings) -> Any:
    """Reads no weights, so it also serves as the quick check that the model's settings are usable."""
    try:
        AutoConfig.from_pretrained(settings.name)
        tokenizer = AutoTokenizer.from_pretrained(settings.name)
    except (OSError, ValueError) as error:
        raise InputError(
            f"model.name: can't load {settings.name!r}: {str(error).strip().splitlines()[0]}\n"
            f"Give a Hugging Face name or a model's folder. {did_you_mean(settings.name, _PRESET_MODELS)}"
        ) from error
    if not tokenizer.chat_template:
        raise InputError(f"model.name: {settings.name!r} has no chat template. Use its instruct version.")
    if settings.adapter and not (
        is_whole(settings.adapter) or Path(settings.adapter, ADAPTER_WEIGHTS).is_file()
    ):
        raise InputError(f"model.adapter: {settings.adapter} has no {ADAPTER_WEIGHTS}. Name a LoRA folder.")
    return tokenizer


def choose_dtype(settings: ModelSettings, device: torch.device) -> torch.dtype:
    if settings.dtype != "auto":
        return getattr(torch, settings.dtype)
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu._is_avx512_bf16_supported()  # emulated bfloat16 is about 5x slower than float32
    return torch.bfloat16 if native else torch.float32


def is_whole(folder: str | None) -> bool:
    """Whether a trained agent's folder holds a whole model, as full fine-tuning leaves, and not an adapter."""
    return (
        bool(folder) and Path(folder, "config.json").is_file() and not Path(folder, ADAPTER_WEIGHTS).exists()
    )


def load_model(settings: ModelSettings, device: torch.device, seed: int = 0) -> Model:
    whole = is_whole(settings.adapter)
    base = AutoModelForCausalLM.from_pretrained(
        str(settings.adapter) if whole else settings.name,
        dtype=choose_dtype(settings, device),
        device_map=device,
    )
    if whole:
        base.name_or_path = settings.name  # gates and estimators know it by that name and its digest
        return base
    if settings.tuning == "lora":
        return adapt(base, settings, seed)
    return (adapt(base, settings).merge_and_unload() if settings.adapter else base).requires_grad_()


def base_of(model: Model) -> Any:
    return model.get_base_model() if isinstance(model, PeftModel) else model


def adapt(base: PreTrainedModel, settings: ModelSettings, seed: int = 0) -> PeftModel:
    """The model with a trainable adapter: the one that the settings name, or a new one that changes nothing."""
    if settings.adapter:
        model = PeftModel.from_pretrained(
            base, settings.adapter, is_trainable=True, torch_device=str(base.device)
        )
    else:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            model = cast(PeftModel, get_peft_model(base, _lora_config(base, settings)))
    for module in model.modules():
        if isinstance(module, LoraLayer):
            module.cast_input_dtype_enabled = False  # under `precision`, it would only be cast back
    return model.eval()


def precision(model: Any) -> torch.autocast:
    """The adapter's weights are float32, so that small updates survive. Its products need not be."""
    low = model.dtype == torch.bfloat16
    return torch.autocast(model.device.type, torch.bfloat16, enabled=low, cache_enabled=False)


def _lora_config(base: PreTrainedModel, settings: ModelSettings) -> LoraConfig:
    prefix, layers = decoder_layers(base)
    linear = {
        name: isinstance(module, Conv1D)
        for name, module in layers.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D)
    }
    top = "|".join(map(str, range(len(layers))[-(settings.lora_layers or 0) :]))
    kinds = "|".join(sorted({re.escape(name.partition(".")[2]) for name in linear}))
    return LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.lora_rank,
        lora_alpha=settings.lora_alpha,
        target_modules=rf"{re.escape(prefix)}\.({top})\.({kinds})",
        fan_in_fan_out=any(linear.values()),
    )


def decoder_layers(model: PreTrainedModel) -> tuple[str, torch.nn.ModuleList]:
    """The stack of layers, with its name in the model."""
    depth = model.config.get_text_config().num_hidden_layers
    return next(
        (name, module)
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.ModuleList) and len(module) == depth
    )


def trainable(model: torch.nn.Module) -> dict[str, torch.nn.Parameter]:
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def adapter_digest(model: Model) -> str | None:
    """A short name for the trained weights, or None while an adapter changes nothing."""
    weights = {name: weight.detach() for name, weight in trainable(model).items()}
    if not isinstance(model, PeftModel):
        # Too many to hash at each iteration. Sums of their bits are the same on any device.
        weights = {name: weight.bfloat16().view(torch.int16).sum(-1) for name, weight in weights.items()}
    elif not any(weight.any() for name, weight in weights.items() if "lora_A" not in name):
        return None
    digest = sha256()
    for name in sorted(weights):
        digest.update(weights[name].float().cpu().numpy().tobytes())
    return digest.hexdigest()[:12]


def weights_digest(name_or_folder: str | Path) -> str:
    """Identifies a local model or adapter by its weights, wherever it lies. A Hub name identifies itself.

    Above 256 MiB, it reads 64 KiB of each tensor, at evenly spaced places. Training changes those too.
    """
    folder = Path(name_or_folder)
    files = sorted(folder.glob("*.safetensors"))
    if not files:
        pickled = sorted(folder.glob("*model*.bin"))
        return short_digest(*map(file_digest, pickled)) if pickled else str(name_or_folder)
    sampled = sum(file.stat().st_size for file in files) > _HASHED_WHOLE
    digests = []
    for file in files:
        with safe_open(file, "pt") as tensors:  # The file is mapped, so only what is hashed is read.
            digests += [
                _tensor_digest(name, tensors.get_tensor(name), sampled) for name in tensors.offset_keys()
            ]
    return short_digest(*sorted(digests))


def _tensor_digest(name: str, tensor: torch.Tensor, sampled: bool) -> str:
    data = tensor.flatten().view(torch.uint8)
    if sampled and len(data) > _SAMPLES * _SAMPLE_BYTES:
        data = data.unfold(0, _SAMPLE_BYTES, (len(data) - _SAMPLE_BYTES) // (_SAMPLES - 1))
    return short_digest(f"{name}{tuple(tensor.shape)}", data.numpy().tobytes())
