"""Playing a split's tasks and recording the episodes, with a gate and signals if they are wanted."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from ..common.errors import InputError
from ..common.progress import progress
from ..common.ranks import Ranks
from ..config.loading import Overrides
from ..config.runs import LoadedRun, open_run
from ..config.settings import Settings
from ..episodes.jsonl import read_episodes, write_episodes
from ..episodes.records import Episode, LostEpisode, ScoreKind
from ..episodes.signals import signal_writer
from ..episodes.turns import Attempt
from ..gate.gate import Gate
from ..policy.exchange import Answerer
from ..policy.recorder import check_kinds
from .env_pool import EnvPool, Split
from .gated import GatedRunner, Handoff
from .play import Result, play, runners_for
from .replay import count_replayable, replay_file
from .scorer import Scorer
from .seeds import Seed, judged_tasks
from .setup import load_policy, load_server, prepare_tasks

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Rollout:
    """How the episodes ended."""

    path: Path
    won: int = 0
    failed: int = 0
    withheld: int = 0
    lost: int = 0
    promise: str = ""  # what the gate guarantees of this rollout


def rollout(
    source: str | Path | Settings,
    out: str | Path,
    overrides: Overrides | None = None,
    *,
    split: str = "test",
    tasks: int | None = None,
    attempts: int | None = None,
    gate: str | Path | Gate | None = None,
    retries: int = 0,
    handoff: Handoff | None = None,
    estimators: Sequence[str | Path] = (),
    signals: Sequence[str] = (),
    layers: Sequence[int] = (),
    replay: str | Path | None = None,
    server: str | None = None,
) -> Rollout:
    """Play a run, a checkpoint or a preset's untrained model, and write the episodes to `out`.

    A `gate` stops an episode before a doubtful action runs, unless `handoff` gives one to run. A stopped
    episode is played anew up to `retries` times. `signals` go to a folder beside `out`. With `replay`,
    that file's episodes are read again instead of new ones being played.
    """
    counts = {"test.tasks": tasks, "test.attempts": attempts}
    opened = open_run(source, {**(overrides or {}), **{k: n for k, n in counts.items() if n is not None}})
    settings, out = opened.settings, Path(out)
    gate = Gate.load(gate) if isinstance(gate, str | Path) else gate
    _check(out, gate, retries, handoff, bool(estimators), signals, replay, server)
    with EnvPool(settings.env, settings.compute) as envs:
        played = envs.split(split)
        policy = Scorer.over(_policy(opened, played, server), estimators, signals, layers)
        if replay:
            total = count_replayable(Path(replay), policy.provenance())
            _check_unseen(policy, Path(replay))
            results = progress(
                replay_file(policy, envs, played, Path(replay), settings.seed), "replay", total
            )
        else:
            chosen = judged_tasks(policy.unseen(played.task_ids), settings.seed, settings.test.tasks)
            if gate:
                _check_gate(gate, policy, [task_id for task_id, _ in chosen])
            prepare_tasks(envs, played, [task_id for task_id, _ in chosen], Ranks())
            results = _play(policy, envs, played, chosen, settings.test.attempts, gate, retries, handoff)
        recorded = record(results, out, policy.kinds, with_signals=bool(signals))
    return replace(recorded, promise=gate.promise(retries) if gate else "")


def record(
    results: Iterable[Result], out: Path, kinds: Mapping[str, ScoreKind], with_signals: bool
) -> Rollout:
    """Write episodes and their signals as they come, so that memory doesn't grow with the run."""
    endings: Counter[str] = Counter()

    def episodes(held: ExitStack) -> Iterator[Episode | LostEpisode]:
        write_signals = held.enter_context(signal_writer(signals_of(out))) if with_signals else None
        for result in results:
            if isinstance(result, LostEpisode):
                endings["lost"] += 1
                yield result
                continue
            episode = result.episode
            endings["withheld" if episode.withheld else "won" if episode.success else "failed"] += 1
            if write_signals:
                write_signals(episode, result.signals)
            yield replace(episode, score_kinds={**episode.score_kinds, **kinds})

    with ExitStack() as held:
        write_episodes(out, episodes(held))
    return Rollout(out, endings["won"], endings["failed"], endings["withheld"], endings["lost"])


def signals_of(episode_file: Path) -> Path:
    return episode_file.with_suffix(".signals")


def refuse_existing(out: Path, *beside: Path) -> None:
    if out.suffix != ".jsonl":
        raise InputError(f"{out}: episodes are written as JSON Lines. End its name in .jsonl.")
    for path in (out, *beside):
        if path.exists():
            raise InputError(f"{path} already exists. Move it, or choose another --out.")


def _play(
    policy: Answerer,
    envs: EnvPool,
    split: Split,
    tasks: Sequence[tuple[str, Seed]],
    attempts: int,
    gate: Gate | None,
    retries: int,
    handoff: Handoff | None,
) -> Iterator[Result]:
    if gate is None:
        games = runners_for(split, tasks, attempts)
        yield from progress(play(policy, envs, split, games, attempts), "rollout", len(tasks) * attempts)
        return
    seeds, due = dict(tasks), [(task_id, attempt) for task_id, _ in tasks for attempt in range(attempts)]
    for retry in range(retries + 1):
        games = (
            GatedRunner(split, task_id, attempt, seeds[task_id], gate, handoff) for task_id, attempt in due
        )
        stopped = []
        for result in progress(
            play(policy, envs, split, games, attempts), f"retry {retry}" if retry else "rollout", len(due)
        ):
            if isinstance(result, Attempt) and result.episode.withheld and not result.episode.success:
                stopped.append((result.episode.task_id, result.episode.attempt + attempts))
            yield result
        due = stopped


def _policy(source: LoadedRun, split: Split, server: str | None) -> Answerer:
    settings = source.settings
    if server is None:
        return load_policy(settings, split, Ranks(), prompt=source.prompt)
    return load_server(settings, split, server, source.prompt)


def _check(
    out: Path,
    gate: Gate | None,
    retries: int,
    handoff: Handoff | None,
    estimators: bool,
    signals: Sequence[str],
    replay: str | Path | None,
    server: str | None,
) -> None:
    check_kinds(signals)
    refuse_existing(out, signals_of(out))
    if retries < 0 or (not gate and (retries or handoff)):
        raise InputError(
            "Retries and handoffs follow a gate's refusal. Give --gate, and 0 or more --retries."
        )
    if replay and (gate or server):
        raise InputError(
            "--replay reads episodes again with our own model. To try a gate on them, use foresay gate apply."
        )
    if server and (estimators or set(signals) - {"logprobs"}):
        raise InputError(
            "A server shows nothing but logprobs. Leave out --estimator and the other --signals."
        )
    if Ranks().count > 1:
        raise InputError("rollout runs as one process. Launch it without accelerate or torchrun.")


def _check_gate(gate: Gate, policy: Scorer, task_ids: Sequence[str]) -> None:
    gate.check_unseen(task_ids)
    if gate.score not in policy.kinds:
        raise InputError(
            f"The gate acts on the score {gate.score!r}. Give that estimator's file with --estimator."
        )
    if unchecked := gate.check(policy.provenance(), gate.score, policy.kinds[gate.score].predicts):
        log.warning(f"The gate doesn't record its {', '.join(unchecked)}, which went unchecked.")


def _check_unseen(policy: Scorer, path: Path) -> None:
    task_ids = list({episode.task_id for episode in read_episodes(path)})
    if seen := len(task_ids) - len(policy.unseen(task_ids)):
        raise InputError(f"{path}: the estimators were fitted on {seen} of its tasks. Replay other episodes.")
