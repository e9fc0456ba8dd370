"""Loading a chat model to train, with a LoRA adapter on it or whole, and saving it again."""

import re
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path
from typing import Any, cast

import torch
from peft import (
    MODEL_TYPE_TO_PEFT_MODEL_MAPPING,
    LoraConfig,
    PeftConfig,
    PeftModel,
    get_peft_model,
    get_peft_model_state_dict,
)
from peft.tuners.lora import LoraLayer
from safetensors import SafetensorError, safe_open
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedModel
from transformers.pytorch_utils import Conv1D
from transformers.utils import logging as transformers_logging

from ..common.digests import file_digest, short_digest
from ..common.errors import InputError, did_you_mean
from .decoding.template import ChatTemplate
from .merging import merge_adapter
from .quantization import (
    checkpoint_quantization,
    import_bitsandbytes_offline,
    prepare_quantized,
    quantization_options,
    require_bitsandbytes,
)
from .settings import ModelSettings

Model = PeftModel | PreTrainedModel

ADAPTER_WEIGHTS = "adapter_model.safetensors"
_HASHED_WHOLE = 2**28  # Bytes. Of larger weights, only samples are hashed.
_SAMPLES, _SAMPLE_BYTES = 16, 4096  # For each tensor.
_LOADING_ERRORS = (OSError, ValueError, RuntimeError, ImportError, KeyError, TypeError, SafetensorError)
# Routers of experts may return more than a tensor, and Mamba reads `dt_proj`'s weight without calling it.
NOT_ADAPTED = frozenset({"router", "gate", "dt_proj"})
_PRESET_MODELS = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "Qwen/Qwen2.5-1.5B-Instruct",
    "Qwen/Qwen2.5-7B-Instruct",
    "Qwen/Qwen3-8B",
    "Qwen/Qwen3-30B-A3B-Instruct-2507",
    "meta-llama/Llama-3.3-70B-Instruct",
)


def load_tokenizer(settings: ModelSettings) -> Any:
    """The model's tokenizer. It holds no weights in memory, so it also serves as the early check of a model.

    Raises:
        InputError: If the chat template is unusable, or the model or its adapter would not load whole.
    """
    try:
        config = AutoConfig.from_pretrained(settings.name)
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
    ChatTemplate(tokenizer, reasoning=False)
    if settings.quantize:
        require_bitsandbytes()
    if checkpoint_quantization(config, settings) is None:  # Quantized weights load only on a real device.
        _load(settings.model_copy(update={"quantize": None}), torch.device("meta"), torch.float32)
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
    """The model to train or play.

    Args:
        settings: Which model and adapter, and whether LoRA or every weight is trained.
        device: Where the weights go.
        seed: Decides the first values of a new adapter.
    """
    model = _load(settings, device, choose_dtype(settings, device))
    if is_whole(settings.adapter):
        base_of(
            model
        ).name_or_path = settings.name  # Gates and estimators know it by that name and its digest.
        return model
    if settings.tuning == "full":
        return (merge_adapter(model) if isinstance(model, PeftModel) else model).requires_grad_()
    return model if isinstance(model, PeftModel) else adapt(model, settings, seed)


def save_weights(model: Model, folder: Path) -> None:
    """Save the adapter with all that it was loaded with, or the whole model if it has no adapter."""
    if isinstance(model, PeftModel):
        model.save_pretrained(str(folder), save_embedding_layers=getattr(model, "brings_embeddings", False))
    else:
        state = model.state_dict()
        if is_sharded(model):  # The layers are gathered into the host's memory, one at a time.
            split = {name for name, weight in state.items() if hasattr(weight, "device_mesh")}
            gathered = base_of(model).sharding.named_parameters()
            state |= {
                name: weight.detach().to("cpu", copy=True) for name, weight in gathered if name in split
            }
        model.save_pretrained(str(folder), state_dict=state)


def _load(settings: ModelSettings, device: torch.device, dtype: torch.dtype) -> Model:
    """All that the settings' folders hold. transformers would fill any gap with random weights."""
    import_bitsandbytes_offline()
    whole = is_whole(settings.adapter)
    source = str(settings.adapter) if whole else settings.name
    place = f"{'model.adapter' if whole else 'model.name'}: {source}"
    with _loading(place, with_bar=device.type != "meta"):  # No weights are read onto that device.
        options = quantization_options(AutoConfig.from_pretrained(source), settings, dtype)
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            source,
            dtype=dtype,
            device_map=device,
            use_kernels=False,  # transformers would fetch kernels from the Hub, chosen for inference alone.
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # They are refused below, by name.
            **options,
        )
    base, report = loaded
    misshapen = [name for name, *_ in report["mismatched_keys"]]
    fix = "Download or save the model again, with the config.json that belongs to it."
    _require_whole(place, report["missing_keys"], report["unexpected_keys"], misshapen, fix)
    # An adapter is merged into the values that it was trained on.
    if settings.quantize and settings.tuning == "full":
        base = base.dequantize()
    elif settings.quantize:
        base.quantized_as = settings.quantize
    prepare_quantized(base)
    return adapt(base, settings) if settings.adapter and not whole else base


@contextmanager
def _loading(place: str, with_bar: bool = True) -> Iterator[None]:
    """Turn a library's failure to load into a message. Its own report would only repeat ours."""
    verbosity = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()
    hook = transformers_logging.set_tqdm_hook(None)
    transformers_logging.set_tqdm_hook(hook if with_bar else _hidden_bar)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*(missing|unexpected) adapter keys")
            yield
    except (InputError, torch.OutOfMemoryError):
        raise
    except _LOADING_ERRORS as error:
        cause = " ".join(str(error).split())[:300]
        raise InputError(
            f"{place} can't be loaded: {cause} Check that it is complete and the right one."
        ) from error
    finally:
        transformers_logging.set_verbosity(verbosity)
        transformers_logging.set_tqdm_hook(hook)


def _hidden_bar(make: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    return make(*arguments, **options | {"disable": True})


def _require_whole(
    place: str, missing: Collection[str], unused: Collection[str], misshapen: Collection[str], fix: str
) -> None:
    faults = {"are missing": missing, "have no place in the model": unused, "have another shape": misshapen}
    found = [
        f"{len(names)} weights {fault}, such as {min(names)}" for fault, names in faults.items() if names
    ]
    if found:
        raise InputError(f"{place} doesn't load whole: {'; '.join(found)}. {fix}")


def base_of(model: Model) -> Any:
    return model.get_base_model() if isinstance(model, PeftModel) else model


def is_sharded(model: Model) -> bool:
    """Whether `load_sharded` has split it over the ranks."""
    return hasattr(base_of(model), "sharding")


def quantized_as(model: Model) -> str | None:
    """The `model.quantize` that it was loaded with."""
    return getattr(base_of(model), "quantized_as", None)


def adapt(base: PreTrainedModel, settings: ModelSettings, seed: int = 0) -> PeftModel:
    """The model with a trainable adapter: the one that the settings name, or a new one that changes nothing."""
    import_bitsandbytes_offline()
    if settings.adapter:
        model = _load_adapter(base, settings.adapter)
    else:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            model = cast(PeftModel, get_peft_model(base, _lora_config(base, settings)))
    for module in model.modules():
        if isinstance(module, LoraLayer):
            module.cast_input_dtype_enabled = False  # Under `precision`, it would only be cast back.
    config: Any = model.active_peft_config
    if routed_experts(base) and not config.target_parameters:
        # PEFT has shortened the names. Loading them again, it would take `up_proj` to mean the experts' too.
        config.target_modules = set(cast(Any, model.base_model).targeted_module_names)
    return model.eval()


def _load_adapter(base: PreTrainedModel, folder: str) -> PeftModel:
    """PEFT's own `from_pretrained` would leave an adapter blank where its keys don't fit, and only warn."""
    place = f"model.adapter: {folder}"
    with _loading(place):
        config = PeftConfig.from_pretrained(folder)
        if not isinstance(config, LoraConfig) or config.peft_type != "LORA" or config.alora_invocation_tokens:
            raise InputError(
                f"{place} is not a plain LoRA adapter, the only kind that a policy can start from."
            )
        config.inference_mode = False
        model = MODEL_TYPE_TO_PEFT_MODEL_MAPPING.get(str(config.task_type), PeftModel)(base, config)
        # Nothing can be copied into such weights, only put in their place.
        on_meta = base.device.type == "meta"
        report = model.load_adapter(
            folder,
            "default",
            is_trainable=True,
            torch_device="cpu" if on_meta else str(base.device),
            low_cpu_mem_usage=on_meta,
        )
    fix = f"Name an adapter that was trained on {base.name_or_path}, loaded with AutoModelForCausalLM."
    # PEFT saves a fully trained head twice, and loads one of the copies.
    unused = [key for key in report.unexpected_keys if ".modules_to_save." not in key]
    _require_whole(place, report.missing_keys, unused, (), fix)
    with safe_open(Path(folder, ADAPTER_WEIGHTS), "pt") as stored:
        beyond_lora = set(stored.offset_keys()) - set(
            get_peft_model_state_dict(model, save_embedding_layers=False)
        )
    model.brings_embeddings = bool(beyond_lora)  # type: ignore
    return model


def precision(model: Any) -> torch.autocast:
    """The adapter's weights are float32, so that small updates survive. Its products need not be."""
    low = model.dtype == torch.bfloat16
    return torch.autocast(model.device.type, torch.bfloat16, enabled=low, cache_enabled=False)


def _lora_config(base: PreTrainedModel, settings: ModelSettings) -> LoraConfig:
    prefix, layers = decoder_layers(base)
    linear = {
        name: isinstance(module, Conv1D)
        for name, module in layers.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D) and name.rpartition(".")[2] not in NOT_ADAPTED
    }
    top = "|".join(map(str, range(len(layers))[-(settings.lora_layers or 0) :]))
    kinds = "|".join(sorted({re.escape(name.partition(".")[2]) for name in linear}))
    targets: Any = rf"{re.escape(prefix)}\.({top})\.({kinds})"
    if routed_experts(base):  # There, PEFT would widen a pattern to every layer, and to the experts' weights.
        targets = [name for name, _ in base.named_modules() if re.fullmatch(targets, name)]
    return LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.lora_rank,
        lora_alpha=settings.lora_alpha,
        target_modules=targets,
        fan_in_fan_out=any(linear.values()),
    )


def routed_experts(model: torch.nn.Module) -> list[torch.nn.Module]:
    """Each layer's experts. transformers stacks their weights, so they are no linear layers and get no LoRA."""
    return [module for name, module in model.named_modules() if name.endswith(".experts")]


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
    """A short name for how the weights differ from the named model's, or None while they don't."""
    if isinstance(model, PeftModel):
        weights = {name: weight.detach() for name, weight in trainable(model).items()}
        if not any(weight.any() for name, weight in weights.items() if "lora_A" not in name):
            return quantized_as(model)
    else:  # These are too many to hash at each iteration. Sums of their bits are the same on any device.
        weights = {
            name: weight.detach().bfloat16().view(torch.int16).sum(-1)
            for name, weight in getattr(model, "sharding", model).named_parameters()
            if weight.requires_grad
        }
    digest = sha256()
    for name in sorted(weights):
        digest.update(weights[name].float().cpu().numpy().tobytes())
    return "+".join(filter(None, [quantized_as(model), digest.hexdigest()[:12]]))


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
