"""Reward designs by seeds, beside the untrained model and the control, on the same tasks and budget."""

import logging
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue

import torch

from ...common.errors import InputError
from ...common.ranks import Ranks
from ...common.stored import write_json
from ...config.loading import Overrides, load_settings
from ...config.run_folder import RunFolder, as_stored
from ...config.settings import Settings
from ...evaluation.evaluate import evaluate
from ...rewards.designs import Design, design_name
from ...rewards.scoring import Rule
from ...rl.train import check_settings, train
from .analysis import STOP_BELOW, Ablation, compare_arms
from .from_control import plays_alike, train_from_control

log = logging.getLogger(__name__)

# The settings that one arm may change. Arms differ in how they learn, and not in their tasks, budget or start.
_PER_ARM = (
    "reward.",
    "confidence.adapter",
    "confidence.rank",
    "confidence.layers",
    "confidence.learning_rate",
    "confidence.passes",
    "train.loss",
    "train.learning_rate",
    "train.advantage",
    "train.averaging",
    "train.kl",
    "train.clip",
    "train.epochs",
    "offline.balance",
)


def ablate(
    source: str | Path | Settings,
    out: str | Path,
    designs: Sequence[str | Rule | Design],
    seeds: int = 3,
    overrides: Overrides | None = None,
    *,
    jobs: int | None = None,
    stop_below: float = STOP_BELOW,
) -> Ablation:
    """Train every arm that `out` doesn't hold yet, and write `results.json` and `report.html` there.

    Args:
        source: A preset's name, a TOML file or `Settings`.
        out: The folder for all the runs.
        designs: The reward designs to compare with the control.
        seeds: How many seeds each arm is trained with.
        overrides: Settings to change, by dotted name. One named `DESIGN/key` is for that design alone.
        jobs: How many runs go at once. By default, one for each GPU.
        stop_below: The confidence under which an attempt would be dropped for a retry.
    """
    out, overrides, names = Path(out).resolve(), overrides or {}, list(map(design_name, designs))
    base = load_settings(source, {key: value for key, value in overrides.items() if "/" not in key})
    if seeds < 1 or not designs or Ranks().count > 1 or (jobs is not None and jobs < 1):
        raise InputError(
            "ablate takes 1 or more --designs, --seeds and --jobs, and is launched without accelerate."
        )
    arms = {"control": {"control": "format-only"}} | _design_arms(names, overrides)
    folders = {arm: [out / f"{arm.replace(':', '.')}-{seed}" for seed in range(seeds)] for arm in arms}
    start = RunFolder(out / "untrained")
    starts, runs = {start.path: _untrained(base)}, {}
    for arm in arms:
        own = load_settings(base, {"test.before": False, "control": None} | arms[arm])
        if base.warmup.steps:
            # A policy that writes the number itself has to be taught that format.
            alike = own.uses_confidence_adapter == base.uses_confidence_adapter
            its_start = start if alike else RunFolder(out / "untrained-other-format")
            other_format = {"reward.design": "log", "confidence.adapter": own.uses_confidence_adapter}
            starts.setdefault(its_start.path, _untrained(load_settings(base, other_format)))
            own = load_settings(own, {"warmup.steps": 0, "model.adapter": str(its_start.warm_start)})
        runs |= {f: load_settings(own, {"seed": base.seed + seed}) for seed, f in enumerate(folders[arm])}
    for folder, settings in (starts | runs).items():
        RunFolder(folder).check(settings, resume=True)
    for arm in arms:
        check_settings(load_settings(base, arms[arm]))

    gpus = _visible_gpus()
    jobs = jobs or len(gpus) or 1
    _run_all(starts, jobs, gpus)
    controls = {
        folder: control
        for arm in names
        for folder, control in zip(folders[arm], folders["control"], strict=True)
        if plays_alike(runs[folder], runs[control])
    }
    _run_all({folder: settings for folder, settings in runs.items() if folder not in controls}, jobs, gpus)
    for folder, control in controls.items():
        if _is_due(folder, runs[folder]):
            log.info(f"{folder.name}, from the episodes of {control.name}")
            train_from_control(RunFolder(control), runs[folder], RunFolder(folder))
    result = compare_arms({"untrained": [start.path], **folders}, stop_below)
    write_json(out / "results.json", result.to_json())
    first_seeds = [each[0] for each in folders.values()]
    evaluate(*first_seeds, start.path, report=out / "report.html", sections=lambda _: result.sections())
    return result


def _untrained(settings: Settings) -> Settings:
    return load_settings(settings, {"test.before": False, "control": None, "train.iterations": 0})


def _is_due(folder: Path, settings: Settings) -> bool:
    """Whether the run is unfinished, or has been given more iterations."""
    return not RunFolder(folder).after.exists() or RunFolder(folder).settings().train != settings.train


def _design_arms(designs: Sequence[str], overrides: Overrides) -> dict[str, dict[str, object]]:
    arms: dict[str, dict[str, object]] = {design: {"reward.design": design} for design in designs}
    for name, value in overrides.items():
        design, slash, key = name.partition("/")
        if slash and (design not in arms or not key.startswith(_PER_ARM)):
            raise InputError(
                f"{name}: one of --designs may have its own {', '.join(_PER_ARM)} and nothing else."
            )
        if slash:
            arms[design][key] = value
    return arms


def _visible_gpus() -> list[str]:
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    count = torch.cuda.device_count()
    return named.split(",")[:count] if named else [str(index) for index in range(count)]


def _run_all(runs: Mapping[Path, Settings], jobs: int, gpus: Sequence[str]) -> None:
    """Train the unfinished runs: in this process, or with several `jobs` each in a subprocess of its own."""
    due = {folder: settings for folder, settings in runs.items() if _is_due(folder, settings)}
    if jobs == 1:
        for folder, settings in due.items():
            log.info(folder.name)
            train(settings, folder, resume=True)
        return
    places: SimpleQueue[dict[str, str]] = SimpleQueue()
    threads = {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // jobs))}
    for job in range(jobs):
        places.put(threads | ({"CUDA_VISIBLE_DEVICES": gpus[job % len(gpus)]} if gpus else {}))

    def run(folder: Path) -> str | None:
        place, output = places.get(), folder.with_name(f"{folder.name}.log")
        try:
            log.info(f"{folder.name}: see {output}")
            write_json(plan := folder.with_name(f"{folder.name}.json"), as_stored(due[folder]))
            with output.open("ab") as file:
                command = [sys.executable, "-m", "foresay.scripts.train", plan, "--out", folder, "--resume"]
                ended = subprocess.run(command, env=os.environ | place, stdout=file, stderr=file)
            return str(output) if ended.returncode else None
        finally:
            places.put(place)

    with ThreadPoolExecutor(jobs) as pool:
        if failed := list(filter(None, pool.map(run, due))):
            raise InputError(
                f"Some runs failed: see {', '.join(failed)}. Run the command again to resume them."
            )
