"""`foresay export`: a trained agent as a folder that stands alone, and that folder on the Hugging Face Hub."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi
from huggingface_hub.utils import HFValidationError, validate_repo_id

from ..common.errors import InputError
from ..common.outputs import check_output, writing_output
from ..common.stored import write_json
from ..config.agent_config import AGENT_CONFIG, read_agent_config
from ..config.run_folder import RunFolder
from ..episodes.jsonl import read_episodes
from ..episodes.provenance import mismatches
from ..episodes.records import Episode, Provenance
from ..gate.gate import Gate
from ..rollouts.agent_folder import BASE_MODEL, find_agent
from ..rollouts.player import as_gate, load_local
from .model_card import CALIBRATION, GATE, measure, model_card

_KIND = "export"


@dataclass(frozen=True)
class Export:
    path: Path
    url: str = ""  # Of the repository on the Hub, if it was pushed.


def export(
    source: str | Path,
    out: str | Path,
    *,
    episodes: str | Path | None = None,
    gate: str | Path | Gate | None = None,
    push: str | None = None,
    model: str | None = None,
) -> Export:
    """Write an agent, a model card and its measured calibration to a folder that `Agent.load` and `serve` take.

    Args:
        source: A finished run, or a checkpoint.
        out: The folder to write. Only an earlier, unchanged export is replaced.
        episodes: This agent's episodes on unseen tasks, to measure it on. By default, the run's own test.
        gate: A gate that was fitted for this agent, to include as `gate.json`.
        push: The Hub repository to upload it to, as "owner/name". A new one is private.
        model: Where the base model is, if it has moved since training.
    """
    folder, out, gate = find_agent(Path(source)), Path(out), as_gate(gate)
    if out.resolve().is_relative_to(folder.resolve()):
        raise InputError(f"{out} lies in the agent's own folder. Choose another --out.")
    check_output(out, _KIND)
    if push:
        _check_repository_name(push)
    policy = load_local(folder, "cpu", model)  # Only an agent that loads is exported.
    provenance = policy.provenance()
    if gate:
        _check_gate(gate, provenance)
    tested = Path(episodes) if episodes else _own_test(folder)
    calibration = measure(tested, _played_by(tested, provenance))

    config = read_agent_config(folder)
    base = Path(model or (folder / BASE_MODEL if (folder / BASE_MODEL).is_dir() else config.model))
    with writing_output(out, _KIND) as draft:
        _copy_agent(folder, draft)
        if base.is_dir():  # Nobody else could find a local base model.
            _copy_base_model(base, policy.chat.tokenizer, draft)
        write_json(draft / CALIBRATION, calibration.to_json())
        if gate:
            write_json(draft / GATE, gate.to_json())
        card = model_card(
            push or out.resolve().name, config, None if base.is_dir() else str(base), calibration, gate
        )
        (draft / "README.md").write_text(card, encoding="utf-8")
    return Export(out, _push(out, push) if push else "")


def _own_test(folder: Path) -> Path:
    run = RunFolder(folder.resolve().parent)
    if folder.resolve() != run.adapter or not run.after.is_file():
        raise InputError(
            f"{folder} has no test episodes of its own to measure it on. Record some with foresay rollout, "
            "and name them with --episodes."
        )
    return run.after


def _played_by(path: Path, agent: Provenance) -> Provenance:
    """The episodes' provenance. They are refused unless this very agent played them, on unseen tasks."""
    played = None
    for episode in read_episodes(path):
        if isinstance(episode, Episode):
            if differing := mismatches(played := episode.provenance, agent):
                raise InputError(f"{path} was played with {differing[0]}. Name this agent's own episodes.")
            if played and played.split == "train":
                raise InputError(
                    f"{path} holds training tasks, which flatter the agent. Play the test split."
                )
    if played is None:
        raise InputError(f"{path} holds no episode with an outcome. Record some with foresay rollout.")
    return played


def _check_gate(gate: Gate, agent: Provenance) -> None:
    """Its sampling may differ, since whoever loads the agent chooses the temperature and --best-of."""
    for differing in mismatches(gate.provenance, agent):
        if differing.part != "sampling" and differing.expected:
            raise InputError(f"The gate was fitted for {differing}. Fit one on this agent's episodes.")


def _copy_agent(folder: Path, draft: Path) -> None:
    """All of the folder, however it is laid out, but for a checkpoint's training state and an earlier export's."""
    left_out = {"checksums.json", BASE_MODEL, GATE}
    left_out |= {path.name for path in folder.glob("*.safetensors") if "model" not in path.name}

    def ignored(parent: str, names: list[str]) -> list[str]:
        return [
            name for name in names if name.startswith(".") or (Path(parent) == folder and name in left_out)
        ]

    shutil.copytree(folder, draft, ignore=ignored, copy_function=shutil.copyfile)


def _copy_base_model(base: Path, tokenizer: Any, draft: Path) -> None:
    """Only the model's own files are taken, since its folder may hold others that are not meant to be shared."""
    needs_weights = not any(draft.rglob("config.json"))  # Full fine-tuning has left a whole model.
    patterns = ["config.json", "generation_config.json", "LICENSE*"]
    if needs_weights:
        if not any(base.glob("model*.safetensors")):
            raise InputError(f"{base} has no model.safetensors. Save it again with save_pretrained.")
        patterns += ["model*.safetensors", "model.safetensors.index.json"]
    tokenizer.save_pretrained(draft / BASE_MODEL)
    for path in (path for pattern in patterns for path in base.glob(pattern)):
        shutil.copyfile(path, draft / BASE_MODEL / path.name)


def _check_repository_name(name: str) -> None:
    try:
        validate_repo_id(name)
    except HFValidationError as error:
        raise InputError(f"--push: {error}") from None
    if "/" not in name:
        raise InputError(f"--push: give the repository's owner too, as in OWNER/{name}.")


def _push(folder: Path, name: str) -> str:
    hub = HfApi()
    try:
        url = hub.create_repo(name, private=True, exist_ok=True)
        there = set(hub.list_repo_files(name)) - {".gitattributes"}
        if there and AGENT_CONFIG not in there:
            raise InputError(f"{name} holds files that are not an agent's. Push to another repository.")
        # Weights or a gate that an earlier export left there would be taken for this agent's.
        stale = ["*.safetensors", "*.safetensors.index.json", "*adapter_config.json", GATE, f"{BASE_MODEL}/*"]
        hub.upload_folder(
            repo_id=name, folder_path=folder, delete_patterns=stale, commit_message="Export the agent"
        )
    except InputError:
        raise
    except Exception as error:  # The Hub's errors have no base class in common.
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"{folder} is written, but pushing it to {name} failed: {cause} "
            "Log in with `hf auth login`, with a token that may write, and run the command again."
        ) from error
    return str(url)
