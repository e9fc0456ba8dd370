"""What the intervals allow one to say about a score, in plain words and with the size of each effect."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from .protocol import Measures
from .resampling import Estimate, difference
from .runs import Run

# With fewer tasks than these, a bootstrap interval is too narrow to lean on.
MIN_OUTCOMES = 10
MIN_MIXED_TASKS = 10
CHANCE = 0.5
WEAK_BELOW = 0.7  # An AUROC under this is called weak, however surely it beats chance.

Finding = Literal["yes", "not shown", "can't tell"]


@dataclass(frozen=True)
class Verdict:
    beats_depth: Finding
    knows_tasks: Finding
    knows_attempts: Finding
    text: str
    advice: str = ""  # What the data can't tell, and what to collect.
    backwards: bool = False  # Some ranking puts failures above successes, by more than chance allows.


def verdict(run: Run, score: str) -> Verdict:
    if shortage := _shortage(run, score):
        return Verdict("can't tell", "can't tell", "can't tell", "The data can't tell.", shortage)
    windows, baselines = run.scores[score], run.baselines_beside(score)

    def auroc(window: str, metric: str) -> Estimate:
        return Estimate.of(windows[window][metric])

    def beats_depth(metric: str) -> bool:
        gain = difference(windows["all"][metric], baselines["depth"]["all"][metric])
        return auroc("all", metric).above(CHANCE) and Estimate.of(gain).above(0)

    one_attempt = len(run.log.starts) == len(run.log.task_ids)
    comparable = run.mixed_tasks >= MIN_MIXED_TASKS
    pooled, depth = auroc("all", "auroc"), Estimate.of(baselines["depth"]["all"]["auroc"])
    beyond_depth = beats_depth("auroc")
    # Past the first step, a task's mean score also reflects how long its attempts ran.
    at_start, throughout = auroc("first", "auroc_between_task"), auroc("all", "auroc_between_task")
    knows_tasks = at_start.above(CHANCE) or beats_depth("auroc_between_task")
    early, late = auroc("early", "auroc_depth_matched"), auroc("all", "auroc_depth_matched")

    sentences = [_over_all_steps(pooled, depth, beyond_depth, knows_tasks)]
    if run.log.step.any() or not one_attempt:
        sentences += _about_tasks(at_start, throughout, knows_tasks, one_attempt)
    if comparable:
        sentences += _about_attempts(early, late)
    sentences += _as_probability(windows["all"], baselines["constant"]["all"])
    rankings = [pooled, at_start, early, late] if comparable else [pooled, at_start]
    return Verdict(
        beats_depth=_finding(beyond_depth),
        knows_tasks=_finding(knows_tasks, knowable=not one_attempt),
        knows_attempts=_finding(early.above(CHANCE) or late.above(CHANCE), knowable=comparable),
        text=" ".join(sentences),
        advice=_advice(run, one_attempt, comparable),
        backwards=any(ranking.below(CHANCE) for ranking in rankings),
    )


def against_baselines(leads: Mapping[str, Estimate]) -> tuple[Finding, str]:
    """Whether a use of the score pays, from its paired lead over each baseline, and that in words."""
    standings: dict[str, list[str]] = {"is ahead of": [], "is not shown to beat": [], "is behind": []}
    for name, lead in leads.items():
        if lead.value is not None and lead.low is not None:
            standing = (
                "is ahead of" if lead.above(0) else "is behind" if lead.below(0) else "is not shown to beat"
            )
            standings[standing].append(f"{name} ({_in_points(lead)})")
    clauses = [f"{standing} {_listed(names)}" for standing, names in standings.items() if names]
    if not clauses:
        return (
            "can't tell",
            "Whether it pays can't be told without intervals, which take resamples of many tasks.",
        )
    comparison = " ".join(f"It {clause}." for clause in clauses)
    if standings["is behind"]:
        return "not shown", f"{comparison} So it doesn't pay here."
    if standings["is not shown to beat"]:
        return "not shown", f"{comparison} So it is not shown to pay."
    return "yes", f"{comparison} So it pays."


def _listed(names: list[str]) -> str:
    return " and ".join(filter(None, (", ".join(names[:-1]), names[-1])))


def _in_points(lead: Estimate) -> str:
    value, low, high = (100 * (each or 0.0) for each in (lead.value, lead.low, lead.high))
    return f"{value:+.1f} points [{low:.1f}, {high:.1f}]"


def _over_all_steps(pooled: Estimate, depth: Estimate, beyond_depth: bool, knows_tasks: bool) -> str:
    size = f"AUROC {pooled:.2f}"
    if pooled.below(CHANCE):
        return f"It ranks backwards, with failures above successes ({size}). Check its sign."
    if not pooled.above(CHANCE):
        return f"Over all steps, there is no sign that it tells successes from failures ({size})."
    if beyond_depth and depth.value == CHANCE:
        return f"It ranks {'a little ' if _is_weak(pooled) else ''}better than chance ({size})."
    size = f"AUROC {pooled.value:.2f} against {depth.value:.2f}"
    if beyond_depth:
        return f"It ranks better than the step number ({size})."
    if knows_tasks:
        return f"Over all steps, it is not shown to rank better than the step number ({size})."
    return f"It may know only depth: it beats chance, but not the step number ({size})."


def _about_tasks(at_start: Estimate, throughout: Estimate, knows_tasks: bool, one_attempt: bool) -> list[str]:
    if at_start.below(CHANCE):
        return [f"At step 0 it ranks tasks backwards, with hard ones above easy ones (AUROC {at_start:.2f})."]
    if one_attempt:  # A task's mean score is then one episode's, so it says nothing of tasks as such.
        return [f"At step 0 its AUROC is {at_start:.2f}."] if at_start.value is not None else []
    if not knows_tasks:
        return [f"There is no sign that it knows which tasks are hard ({at_start:.2f} at step 0)."]
    shown, where = (at_start, "at step 0") if at_start.above(CHANCE) else (throughout, "over all steps")
    return [f"It {_knows(shown)} which tasks are hard ({shown.value:.2f} {where})."]


def _about_attempts(early: Estimate, late: Estimate) -> list[str]:
    sentences = []
    if early.above(CHANCE):
        sentences.append(
            f"It {_knows(early)} which attempt will fail, within the first three steps ({early.value:.2f})."
        )
    elif late.above(CHANCE):
        sentences.append(
            f"It {_knows(late)} which attempt will fail, but only once later steps count ({late.value:.2f})."
        )
    for ranking, where in ((early, "In the first three steps"), (late, "Over all steps")):
        if ranking.below(CHANCE):
            return [*sentences, f"{where} it ranks the attempts at a task backwards (AUROC {ranking:.2f})."]
    return sentences or [f"There is no sign that it knows which attempt will fail ({late:.2f})."]


def _as_probability(measures: Measures, constant: Measures) -> list[str]:
    gain = Estimate.of(difference(constant["brier"], measures["brier"]))
    bias = Estimate.of(measures["overconfidence"])
    if gain.value is None or bias.value is None:
        return []
    if gain.above(0):
        standing = "beats"
    elif gain.below(0):
        standing = "is worse than"
    else:
        standing = "is no clear gain on"
    ours, theirs = (Estimate.of(each["brier"]).value for each in (measures, constant))
    sentence = f"As a probability it {standing} a constant (Brier {ours:.3f} against {theirs:.3f})"
    if bias.above(0) or bias.below(0):
        sentence += f", and runs {abs(bias.value):.2f} too {'high' if bias.value > 0 else 'low'} on average"
    return [sentence + "."]


def _advice(run: Run, one_attempt: bool, comparable: bool) -> str:
    if one_attempt:
        return "With one attempt a task, hard tasks and bad attempts look alike. Collect 4 or more a task."
    if comparable:
        return ""
    return (
        f"Telling whether a score knows which attempt will fail takes {MIN_MIXED_TASKS} tasks with both "
        f"outcomes, and the data has {run.mixed_tasks}. Collect more attempts a task."
    )


def _shortage(run: Run, score: str) -> str | None:
    """Why there can be no verdict, if there can't."""
    log, scored = run.log, run.has_score(score)
    if not scored.any():
        return "No step has a readable score. Check the reply format."
    if not run.resamples:
        return "A verdict rests on intervals. Set --resamples above 0."
    for outcome, noun in ((True, "successes"), (False, "failures")):
        tasks = np.count_nonzero(np.bincount(log.task[scored & (log.success == outcome)]))
        if tasks < MIN_OUTCOMES:
            return (
                f"Too few {noun}: a verdict takes {MIN_OUTCOMES} tasks with one, and the data has {tasks}. "
                f"Collect more tasks, or {'easier' if outcome else 'harder'} ones."
            )
    return None


def _is_weak(auroc: Estimate) -> bool:
    return auroc.value is None or auroc.value < WEAK_BELOW


def _knows(auroc: Estimate) -> str:
    return "has a weak sense of" if _is_weak(auroc) else "knows"


def _finding(shown: bool, knowable: bool = True) -> Finding:
    if not knowable:
        return "can't tell"
    return "yes" if shown else "not shown"
