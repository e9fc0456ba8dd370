"""Checkpoints: the agent and the optimisers' state, in a folder that appears whole or not at all."""

import json
import shutil
from collections import ChainMap
from contextlib import nullcontext
from pathlib import Path

from peft import set_peft_model_state_dict
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from ..common.atomic import atomically
from ..common.digests import file_digest
from ..common.errors import InputError
from ..common.stored import write_json
from ..config.agent_config import policy_folder, save_agent
from ..policy.loading import ADAPTER_WEIGHTS
from .trainer import Trainer

_ADVANTAGES, _CHECKSUMS = "judge.safetensors", "checksums.json"


def save_checkpoint(folder: Path, iteration: int, trainer: Trainer) -> None:
    """Every rank calls this, and writes its share of the optimisers' state."""
    ranks = trainer.ranks
    with atomically(folder / f"{iteration:06d}") if ranks.is_main else nullcontext() as draft:
        if draft:
            save_agent(draft, trainer.policy, trainer.settings.model.dtype)
            save_file(trainer.advantages.state, draft / _ADVANTAGES)
        written = list(draft.rglob("*.safetensors")) if draft else []
        shared_draft = Path(ranks.all_gather(str(draft))[0])
        for name, optimizer in trainer.optimizers.items():
            written.append(shared_draft / f"{name}-{ranks.index}.safetensors")
            save_file(optimizer.state(), written[-1])
        checksums = ranks.all_gather(
            {str(path.relative_to(shared_draft)): file_digest(path) for path in written}
        )
        if draft:
            write_json(draft / _CHECKSUMS, dict(ChainMap(*checksums)))
    for old in _saved(folder)[: -trainer.settings.log.keep_checkpoints] if ranks.is_main else ():
        discard(old)


def discard(folder: Path) -> None:
    """Delete a saved folder. It is renamed first, so that a kill can't leave half of it under a good name."""
    shutil.rmtree(folder.rename(folder.with_name(f".{folder.name}.partial")))


def restore_checkpoint(folder: Path, trainer: Trainer) -> int:
    """Load the latest into the trainer's own weights, and return how many iterations it had done."""
    if not (saved := _saved(folder)):
        return 0
    try:
        _load(saved[-1], trainer)
    except (SafetensorError, FileNotFoundError, KeyError, ValueError) as error:
        raise InputError(
            f"{saved[-1]} is damaged ({error}). Move it out of {folder}, and --resume goes on from the one before."
        ) from error
    return int(saved[-1].name)


def _load(checkpoint: Path, trainer: Trainer) -> None:
    if (listing := checkpoint / _CHECKSUMS).exists():
        for name, checksum in trainer.ranks.shard(sorted(json.loads(listing.read_bytes()).items())):
            if file_digest(checkpoint / name) != checksum:
                raise ValueError(f"{name} is not as it was written")
    trainer.advantages.state = load_file(checkpoint / _ADVANTAGES)
    if trainer.settings.model.tuning == "lora":
        set_peft_model_state_dict(
            trainer.policy.model, load_file(policy_folder(checkpoint) / ADAPTER_WEIGHTS)
        )
    for name, optimizer in trainer.optimizers.items():
        # Shorter names come first, which puts them in rank order. The files are mapped, and not read whole.
        shares = sorted(checkpoint.glob(f"{name}*.safetensors"), key=lambda path: (len(path.name), path.name))
        optimizer.load([load_file(share) for share in shares])


def _saved(folder: Path) -> list[Path]:
    return sorted(
        (path for path in folder.glob("*") if path.name.isdecimal()), key=lambda path: int(path.name)
    )
