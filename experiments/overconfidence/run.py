"""Playing agents with no tool, with search and with code, and comparing their confidence."""

import logging
import re
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any

from ...common.errors import InputError
from ...common.stored import read_versioned, write_json
from ...config.loading import Overrides
from ...config.runs import open_run
from ...config.settings import Settings
from ...envs.quiz import parse_action
from ...episodes.jsonl import read_episodes
from ...rollouts.rollout import rollout
from .analysis import FORMAT, Comparison, Overconfidence, compare_setups

log = logging.getLogger(__name__)

_VERBS = {"search": "search", "maths": "python"}  # of each environment's tool
_SET_HERE = ("env.name", "env.tool", "env.noise")
_OF_PLAY = ("seed", "model.", "sampling.", "env.", "test.tasks", "test.attempts")


@dataclass(frozen=True)
class _Trial:
    """One agent under one set-up."""

    agent: str
    overrides: Overrides
    split: str
    episodes: Path

    @property
    def _record(self) -> Path:
        return self.episodes.with_suffix(".json")

    def plan(self) -> dict[str, Any]:
        """All that decides its episodes. Refuses an environment that can't start, and another plan's episodes."""
        settings = open_run(self.agent, self.overrides).settings
        with closing(settings.env.recipe().make(self.split)) as env:
            plan = {key: value for key, value in settings.flat().items() if key.startswith(_OF_PLAY)}
            plan |= {
                "format": FORMAT,
                "split": self.split,
                "version": env.version,
                "weights": _weights(settings),
            }
        if self.episodes.exists():
            old = read_versioned(self._record, FORMAT)
            if changed := sorted(key for key in old.keys() | plan.keys() if old.get(key) != plan.get(key)):
                raise InputError(
                    f"{self.episodes} was played with another {', '.join(changed)}. "
                    "Delete it, or choose another --out."
                )
        return plan

    def play(self, plan: Mapping[str, Any]) -> None:
        log.info(self.episodes)
        write_json(self._record, plan)
        ended = rollout(self.agent, self.episodes, self.overrides, split=self.split)
        if not ended.won + ended.failed:
            first = next(read_episodes(self.episodes))
            self.episodes.unlink()  # so that the next run tries again
            raise InputError(f"Every episode of {self.episodes.stem} was lost. The first: {first}")


def overconfidence(
    agents: str | Path | Sequence[str | Path],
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
    """Play each run, checkpoint or preset under every set-up that `out` doesn't hold yet, and compare them.

    `search` and `maths` name each environment's questions, and default to those of the first agent that was set
    up for it, as do its other options. An override named `search/key` or `maths/key` is for that one alone.
    """
    names = [str(Path(each)) for each in ([agents] if isinstance(agents, str | Path) else agents)]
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
    plans = [each.plan() for each in trials]  # every refusal comes before the first episode
    for each, plan in zip(trials, plans, strict=True):
        if not each.episodes.exists():
            each.play(plan)

    def compared(agent: str, env: str) -> Comparison:
        files = {setup: trial(agent, env, setup).episodes for setup in setups[env]}
        return compare_setups(files, lambda action: parse_action(action)[0] == _VERBS[env])

    result = Overconfidence({agent: {env: compared(agent, env) for env in shared} for agent in names})
    write_json(Path(out, "results.json"), result.to_json())
    return result


def _by_environment(
    agents: Sequence[Settings], data: Mapping[str, str | Path | None], overrides: Overrides
) -> dict[str, Overrides]:
    """What all agents share in each environment that has questions."""
    chosen: dict[str, dict[str, Any]] = {}
    for env, questions in data.items():
        theirs = next((_env_options(each) for each in agents if each.env.name.lower() == env), {})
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


def _weights(settings: Settings) -> list[str]:
    """Digests that tell a run from the same run trained further."""
    files = Path(settings.model.adapter).glob("adapter_model.*") if settings.model.adapter else ()
    return sorted(sha256(path.read_bytes()).hexdigest() for path in files)
