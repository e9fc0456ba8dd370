"""Checkpoints: the agent and the optimiser's state, in a folder that appears whole or not at all."""

import json
import shutil
from collections import ChainMap
from contextlib import nullcontext
from hashlib import file_digest
from pathlib import Path

from peft import set_peft_model_state_dict
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

from ..common.atomic import atomically
from ..common.errors import InputError
from ..common.stored import write_json
from ..config.agent_config import save_agent
from ..policy.loading import ADAPTER_WEIGHTS
from .learner import Learner

_JUDGE, _CHECKSUMS = "judge.safetensors", "checksums.json"


def save_checkpoint(folder: Path, iteration: int, learner: Learner) -> None:
    """Every process calls this, and writes its own part of the optimiser's state."""
    ranks = learner.ranks
    with atomically(folder / f"{iteration:06d}") if ranks.is_main else nullcontext() as draft:
        if draft:
            save_agent(draft, learner.policy, learner.settings.model.dtype)
            save_file(learner.judge.state, draft / _JUDGE)
        written = list(draft.glob("*.safetensors")) if draft else []
        part = Path(ranks.each(str(draft))[0], f"optimizer-{ranks.index}.safetensors")
        save_file(learner.optimizer.state(), part)
        checksums = ranks.each({path.name: _checksum(path) for path in (*written, part)})
        if draft:
            write_json(draft / _CHECKSUMS, dict(ChainMap(*checksums)))
    for old in _saved(folder)[: -learner.settings.log.keep_checkpoints] if ranks.is_main else ():
        # Renamed first, so that a kill can't leave half a checkpoint under a good name.
        shutil.rmtree(old.rename(old.with_name(f".{old.name}.partial")))


def restore_checkpoint(folder: Path, learner: Learner) -> int:
    """Load the latest into the learner's own weights, and return how many iterations it had done."""
    if not (saved := _saved(folder)):
        return 0
    try:
        _load(saved[-1], learner)
    except (SafetensorError, FileNotFoundError, KeyError, ValueError) as error:
        raise InputError(
            f"{saved[-1]} is damaged ({error}). Move it out of {folder}, and --resume goes on from the one before."
        ) from error
    return int(saved[-1].name)


def _load(checkpoint: Path, learner: Learner) -> None:
    if (listing := checkpoint / _CHECKSUMS).exists():
        for name, checksum in learner.ranks.share(sorted(json.loads(listing.read_bytes()).items())):
            if _checksum(checkpoint / name) != checksum:
                raise ValueError(f"{name} is not as it was written")
    learner.judge.state = load_file(checkpoint / _JUDGE)
    if learner.settings.model.tuning == "lora":
        set_peft_model_state_dict(learner.policy.model, load_file(checkpoint / ADAPTER_WEIGHTS))
    state = {}
    for part in checkpoint.glob("optimizer*.safetensors"):
        with safe_open(part, "pt") as file:
            keys = file.keys()
            state |= {k: file.get_tensor(k) for k in keys if k.partition("/")[0] in learner.optimizer.owned}
    learner.optimizer.load(state)


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return file_digest(file, "sha256").hexdigest()


def _saved(folder: Path) -> list[Path]:
    return sorted(
        (path for path in folder.glob("*") if path.name.isdecimal()), key=lambda path: int(path.name)
    )
