"""Finding a trained agent's folder: in a run, in an export, or on the Hugging Face Hub."""

import re
from pathlib import Path

from huggingface_hub import hf_hub_download, snapshot_download

from ..common.errors import InputError
from ..config.agent_config import AGENT_CONFIG
from ..config.run_folder import RunFolder

BASE_MODEL = "base-model"  # The folder in which an export carries a base model that is not on the Hub.
_HUB_NAME = re.compile(r"(\w[\w.-]*)/\w[\w.-]*")
_PICKLES = ["*.bin", "*.pt", "*.pth", "*.pkl", "*.ckpt"]


def find_agent(source: str | Path) -> Path:
    """The folder that holds `agent.json`.

    Args:
        source: A run, its adapter, a checkpoint or an export. A string such as "owner/name" is downloaded
            from the Hub, unless there is a local folder called "owner".
    """
    for folder in (Path(source), RunFolder(source).adapter):
        if (folder / AGENT_CONFIG).is_file():
            return folder
    if isinstance(source, str) and (name := _HUB_NAME.fullmatch(source)) and not Path(name[1]).exists():
        return _download(source)
    raise InputError(
        f"{source} holds no trained agent. If training stopped early, finish it with --resume, "
        "or load a folder from its checkpoints/."
    )


def _download(name: str) -> Path:
    try:
        # This comes first, so that no other kind of model is fetched whole.
        hf_hub_download(name, AGENT_CONFIG)
        return Path(snapshot_download(name, ignore_patterns=_PICKLES))
    except Exception as error:  # The Hub's errors have no base class in common.
        raise InputError(
            f"{name} is no folder here, and the Hub gave no agent of that name: "
            f"{str(error).strip().partition(chr(10))[0]} For a private one, log in with `hf auth login`."
        ) from error
