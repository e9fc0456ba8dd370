"""A split's episodes with every kind of signal, ready for estimators to be fitted or judged on."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from time import perf_counter

import numpy as np

from ...calls.parsing import field_spans
from ...common.errors import InputError
from ...common.progress import progress
from ...common.ranks import Ranks
from ...config.runs import LoadedRun
from ...episodes.jsonl import read_episodes
from ...episodes.records import Episode, LostEpisode, Provenance, ScoreKind
from ...episodes.signals import KINDS, Signals, read_signals
from ...estimators.bertscore import with_similarities
from ...policy.recorder import Recorder
from ...rollouts.env_pool import EnvPool
from ...rollouts.play import play, runners_for
from ...rollouts.replay import count_replayable, replay_file
from ...rollouts.rollout import record, signals_of
from ...rollouts.seeds import judged_tasks
from ...rollouts.setup import load_policy, prepare_tasks


@dataclass(frozen=True)
class Recorded:
    episodes: list[Episode | LostEpisode]
    provenance: Provenance
    # A row a step, in the order of the episodes.
    steps: list[Signals]
    task_ids: np.ndarray
    success: np.ndarray
    seconds: dict[str, float]  # spent on each kind of signal, and to `play`
    offers_tools: bool = False

    def of(self, task_ids: Sequence[str]) -> tuple[list[Signals], np.ndarray]:
        rows = np.flatnonzero(np.isin(self.task_ids, task_ids))
        return [self.steps[row] for row in rows], self.success[rows]

    def scored(
        self,
        scores: Mapping[str, list[float | None]],
        kinds: Mapping[str, ScoreKind],
        fields: Sequence[Mapping[str, Mapping[str, float]]],
    ) -> Iterator[Episode | LostEpisode]:
        rows = (dict(zip(scores, values, strict=True)) for values in zip(*scores.values(), strict=True))
        by_field = iter(fields)
        for episode in self.episodes:
            if isinstance(episode, Episode):
                steps = tuple(
                    replace(step, scores=next(rows), fields=next(by_field)) for step in episode.steps
                )
                episode = replace(episode, steps=steps, score_kinds=kinds)
            yield episode


def record_split(
    source: LoadedRun, name: str, tasks: int, attempts: int, scratch: Path, played: Path | None = None
) -> Recorded:
    """Play the split, or replay the episodes that were `played` on it already. Hidden states stay in `scratch`."""
    settings, path, ranks = source.settings, scratch / f"{name}.jsonl", Ranks()
    with EnvPool(settings.env, settings.compute) as envs:
        split = envs.split(name)
        policy = load_policy(settings, split, ranks, prompt=source.prompt)
        evenly = np.linspace(0, len(policy.network.layers) - 1, settings.baselines.layers + 1)[1:]
        recorder = Recorder(
            policy, KINDS, sorted({round(layer) for layer in evenly}), find_fields=field_spans
        )
        if played and played.is_file():
            total = count_replayable(played, policy.provenance())
            results = replay_file(recorder, envs, split, played, settings.seed)
        else:
            chosen = judged_tasks(split.task_ids, settings.seed, tasks)
            prepare_tasks(envs, split, [task_id for task_id, _ in chosen], ranks)
            total = len(chosen) * attempts
            results = play(recorder, envs, split, runners_for(split, chosen, attempts), attempts)
        began = perf_counter()
        record(progress(results, name, total), path, {}, with_signals=True)
        seconds = {kind: float(recorder.seconds[kind]) for kind in KINDS}
        seconds["play"] = perf_counter() - began - sum(seconds.values())

    episodes = list(read_episodes(path))
    outcomes = [(e.task_id, e.success) for e in episodes if isinstance(e, Episode) for _ in e.steps]
    if not outcomes:
        raise InputError(f"Every episode of the {name} split was lost. The first: {episodes[0]}")
    steps = [step for each in read_signals(signals_of(path)).values() for step in each if step]
    began = perf_counter()
    steps = with_similarities(steps, settings.baselines.encoder)
    seconds["lens"] += perf_counter() - began
    task_ids, success = map(np.array, zip(*outcomes, strict=True))
    provenance = policy.provenance(split.version, name)
    return Recorded(episodes, provenance, steps, task_ids, success, seconds, split.offers_tools)
