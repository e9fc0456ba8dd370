"""Checkpoints: the adapter and the optimiser's state, in a folder that appears whole or not at all."""

import shutil
from pathlib import Path

from peft import set_peft_model_state_dict
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from ..episodes.atomic import atomically
from ..episodes.errors import InputError
from ..policy.loading import ADAPTER_WEIGHTS
from .card import save_agent
from .learner import Learner

_OPTIMIZER, _JUDGE = "optimizer.safetensors", "judge.safetensors"


def save_checkpoint(folder: Path, iteration: int, learner: Learner) -> None:
    with atomically(folder / f"{iteration:06d}") as draft:
        save_agent(draft, learner.policy, learner.settings.model.dtype)
        state = learner.optimizer.state
        moments = {
            f"{name}/{k}": v for name, weight in learner.weights.items() for k, v in state[weight].items()
        }
        save_file(moments, draft / _OPTIMIZER)
        save_file(learner.judge.state, draft / _JUDGE)
    for old in _saved(folder)[: -learner.settings.log.keep_checkpoints]:
        # Renamed first, so that a kill can't leave half a checkpoint under a good name.
        shutil.rmtree(old.rename(old.with_name(f".{old.name}.partial")))


def restore_checkpoint(folder: Path, learner: Learner) -> int:
    """Load the latest into the learner's own weights, and return how many iterations it had done."""
    if not (saved := _saved(folder)):
        return 0
    try:
        adapter, moments = load_file(saved[-1] / ADAPTER_WEIGHTS), load_file(saved[-1] / _OPTIMIZER)
        learner.judge.state = load_file(saved[-1] / _JUDGE)
    except (SafetensorError, FileNotFoundError) as error:
        raise InputError(
            f"{saved[-1]} is damaged ({error}). Move it out of {folder}, and --resume goes on from the one before."
        ) from error
    set_peft_model_state_dict(learner.policy.model, adapter)
    places = {name: place for place, name in enumerate(learner.weights)}
    state = learner.optimizer.state_dict()
    for key, tensor in moments.items():
        name, _, moment = key.partition("/")
        state["state"].setdefault(places[name], {})[moment] = tensor
    learner.optimizer.load_state_dict(state)
    return int(saved[-1].name)


def _saved(folder: Path) -> list[Path]:
    return sorted(
        (path for path in folder.glob("*") if path.name.isdecimal()), key=lambda path: int(path.name)
    )
