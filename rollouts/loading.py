"""Loading a policy, with the confidence adapter if its number comes from one."""

import json
from pathlib import Path
from typing import Any

import torch

from ..common.errors import InputError
from ..common.ranks import Ranks
from ..config.agent_config import AGENT_CONFIG, CONFIDENCE, policy_folder, read_agent_config
from ..config.settings import Settings
from ..policy.confidence.adapter import ConfidenceAdapter
from ..policy.confidence.policy import ConfidencePolicy
from ..policy.decoding.prompt import Prompt
from ..policy.loading import is_whole, load_model, load_tokenizer
from ..policy.policy import Policy
from ..policy.settings import ModelSettings
from ..policy.sharding import load_sharded


def load_agent(folder: Path, device: str | None = None, model: str | None = None) -> Policy:
    """The policy saved in `folder`, with the prompt and the decoding that it was trained with.

    Args:
        folder: A folder that holds `agent.json`: a run's `adapter/`, a checkpoint or an export.
        device: A torch device. By default, the GPU if there is one.
        model: Where the base model is, if it has moved since training.
    """
    agent_config = read_agent_config(folder)
    named = {"name": model or agent_config.model, "adapter": str(folder), "dtype": agent_config.dtype}
    settings = Settings.model_validate({"model": named, "sampling": agent_config.sampling})
    on = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    policy = build_policy(settings, load_tokenizer(policy_weights(settings.model)), agent_config.prompt, on)
    policy.base.name_or_path = agent_config.model  # Gates and estimators know the model by this name.
    return policy


def policy_weights(model: ModelSettings) -> ModelSettings:
    """The settings that load the policy's own weights, where `adapter` may name a whole agent's folder."""
    if model.adapter:
        folder, quantize = Path(model.adapter), model.quantize
        if (folder / AGENT_CONFIG).is_file():  # An adapter fits the weights that it was trained on.
            quantize = read_agent_config(folder).quantize or quantize
        if is_whole(str(policy_folder(folder))):
            quantize = None
        model = model.model_copy(update={"adapter": str(policy_folder(folder)), "quantize": quantize})
    if model.tuning == "frozen":
        # If none is named, the smallest adapter that changes nothing lets it be saved as any other policy is.
        model = model.model_copy(update={"tuning": "lora", "lora_layers": 1, "lora_rank": 1})
    return model


def frozen_prompt(settings: Settings, max_steps: int) -> Prompt | None:
    """The prompt of the saved agent that a frozen run begins from. Settings that would change its play are refused."""
    folder = Path(settings.model.adapter or "")
    if not (
        settings.model.tuning == "frozen" and settings.model.adapter and (folder / AGENT_CONFIG).is_file()
    ):
        return None
    agent, ours = read_agent_config(folder), settings.flat() | {"env.max_steps": max_steps}
    its = {f"sampling.{name}": value for name, value in agent.sampling} | {
        "env.max_steps": agent.prompt.max_steps
    }
    if differing := [f"{key}={json.dumps(value)}" for key, value in its.items() if ours[key] != value]:
        raise InputError(
            f"The frozen agent {folder} would act otherwise under these settings. Set {', '.join(differing)}."
        )
    return agent.prompt


def build_policy(
    settings: Settings,
    tokenizer: Any,
    prompt: Prompt,
    device: torch.device,
    to_train: bool = False,
    sharded_over: Ranks | None = None,
) -> Policy:
    """To play, a saved agent states its number as it did when saved. With `to_train`, the settings decide how."""
    folder = Path(settings.model.adapter) if settings.model.adapter else None
    writes_number = (
        read_agent_config(folder).writes_number if folder and (folder / AGENT_CONFIG).is_file() else True
    )
    saved = folder / CONFIDENCE if folder and policy_folder(folder) != folder else None
    has_adapter = settings.uses_confidence_adapter if to_train else bool(saved) or not writes_number
    if to_train and settings.trains_policy:  # A policy that stays as it is has to act as it did.
        writes_number = not has_adapter

    weights, compute = policy_weights(settings.model), settings.compute
    if sharded_over:
        model = load_sharded(weights, sharded_over, settings.seed)
    else:
        model = load_model(weights, device, settings.seed)
    cuda_graphs = compute.cuda_graphs and not sharded_over  # A gathered layer has a new address each time.
    parts = model, tokenizer, prompt, settings.sampling, compute.batch_tokens, cuda_graphs
    if not has_adapter:
        return Policy(*parts)
    policy = ConfidencePolicy(*parts, writes_number=writes_number)
    if saved:
        policy.confidence = ConfidenceAdapter.load(saved, policy.base, policy.number)
    else:
        reset_confidence(policy, settings)
    return policy


def reset_confidence(policy: ConfidencePolicy, settings: Settings) -> None:
    """Give the policy a new confidence adapter, under which it states what its own head would."""
    shape = settings.confidence.layers, settings.confidence.rank
    policy.confidence = ConfidenceAdapter.on_top_layers(policy.base, policy.number, *shape, settings.seed)
