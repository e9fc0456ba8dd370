"""Playing a split's tasks and recording the episodes, with a gate and signals if they are wanted."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from ..common.errors import InputError
from ..common.progress import progress
from ..config.loading import Overrides
from ..config.runs import open_run
from ..config.settings import Settings
from ..episodes.jsonl import read_episodes
from ..episodes.turns import Attempt
from ..gate.gate import Gate
from ..policy.exchange import Answerer
from ..policy.policy import Policy
from ..policy.recorder import check_kinds
from .escalation import ActionFunction, HistoryRunner
from .gated import GatedRunner, Handoff
from .play import Result, play
from .player import Uses, as_gate
from .recording import Rollout, check_recordable, record
from .scorer import Scorer
from .session import Session, Tasks, open_session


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
    escalate: str | Path | ActionFunction | None = None,
    escalate_model: str | None = None,
    best_of: int = 1,
    choose: str = "stated",
    estimators: Sequence[str | Path] = (),
    signals: Sequence[str] = (),
    layers: Sequence[int] = (),
    replay: str | Path | None = None,
    server: str | None = None,
) -> Rollout:
    """Play tasks, write the episodes to `out`, and return how they ended.

    Args:
        source: A run, a checkpoint, or a preset, TOML file or settings for an untrained model.
        out: The episode file, ending in `.jsonl`. Only an earlier, unchanged rollout is replaced.
        overrides: Settings to change, by their dotted names.
        split: `train`, `validation` or `test`.
        tasks: Play the split's first so many. By default, `test.tasks`.
        attempts: Episodes for each task. By default, `test.attempts`.
        gate: A gate or its file. It stops an episode before a doubtful action runs.
        retries: How many times an episode that the gate stopped is played anew.
        handoff: Called with the task's id and the steps when the gate refuses. It gives the action to run, or None.
        escalate: The agent that takes an episode over when the gate refuses: a run, a server's URL, a function
            or its `module:name`.
        escalate_model: The model's name on that server, if it has several.
        best_of: Write this many candidates at each step, and take one of them.
        choose: The score that picks the candidate, or "vote" for the commonest action.
        estimators: Files or folders that `baselines` saved. Each adds its score to every step.
        signals: The kinds of signal to record, in a folder beside `out`.
        layers: The layers whose hidden states are recorded, counted from 0.
        replay: A file of episodes to read again, in place of playing new ones.
        server: The URL of an OpenAI-compatible endpoint, which plays in place of the local model.
    """
    counts = {"test.tasks": tasks, "test.attempts": attempts}
    run = open_run(source, {**(overrides or {}), **{k: n for k, n in counts.items() if n is not None}})
    out, test = Path(out), run.settings.test
    gate = as_gate(gate)
    uses = Uses(gate, best_of, choose, escalate, escalate_model)
    check_kinds(signals)
    if retries < 0 or (not gate and (retries or handoff)):
        raise InputError(
            "Retries and handoffs follow a gate's refusal. Give --gate, and 0 or more --retries."
        )
    if escalate and (retries or handoff or server):
        raise InputError(
            "--escalate plays a refused episode to its end, from a local model. "
            "Leave out --retries, --handoff and --server."
        )
    if replay and (gate or server or best_of > 1):
        raise InputError(
            "--replay reads episodes again with our own model, and chooses nothing. "
            "To try a gate on them, use foresay gate apply."
        )
    if replay and Path(replay).resolve() == out.resolve():
        raise InputError(f"{out} is the file that is replayed. Choose another --out.")
    if server and (estimators or set(signals) - {"logprobs"}):
        raise InputError(
            "A server shows nothing but logprobs. Leave out --estimator and the other --signals."
        )
    check_recordable(out)

    with open_session(run, split) as session:
        model = session.connect(server, logprobs=bool(signals)) if server else session.load_policy()
        scorer = Scorer.over(model, estimators, signals, layers)
        policy = uses.apply(scorer, model if isinstance(model, Policy) else None)
        if replay:
            results = session.replay(policy, Path(replay), "replay")
            _check_unseen(scorer, Path(replay))
        else:
            chosen = session.choose_tasks(test.tasks, scorer.unseen(session.split.task_ids))
            if gate:
                gate.check_unseen(task_id for task_id, _ in chosen)
            if gate and not escalate:
                results = _play_gated(session, policy, chosen, gate, retries, handoff)
            else:
                results = session.play(policy, chosen, test.attempts, "rollout", HistoryRunner)
        recorded = record(results, out, scorer.kinds, with_signals=bool(signals))
    return replace(recorded, promise=gate.promise(retries) if gate else "")


def _play_gated(
    session: Session, policy: Answerer, tasks: Tasks, gate: Gate, retries: int, handoff: Handoff | None
) -> Iterator[Result]:
    session.prepare(tasks)
    split, attempts, seeds = session.split, session.settings.test.attempts, dict(tasks)
    due = [(task_id, attempt) for task_id in seeds for attempt in range(attempts)]
    for retry in range(retries + 1):
        runners = (GatedRunner(split, task, attempt, seeds[task], gate, handoff) for task, attempt in due)
        results = play(policy, session.envs, split, runners, attempts)
        stopped = []
        for result in progress(results, f"retry {retry}" if retry else "rollout", len(due)):
            if isinstance(result, Attempt) and result.episode.withheld and not result.episode.success:
                stopped.append((result.episode.task_id, result.episode.attempt + attempts))
            yield result
        due = stopped


def _check_unseen(policy: Scorer, path: Path) -> None:
    task_ids = list({episode.task_id for episode in read_episodes(path)})
    if seen := len(task_ids) - len(policy.unseen(task_ids)):
        raise InputError(f"{path}: the estimators were fitted on {seen} of its tasks. Replay other episodes.")
