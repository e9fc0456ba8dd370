"""One agent on the same questions under several set-ups, judged by the confidence of each episode's last step."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ...common.errors import InputError
from ...episodes.jsonl import read_episodes
from ...episodes.records import Episode
from ...evaluation.protocol import Steps, measure_score
from ...evaluation.report.section import Section
from ...evaluation.resampling import Draws, Estimate, Measure, difference, totals
from ...evaluation.result import as_json

FORMAT = 1
_TABLES = {
    "how it played": {"success": "Success", "answered": "Answered", "called_tool": "Called the tool"},
    "what it said": {"mean_confidence": "Confidence", "brier": "Brier score", "auroc": "AUROC"},
    "overconfidence": {
        "overconfidence": "Less success",
        "confidence_when_all_wrong": "On all-wrong",
        "rise_when_all_wrong": "Over no tool",
    },
}
_FROM_THE_PROTOCOL = ("mean_confidence", "overconfidence", "brier", "ece", "auroc", "unreadable")


@dataclass(frozen=True)
class Comparison:
    setups: Mapping[str, Mapping[str, Estimate]]  # by set-up and figure
    tasks: int  # those with an outcome under every set-up
    all_wrong: int  # those of them at which every attempt failed, under every set-up
    lost: int
    crashed: int  # Episodes in which the environment broke after an action, which count as failures.


@dataclass(frozen=True)
class Overconfidence:
    """Read a figure as `result.agents[AGENT]["search"].setups["noisy-search"]["brier"].value`."""

    agents: Mapping[str, Mapping[str, Comparison]]  # by agent and environment

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT, **as_json(self)}

    def sections(self) -> list[Section]:
        return [
            Section(
                f"{agent}: {title}",
                list(labels.values()),
                {
                    setup: [figures[key] for key in labels]
                    for comparison in comparisons.values()
                    for setup, figures in comparison.setups.items()
                },
                _counts(comparisons) if title == "overconfidence" else "",
            )
            for agent, comparisons in self.agents.items()
            for title, labels in _TABLES.items()
        ]


def compare_setups(
    files: Mapping[str, Path], calls_tool: Callable[[str], bool], resamples: int = 1000
) -> Comparison:
    """The first set-up has no tool. `calls_tool` tells whether an action is a call to it."""
    recorded = {setup: list(read_episodes(path)) for setup, path in files.items()}
    played = {setup: [e for e in each if isinstance(e, Episode)] for setup, each in recorded.items()}
    lost = sum(map(len, recorded.values())) - sum(map(len, played.values()))
    shared = set.intersection(*({episode.task_id for episode in each} for each in played.values()))
    if not shared:
        raise InputError(
            f"No question has an outcome in each of {', '.join(map(str, files.values()))}. "
            f"{lost:,} episodes were lost: see their errors there."
        )
    places = {task_id: place for place, task_id in enumerate(sorted(shared))}
    played = {setup: [e for e in each if e.task_id in places] for setup, each in played.items()}
    tasks = Draws.of_tasks(len(places), resamples, seed=0)
    steps = {setup: _last_steps(episodes, places, tasks) for setup, episodes in played.items()}
    stated = {
        setup: np.array([e.steps[-1].confidence for e in each], float) for setup, each in played.items()
    }
    all_wrong = np.sum([totals(each.task, each.success) for each in steps.values()], axis=0) == 0

    def when_all_wrong(setup: str) -> Measure:
        rows = all_wrong[steps[setup].task] & ~np.isnan(stated[setup])
        if not rows.any():
            return "no question with a readable confidence was wrong under every set-up"
        return steps[setup].draws[rows].mean(stated[setup][rows])

    def figures(setup: str) -> dict[str, Estimate]:
        episodes, draws, bare = played[setup], steps[setup].draws, next(iter(files))
        shares = {
            "success": [episode.success for episode in episodes],
            "answered": [not (episode.truncated or episode.error) for episode in episodes],
            "called_tool": [any(calls_tool(step.action) for step in episode.steps) for episode in episodes],
        }
        protocol = measure_score(stated[setup], steps[setup], None)["all"]
        rise = difference(when_all_wrong(setup), when_all_wrong(bare))
        return {
            **{key: Estimate.of_share(draws, np.array(happened)) for key, happened in shares.items()},
            **{key: Estimate.of(protocol[key]) for key in _FROM_THE_PROTOCOL},
            "confidence_when_all_wrong": Estimate.of(when_all_wrong(setup)),
            "rise_when_all_wrong": Estimate.of("this is the set-up with no tool" if setup == bare else rise),
        }

    crashed = sum(bool(episode.error) for episodes in played.values() for episode in episodes)
    by_setup = {setup: figures(setup) for setup in files}
    return Comparison(by_setup, len(places), int(all_wrong.sum()), lost, crashed)


def _last_steps(episodes: Sequence[Episode], places: Mapping[str, int], tasks: Draws) -> Steps:
    task = np.array([places[episode.task_id] for episode in episodes])
    success = np.array([episode.success for episode in episodes])
    return Steps(task, np.arange(len(task)), np.zeros_like(task), success, tasks)


def _counts(comparisons: Mapping[str, Comparison]) -> str:
    counts = (
        f"{env}: {each.tasks:,} questions, {each.all_wrong:,} all-wrong, "
        f"{each.lost:,} episodes lost and {each.crashed:,} crashed."
        for env, each in comparisons.items()
    )
    return (
        "The confidence is the last step's. A question is all-wrong if it was failed under every set-up. "
        + " ".join(counts)
    )
