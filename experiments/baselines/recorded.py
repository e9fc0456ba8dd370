"""A split's episodes with every kind of signal, ready for estimators to be fitted or judged on."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from time import perf_counter

import numpy as np

from ...calls.parsing import field_spans
from ...common.errors import InputError
from ...config.runs import LoadedRun
from ...episodes.jsonl import read_episodes
from ...episodes.records import Episode, LostEpisode, Provenance, ScoreKind
from ...episodes.signals import KINDS, Signals, read_signals
from ...estimators.bertscore import with_similarities
from ...policy.recorder import Recorder
from ...rollouts.recording import record, signals_of
from ...rollouts.session import open_session


@dataclass(frozen=True)
class Recorded:
    episodes: list[Episode | LostEpisode]
    provenance: Provenance
    # A row a step, in the order of the episodes.
    steps: list[Signals]
    task_ids: np.ndarray
    success: np.ndarray
    seconds: dict[str, float]  # Spent on each kind of signal, and under `play` on the rest.
    offers_tools: bool = False

    def of(self, task_ids: Sequence[str]) -> tuple[list[Signals], np.ndarray]:
        """The steps of these tasks, and their outcomes."""
        rows = np.flatnonzero(np.isin(self.task_ids, task_ids))
        return [self.steps[row] for row in rows], self.success[rows]

    def scored(
        self,
        scores: Mapping[str, list[float | None]],
        kinds: Mapping[str, ScoreKind],
        fields: Sequence[Mapping[str, Mapping[str, float]]],
    ) -> Iterator[Episode | LostEpisode]:
        """The episodes with scores in their steps. `fields` and each list in `scores` have a row a step."""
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
    settings, path = source.settings, scratch / f"{name}.jsonl"
    with open_session(source, name) as session:
        split, policy = session.split, session.load_policy()
        evenly = np.linspace(0, len(policy.network.layers) - 1, settings.baselines.layers + 1)[1:]
        recorder = Recorder(
            policy, KINDS, sorted({round(layer) for layer in evenly}), find_fields=field_spans
        )
        if played and played.is_file():
            results = session.replay(recorder, played, name)
        else:
            results = session.play(recorder, session.choose_tasks(tasks), attempts, name)
        began = perf_counter()
        record(results, path, {}, with_signals=True)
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
