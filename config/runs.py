"""Whose policy a command runs: a trained run's, one of its checkpoints', or a preset's untrained model."""

from dataclasses import dataclass
from pathlib import Path

from ..common.errors import InputError
from ..policy.decoding.prompt import Prompt
from .agent_config import AGENT_CONFIG, read_agent_config
from .loading import Overrides, load_settings, presets
from .run_folder import RunFolder
from .settings import Settings

_IN_THE_PROMPT = {
    *("env.name", "env.system", "env.max_steps"),
    *("sampling.constrained", "sampling.reasoning_tokens", "sampling.show_admissible"),
}


@dataclass(frozen=True)
class LoadedRun:
    settings: Settings
    prompt: Prompt | None = None  # The prompt it was trained with, unless the settings call for another.


def open_run(source: str | Path | Settings, overrides: Overrides | None = None) -> LoadedRun:
    """The settings and the prompt to play with.

    Args:
        source: A finished run, an agent's folder inside a run, or whatever `load_settings` takes.
        overrides: Settings to change, by dotted name.
    """
    if isinstance(source, Settings) or not Path(source).is_dir() or _is_preset_beside_a_folder(source):
        return LoadedRun(load_settings(source, overrides))
    path = Path(source).resolve()
    adapter = path if (path / AGENT_CONFIG).is_file() else RunFolder(path).adapter
    run = next(
        (RunFolder(f) for f in adapter.parents[:2] if RunFolder(f).settings_file.is_file()), RunFolder(path)
    )
    trained = run.settings()
    old = trained.flat()
    if not adapter.is_dir():
        raise InputError(
            f"{source} has not finished training. Continue it with --resume, or name one of its checkpoints."
        )
    if "env.name" in (overrides or {}):  # The old environment's options mean nothing to the new one.
        trained = trained.model_copy(update={"env": type(trained.env)()})
    settings = load_settings(trained, {"model.adapter": str(adapter), **(overrides or {})})
    new = settings.flat()
    return LoadedRun(
        settings, read_agent_config(adapter).prompt if all(old[k] == new[k] for k in _IN_THE_PROMPT) else None
    )


def _is_preset_beside_a_folder(source: str | Path) -> bool:
    return str(source) in presets() and not RunFolder(source).settings_file.is_file()
