"""From a preset or a TOML file, and overrides, to checked settings."""

import tomllib
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from ..common.errors import InputError, did_you_mean
from ..policy.settings import ModelSettings
from .run_folder import read_settings
from .settings import Settings

Overrides = Mapping[str, Any]  # By dotted name, such as {"train.iterations": 20}.
# These paths are made absolute, since a run has to find its files again from anywhere.
_PATHS = ("model.name", "model.adapter", "env.data", "env.tools", "offline.data", "offline.outcomes")


def presets() -> dict[str, Path]:
    folder = Path(str(files("foresay.scripts.presets")))
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def load_settings(source: str | Path | Settings, overrides: Overrides | None = None) -> Settings:
    """Read and check a run's settings.

    Args:
        source: A preset's name, a TOML file, a run's `settings.json`, or `Settings`.
        overrides: Settings to change, by dotted name. None restores a setting's default.
    """
    if isinstance(source, Settings):
        return _validate(source.model_dump(), overrides or {}, "settings")
    path = presets().get(str(source), Path(source))
    if not path.is_file():
        raise InputError(
            f"{source} is neither a preset nor a TOML file. {did_you_mean(str(source), presets())}"
        )
    if path.suffix == ".json":  # A run's own settings.json repeats that run.
        return load_settings(read_settings(path), overrides)
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path}: {error}. Settings are TOML, saved as UTF-8.") from error
    return _validate(table, overrides or {}, str(source))


def parse_overrides(assignments: list[str] | None) -> dict[str, Any]:
    """Each `key=value` has a TOML value, or bare text. An empty value restores the default."""
    overrides = {}
    for assignment in assignments or []:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals:
            raise InputError(f"--set {assignment}: write it as key=value, such as train.iterations=20.")
        try:
            overrides[key] = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            overrides[key] = {"true": True, "false": False, "": None}.get(text.lower(), text)
    return overrides


def _validate(table: dict[str, Any], overrides: Overrides, source: str) -> Settings:
    for key, value in overrides.items():
        section, _, name = key.rpartition(".")
        holder = table.setdefault(section, {}) if section else table
        if not isinstance(holder, dict):
            raise InputError(f"{key}: {section} is a single setting, not a section.")
        holder[name] = value
        if value is None:
            del holder[name]
    for section, _, name in (key.partition(".") for key in _PATHS):
        value = table[section].get(name) if isinstance(table.get(section), dict) else None
        if isinstance(value, str) and (path := Path(value).expanduser()).exists():
            table[section][name] = str(path.resolve())
    try:
        return Settings.model_validate(table)
    except ValidationError as error:
        raise InputError("\n".join(f"{source}: {_explain(fault)}" for fault in error.errors())) from error


def _explain(fault: ErrorDetails) -> str:
    key, value = ".".join(map(str, fault["loc"])), fault["input"]
    if fault["type"] == "missing":
        return f"{'model.name' if key == 'model' else key} is missing. Add it."
    if fault["type"] == "extra_forbidden":
        key += f".{next(iter(value))}" if isinstance(value, dict) and value else ""
        return (
            f"there is no setting {key}. {did_you_mean(key, Settings(model=ModelSettings(name='')).flat())}"
        )
    return f"{key} = {value!r}: {fault['msg']}."
