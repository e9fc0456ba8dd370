"""A run's folder: what lies where, and who may write there."""

import platform
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ..common.errors import InputError
from ..common.stored import read_versioned, write_json
from .settings import Settings

FORMAT = 3
_MAY_CHANGE = ("baselines.", "compute.", "log.", "validation.")
_PACKAGES = ("foresay", "torch", "transformers", "peft", "trl", "accelerate", "gymnasium")


def as_stored(settings: Settings) -> dict[str, Any]:
    return {"format": FORMAT, "settings": settings.model_dump(mode="json")}


def read_settings(path: Path) -> Settings:
    """A run's stored settings. Those of an earlier format are given the values that keep their meaning."""
    stored = read_versioned(path, FORMAT)
    settings = stored["settings"]
    if stored["format"] == 1:  # It kept the last weights, and its `brier` is today's `conftuner`.
        settings["train"]["averaging"] = 1
        if settings["reward"]["design"] == "brier":
            settings["reward"]["design"] = "conftuner"
    if stored["format"] < 3:  # The policy's weights wrote the number, and every training task was trained on.
        settings |= {"confidence": {"adapter": False, "held_out_tasks": 0}, "validation": {"every": 0}}
    return Settings.model_validate(settings)


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.settings_file = self.path / "settings.json"
        self.warm_start = self.path / "warm-start"
        self.checkpoints = self.path / "checkpoints"
        self.adapter = self.path / "adapter"
        self.metrics = self.path / "metrics.jsonl"
        self.before = self.path / "episodes" / "test-before.jsonl"
        self.after = self.path / "episodes" / "test.jsonl"
        self.held_out = self.path / "episodes" / "held-out.jsonl"
        self.confidence_fit = self.path / "confidence-fit.json"
        self.best = self.path / "best"
        self.transcripts = self.path / "transcripts.txt"
        self._lock = self.path / ".lock"

    def training_episodes(self, iteration: int) -> Path:
        return self.path / "episodes" / f"train-{iteration:06d}.jsonl"

    def validation_episodes(self, iteration: int) -> Path:
        return self.path / "episodes" / f"validation-{iteration:06d}.jsonl"

    def settings(self) -> Settings:
        if not self.settings_file.is_file():
            raise InputError(
                f"{self.path} is not a run: it has no settings.json. Name the --out of foresay train."
            )
        return read_settings(self.settings_file)

    def check(self, settings: Settings, resume: bool, digests: Mapping[str, str] = {}) -> None:
        """Refuse to overwrite anything, or to continue a run as another experiment.

        `digests` identifies, by setting, the content of the data and the weights. Where the run recorded one
        too, they are compared in place of the paths. So those may move, and may not change.
        """
        if not self.settings_file.exists():
            if self.path.exists() and any(not entry.name.startswith(".") for entry in self.path.iterdir()):
                raise InputError(f"{self.path} is not empty, and is not a run. Choose another --out.")
            return
        if not resume:
            raise InputError(
                f"{self.path} already holds a run. Add --resume to continue it, or choose another --out."
            )
        old, new = self.settings().flat(), settings.flat()
        recorded = read_versioned(self.settings_file, FORMAT).get("digests", {})
        by_content = recorded.keys() & digests.keys()
        changed = [
            f"{key} was {old.get(key)!r} and is now {new.get(key)!r}"
            for key in sorted((old.keys() | new.keys()) - by_content)
            if old.get(key) != new.get(key)
            and not key.startswith(_MAY_CHANGE)
            and not (key == "train.iterations" and new[key] > old[key])
        ] or [
            f"the content of {key} ({new[key]}) is not what the run began with"
            for key in sorted(by_content)
            if recorded[key] != digests[key]
        ]
        if changed:
            raise InputError(
                f"{self.path} can't resume as another experiment: {'; '.join(changed)}. Restore them, or choose "
                f"another --out. To go on with the run's own settings, give {self.settings_file} as the preset."
            )

    @contextmanager
    def claimed(
        self, settings: Settings, resume: bool, env_version: str, digests: Mapping[str, str] = {}
    ) -> Iterator[None]:
        """Lock the folder against other runs, and record this one's settings in it."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self._lock).acquire(blocking=False)
        except Timeout as error:
            raise InputError(
                f"Another run is writing to {self.path}. Wait for it, or choose another --out."
            ) from error
        with lock:
            self.check(settings, resume, digests)
            for leftover in list(self.path.rglob(".*.partial")):
                shutil.rmtree(leftover, ignore_errors=True)  # One may lie inside another.
            if self.settings_file.exists():
                self._keep_earlier_results(self.settings().train.iterations, settings.train.iterations)
            write_json(self.settings_file, as_stored(settings) | {"digests": dict(digests)})
            if not (versions := self.path / "versions.json").exists():
                installed = {package: version(package) for package in _PACKAGES}
                write_json(versions, {"python": platform.python_version(), "env": env_version, **installed})
            yield

    def _keep_earlier_results(self, planned: int, iterations: int) -> None:
        """If the run is given more iterations, rename its earlier results after the count that they had."""
        for result in (self.after, self.held_out, self.adapter):
            if iterations > planned and result.exists():
                result.rename(result.with_stem(f"{result.stem}-{planned:06d}"))
