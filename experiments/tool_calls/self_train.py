"""`foresay calls self-train`: fine-tune, write calls for unlabelled requests, filter them, and repeat.

Each round trains afresh from the starting model, on the labelled requests and the calls that its arm kept.
"""

import gc
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import ceil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from ...calls.parsing import field_spans, parse_call
from ...common.atomic import atomically
from ...common.errors import InputError, did_you_mean
from ...common.ranks import Ranks
from ...config.agent_config import save_agent
from ...config.loading import Overrides, load_settings
from ...config.run_folder import RunFolder
from ...config.settings import Settings
from ...envs.base import StepResult
from ...envs.tools.env import UNLABELLED
from ...estimators.fields import FIELD_SCORES, LOGPROB_SCORES
from ...evaluation.report.section import Section
from ...evaluation.result import as_json
from ...policy.policy import Policy
from ...policy.recorder import Recorder
from ...rl.sft import demonstrations, to_examples, warm_start
from ...rollouts.env_pool import EnvPool
from ...rollouts.seeds import Purpose, shuffled_tasks
from ...rollouts.setup import load_policy
from .analysis import Compared, exact_match
from .labelled import LabelledCall, fit_on_fields
from .pools import Pools

BASE, FINE_TUNED, UNFILTERED, LOGPROB = "base", "fine-tuned", "unfiltered", "logprob"
PROBES = tuple(name for name in FIELD_SCORES if name not in LOGPROB_SCORES)


@dataclass(frozen=True)
class Kept:
    calls: int
    right: int | None  # where the requests' labels were only hidden


@dataclass(frozen=True)
class SelfTraining:
    exact_match: Compared  # of greedy calls on the test requests, by `ARM-ROUND`
    kept: Mapping[str, Kept]
    unlabelled: int
    tested: int

    def to_json(self) -> dict[str, Any]:
        return as_json(self)

    def sections(self) -> list[Section]:
        counts = {
            name: [str(k.calls), "" if k.right is None else str(k.right)] for name, k in self.kept.items()
        }
        rows = {
            name: [*self.exact_match.cells(name), *counts.get(name, ["", ""])]
            for name in self.exact_match.values
        }
        note = f"Greedy calls on {self.tested} test requests. Calls were kept out of {self.unlabelled}."
        return [
            Section("Self-training", ["exact match", "less fine-tuned", "kept", "of them right"], rows, note)
        ]


def self_train(
    source: str | Path | Settings,
    out: str | Path,
    overrides: Overrides | None = None,
    *,
    rounds: int = 2,
    threshold: float = 0.8,
    score: str = "probe",
) -> SelfTraining:
    """Three arms: every readable call, those whose fields all pass the probe, and as many chosen by logprob.

    Args:
        source: A preset, or a finished run, whose adapter then stands for the first fine-tuning.
        out: An empty folder for each round's adapters and episodes.
        overrides: Settings to change, by dotted name.
        rounds: How many times each arm writes calls and is fine-tuned on them.
        threshold: The score that every field of a call needs for the probe's arm to keep it.
        score: Which probe scores the fields.
    """
    run = None if isinstance(source, Settings) else RunFolder(source)
    run = run if run and run.settings_file.is_file() else None
    overrides = {**(overrides or {}), "model.tuning": "lora"}  # A warm start always trains an adapter.
    settings, folder = load_settings(run.settings() if run else source, overrides), RunFolder(out)
    _check(settings, run, folder, rounds, threshold, score)
    with EnvPool(settings.env, settings.compute) as envs, TemporaryDirectory() as scratch:
        trainer = SelfTrainer(settings, envs, folder.path, Path(scratch))
        with folder.claimed(settings, False, trainer.test.split.version):
            first = run.adapter if run else trainer.fine_tune(FINE_TUNED, [])
            tested = {BASE: trainer.evaluate(BASE, None), FINE_TUNED: trainer.evaluate(FINE_TUNED, first)}
            teachers, kept = dict.fromkeys((score, LOGPROB, UNFILTERED), first), {}
            for number in range(1, rounds + 1):
                for arm, calls in trainer.filtered(teachers, score, threshold).items():
                    name = f"{arm}-{number}"
                    teachers[arm] = trainer.fine_tune(name, calls)
                    tested[name] = trainer.evaluate(name, teachers[arm])
                    known = all(call.item.calls for call in calls)
                    kept[name] = Kept(len(calls), sum(call.marks.right for call in calls) if known else None)

    # An attempt that was lost says nothing of its arm, so its request is left out of all of them.
    shared = [
        item for item in trainer.test.env.items.values() if all(item.id in each for each in tested.values())
    ]
    right = {name: [each[item.id] for item in shared] for name, each in tested.items()}
    compared = exact_match(right, [item.wording for item in shared], FINE_TUNED)
    return SelfTraining(compared, kept, len(trainer.unlabelled), len(shared))


class SelfTrainer:
    def __init__(self, settings: Settings, envs: EnvPool, out: Path, scratch: Path) -> None:
        self._settings, self._envs, self._out, self._scratch = settings, envs, out, scratch
        self._ranks, self._train = Ranks(), envs.split("train")
        self.unlabelled = Pools(settings, envs, UNLABELLED)
        self._validation = Pools(settings, envs, "validation", settings.baselines.tasks)
        self.test = Pools(settings, envs, settings.test.split, settings.test.tasks)

    def fine_tune(self, name: str, kept: Sequence[LabelledCall]) -> Path:
        """The warm start, made longer so that kept calls are seen as often as labelled ones."""
        settings, warmup, policy = self._settings, self._settings.warmup, self._load(None, to_train=True)
        examples = demonstrations(policy, self._envs, self._train, settings, self._ranks)
        if kept:
            rng = np.random.default_rng((settings.seed, Purpose.WARMUP, 1))
            passes = max(1.0, warmup.steps * warmup.episodes / len(self._train.task_ids))
            for call in shuffled_tasks(kept, settings.seed, 0, round(passes * len(kept))):
                observation, _ = self.unlabelled.env.reset(options={"task_id": call.item.id})
                examples += to_examples(
                    policy, [(StepResult(observation), str(parse_call(call.action)))], rng
                )
            examples = [examples[place] for place in rng.permutation(len(examples))]
            settings = load_settings(settings, {"warmup.steps": ceil(len(examples) / warmup.episodes)})
        warm_start(policy, examples, settings, self._ranks)
        with atomically(self._out / name) as draft:
            save_agent(draft, policy, settings.model.dtype)
        return self._out / name

    def evaluate(self, name: str, adapter: Path | None) -> dict[str, bool]:
        calls = self.test.calls(
            self._load(adapter), self._out / "episodes" / f"{name}.jsonl", with_signals=False
        )
        return {call.item.id: call.marks.right for call in calls}

    def filtered(
        self, teachers: Mapping[str, Path], score: str, threshold: float
    ) -> dict[str, list[LabelledCall]]:
        """By arm, what it keeps of its teacher's calls. A probe is of one model, so each round fits its own."""
        written = {arm: self._write(self.unlabelled, teacher) for arm, teacher in teachers.items()}
        scores = fit_on_fields(
            self._write(self._validation, teachers[score]), [score, LOGPROB], self._settings.seed
        )
        weakest = {
            arm: scores[arm].decision_function([call.signals for call in written[arm]]) for arm in scores
        }
        passed = np.flatnonzero(weakest[score] >= threshold)
        likeliest = np.sort(np.argsort(-weakest[LOGPROB], kind="stable")[: len(passed)])
        return {
            UNFILTERED: written[UNFILTERED],
            LOGPROB: [written[LOGPROB][row] for row in likeliest],
            score: [written[score][row] for row in passed],
        }

    def _write(self, pools: Pools, teacher: Path) -> list[LabelledCall]:
        """Its readable calls. Arms with the same teacher share one file of them."""
        policy = Recorder(self._load(teacher), ["fields", "hidden"], find_fields=field_spans)
        calls = pools.calls(policy, self._scratch / teacher.name / f"{pools.split.name}.jsonl")
        return [call for call in calls if call.signals.fields]

    def _load(self, adapter: Path | None, to_train: bool = False) -> Policy:
        gc.collect()  # This frees the model that was loaded before.
        return load_policy(self._settings, self._train, self._ranks, adapter, to_train=to_train)


def _check(
    settings: Settings, run: RunFolder | None, out: RunFolder, rounds: int, threshold: float, score: str
) -> None:
    if score not in PROBES:
        raise InputError(f"There is no probe {score!r}. {did_you_mean(score, PROBES)}")
    if rounds < 1 or not 0 <= threshold <= 1:
        raise InputError("self-train needs 1 or more --rounds, and a --threshold from 0 to 1.")
    if not settings.warmup.steps:
        raise InputError("warmup.steps is 0, so nothing would be fine-tuned. Raise it.")
    if run and not run.adapter.is_dir():
        raise InputError(f"{run.path} has not finished training. Continue it with foresay train --resume.")
    if out.path.exists() and any(out.path.iterdir()):
        raise InputError(f"{out.path} is not empty. Choose another --out.")
    if Ranks().count > 1:
        raise InputError("self-train runs as one process. Launch it without accelerate or torchrun.")
