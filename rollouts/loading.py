"""Loading a trained agent's folder as a policy."""

from pathlib import Path

import torch

from ..config.agent_config import read_agent_config
from ..policy.loading import load_model, load_tokenizer
from ..policy.policy import Policy
from ..policy.settings import ModelSettings


def load_agent(folder: Path, device: str | None = None, model: str | None = None) -> Policy:
    """The policy saved in `folder`, with the prompt and the decoding that it was trained with.

    Args:
        folder: A folder that holds `agent.json`: a run's `adapter/`, a checkpoint or an export.
        device: A torch device. By default, the GPU if there is one.
        model: Where the base model is, if it has moved since training.
    """
    agent_config = read_agent_config(folder)
    settings = ModelSettings.model_validate(
        {"name": model or agent_config.model, "adapter": str(folder), "dtype": agent_config.dtype}
    )
    tokenizer = load_tokenizer(settings)
    weights = load_model(settings, torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu")))
    policy = Policy(weights, tokenizer, agent_config.prompt, agent_config.sampling)
    policy.base.name_or_path = agent_config.model  # Gates and estimators know the model by this name.
    return policy
