"""Playing agents with no tool, with search and with code, and comparing their confidence."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...common.errors import InputError
from ...common.outputs import check_output, writing_output
from ...common.stored import write_json
from ...config.loading import Overrides
from ...config.runs import open_run
from ...config.settings import Settings
from ...envs.quiz import parse_action
from ...policy.loading import weights_digest
from ...rollouts.recording import Plan, agent_digest
from ...rollouts.rollout import rollout
from ...rollouts.session import open_session
from .analysis import Comparison, Overconfidence, compare_setups

log = logging.getLogger(__name__)

_VERBS = {"search": "search", "maths": "python"}  # of each environment's tool
_SET_HERE = ("env.name", "env.tool", "env.noise")
_OF_PLAY = ("seed", "model.", "sampling.", "env.", "test.tasks", "test.attempts")
_RESULTS = "file of results"


@dataclass(frozen=True)
class _Trial:
    """One agent under one set-up."""

    agent: str
    overrides: Overrides
    split: str
    episodes: Path

    def plan(self) -> Plan:
        """All that decides its episodes. An environment that can't start is refused."""
        run = open_run(self.agent, self.overrides)
        with open_session(run, self.split) as session:
            version = session.split.version
        model = run.settings.model
        settings = {key: value for key, value in run.settings.flat().items() if key.startswith(_OF_PLAY)}
        # Content identifies weights: a path stays the same when its run is trained further.
        del settings["model.name"], settings["model.adapter"]
        weights = [weights_digest(model.name), agent_digest(Path(model.adapter)) if model.adapter else None]
        return Plan(self.episodes, settings | {"split": self.split, "version": version, "weights": weights})

    def play(self, plan: Plan) -> None:
        log.info(self.episodes)
        plan.save()
        ended = rollout(self.agent, self.episodes, self.overrides, split=self.split)
        if not ended.won + ended.failed:
            self.episodes.unlink()  # The next run then tries again.
            raise InputError(
                f"Every episode of {self.episodes.stem} was lost. The first: {ended.first_error}"
            )


def overconfidence(
    sources: str | Path | Sequence[str | Path],
    out: str | Path,
    overrides: Overrides | None = None,
    *,
    search: str | Path | None = None,
    maths: str | Path | None = None,
    noise: float = 0.5,
    split: str = "test",
    tasks: int = 500,
    attempts: int = 1,
) -> Overconfidence:
    """Play agents with no tool, with search, with noisy search and with code, and compare their confidence.

    Args:
        sources: One or more runs, checkpoints or presets.
        out: The folder for the episodes and `results.json`. Set-ups that it already holds are not played again.
        overrides: Settings to change. One named `search/key` or `maths/key` is for that environment alone.
        search: The questions to answer by search. By default, these and the environment's other options are
            those of the first agent that was set up for it.
        maths: The questions to answer with code, with the same default.
        noise: The chance that noisy search replaces a result.
        split: `train`, `validation` or `test`.
        tasks: Ask at most so many questions of each kind.
        attempts: Episodes for each question, under each set-up.
    """
    names = [str(Path(each)) for each in ([sources] if isinstance(sources, str | Path) else sources)]
    folders = {name: Path(out, re.sub(r"[^\w.]+", "-", name).strip("-.") or "agent") for name in names}
    if not names or len(set(folders.values())) < len(names):
        raise InputError(
            "Name one agent or more, each once, with names that differ in more than punctuation."
        )
    settings = {name: open_run(name).settings for name in names}
    shared = _by_environment(list(settings.values()), {"search": search, "maths": maths}, overrides or {})
    setups = {
        "search": {
            "no-search": {"env.tool": False, "env.noise": 0},
            "search": {"env.tool": True, "env.noise": 0},
            "noisy-search": {"env.tool": True, "env.noise": noise},
        },
        "maths": {"no-code": {"env.tool": False}, "code": {"env.tool": True}},
    }

    def trial(agent: str, env: str, setup: str) -> _Trial:
        cleared = dict.fromkeys(_env_options(settings[agent]))
        counts = {"test.tasks": tasks, "test.attempts": attempts}
        changes = {**cleared, **counts, **shared[env], **setups[env][setup]}
        return _Trial(agent, changes, split, folders[agent] / f"{setup}.jsonl")

    trials = [trial(agent, env, setup) for agent in names for env in shared for setup in setups[env]]
    # Every refusal comes before the first episode.
    results = Path(out, "results.json")
    check_output(results, _RESULTS)
    due = [(each, plan) for each in trials if not (plan := each.plan()).is_played()]
    for each, plan in due:
        each.play(plan)

    def compared(agent: str, env: str) -> Comparison:
        files = {setup: trial(agent, env, setup).episodes for setup in setups[env]}
        return compare_setups(files, lambda action: parse_action(action)[0] == _VERBS[env])

    result = Overconfidence({agent: {env: compared(agent, env) for env in shared} for agent in names})
    with writing_output(results, _RESULTS) as draft:
        write_json(draft, result.to_json())
    return result


def _by_environment(
    agents: Sequence[Settings], data: Mapping[str, str | Path | None], overrides: Overrides
) -> dict[str, Overrides]:
    """What all agents share in each environment that has questions."""
    chosen: dict[str, dict[str, Any]] = {}
    for env, questions in data.items():
        set_up_for_it = [each for each in agents if each.env.name.lower() == env]
        theirs = _env_options(set_up_for_it[0]) if set_up_for_it else {}
        chosen[env] = theirs | {"env.name": env} | ({"env.data": str(questions)} if questions else {})
    for name, value in overrides.items():
        env, _, key = name.rpartition("/")
        if key in _SET_HERE or (env and env not in chosen):
            raise InputError(
                f"{name} can't be set: the set-ups decide {', '.join(_SET_HERE)} (see --noise), "
                "and only search/ or maths/ may come before a setting."
            )
        for each in [env] if env else chosen:
            chosen[each][key] = value
    if not any(each.get("env.data") for each in chosen.values()):
        raise InputError("There are no questions to ask. Give --search QUESTIONS, --maths QUESTIONS or both.")
    return {env: each for env, each in chosen.items() if each.get("env.data")}


def _env_options(settings: Settings) -> dict[str, Any]:
    return {key: value for key, value in settings.flat().items() if key.startswith("env.")}
