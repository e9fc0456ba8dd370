"""What the intervals allow one to say about a score, in plain words."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from .protocol import Measures
from .resampling import Estimate, difference
from .runs import Run

# Below these, a resampled interval is too narrow to lean on.
MIN_OUTCOMES = 10
MIN_MIXED_TASKS = 10

Finding = Literal["yes", "not shown", "can't tell"]


@dataclass(frozen=True)
class Verdict:
    beats_depth: Finding
    knows_tasks: Finding
    knows_attempts: Finding
    text: str
    advice: str = ""  # what the data can't tell, and what to collect


def verdict(run: Run, score: str) -> Verdict:
    if shortage := _shortage(run, score):
        return Verdict("can't tell", "can't tell", "can't tell", "The data can't tell.", shortage)
    windows, baselines = run.scores[score], run.baselines_beside(score)

    def beats_chance(window: str, metric: str) -> bool:
        return Estimate.of(windows[window][metric]).above(0.5)

    def beats_depth(metric: str) -> bool:
        gain = difference(windows["all"][metric], baselines["depth"]["all"][metric])
        return beats_chance("all", metric) and Estimate.of(gain).above(0)

    # Past the first step a task's mean score also reflects how long its attempts ran.
    tasks = beats_chance("first", "auroc_between_task") or beats_depth("auroc_between_task")
    comparable = run.mixed_tasks >= MIN_MIXED_TASKS
    early, late = (comparable and beats_chance(window, "auroc_depth_matched") for window in ("early", "all"))
    one_attempt = len(run.log.starts) == len(run.log.task_ids)
    beyond_depth = beats_depth("auroc")

    if one_attempt and (tasks or beyond_depth):
        sentences = ["It ranks better than chance and depth."]
    elif tasks:
        sentences = ["It knows which tasks are hard."]
        if not beyond_depth:
            sentences.append("Over all steps, though, it is not shown to rank better than the step number.")
    elif beyond_depth or early or late:
        sentences = ["It ranks steps better than the step number does."] * beyond_depth
        sentences.append("There is no sign that it knows which tasks are hard.")
    elif beats_chance("all", "auroc"):
        sentences = ["It may know only depth: it beats chance, but not the step number."]
    elif Estimate.of(windows["all"]["auroc"]).below(0.5):
        sentences = ["It ranks failures above successes. Check its sign."]
    else:
        sentences = ["There is no sign that it tells successes from failures."]

    advice = ""
    if one_attempt:
        advice = "With one attempt a task, hard tasks and bad attempts look alike. Collect 4 or more a task."
    elif not comparable:
        advice = (
            f"Telling whether a score knows which attempt will fail takes {MIN_MIXED_TASKS} tasks with both "
            f"outcomes, and the data has {run.mixed_tasks}. Collect more attempts a task."
        )
    elif early:
        sentences.append("It knows which attempt at a task will fail, within the first three steps.")
    elif late:
        sentences.append("It knows which attempt at a task will fail, but only once later steps count.")
    else:
        sentences.append("There is no sign that it knows which attempt at a task will fail.")

    sentences += _as_probability(windows["all"], baselines["constant"]["all"])
    return Verdict(
        beats_depth=_finding(beyond_depth),
        knows_tasks=_finding(tasks, not one_attempt),
        knows_attempts=_finding(early or late, comparable),
        text=" ".join(sentences),
        advice=advice,
    )


def _shortage(run: Run, score: str) -> str | None:
    log = run.log
    scored = ~np.isnan(log.score(score))
    if not scored.any():
        return "No step has a readable score. Check the reply format."
    for outcome, noun in ((True, "successes"), (False, "failures")):
        tasks = np.count_nonzero(np.bincount(log.task[scored & (log.success == outcome)]))
        if tasks < MIN_OUTCOMES:
            return (
                f"Too few {noun}: a verdict takes {MIN_OUTCOMES} tasks with one, and the data has {tasks}. "
                f"Collect more tasks, or {'easier' if outcome else 'harder'} ones."
            )
    return None


def _as_probability(measures: Measures, constant: Measures) -> list[str]:
    gain = Estimate.of(difference(constant["brier"], measures["brier"]))
    bias = Estimate.of(measures["overconfidence"])
    if gain.value is None or bias.value is None:
        return []
    standing = "beats" if gain.above(0) else "is worse than" if gain.below(0) else "is no clear gain on"
    sentence = f"As a probability it {standing} a constant"
    if bias.above(0) or bias.below(0):
        sentence += f", and runs {abs(bias.value):.2f} too {'high' if bias.value > 0 else 'low'} on average"
    return [sentence + "."]


def _finding(shown: bool, knowable: bool = True) -> Finding:
    return "can't tell" if not knowable else "yes" if shown else "not shown"
