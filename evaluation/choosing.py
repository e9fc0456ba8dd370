"""The gain from playing a task several times and keeping the attempt with the highest last score."""

import re
from collections.abc import Mapping
from itertools import combinations
from math import comb

import numpy as np
import polars as pl

from ..episodes.logs.log import Log
from ..episodes.read import read_texts
from ..episodes.reply import CONF, END_CONF, parse_reply
from .benefit import OURS, Benefit
from .resampling import Bools, Draws, Floats, Ints
from .runs import Run
from .stopping import last_rows, logprob_scores
from .verdict import MIN_OUTCOMES

MAX_ATTEMPTS = 16
MAX_SUBSETS = 70  # With this, every subset of 8 attempts is tried.
# The vote reads the attempts' text again, so a larger file is judged on a random sample of its tasks.
MAX_EPISODES = 20_000
MAX_BYTES = 2**28
_CONFIDENCE = re.compile(f"{CONF}[^<]*(?:{END_CONF})?")


def choosing(run: Run, score: str, columns: Mapping[str, str] | None) -> Benefit | None:
    """Success against the number of attempts chosen among, or None if too few tasks have several."""
    log = run.log
    attempts = _attempts(log)
    if len(attempts) < MIN_OUTCOMES:
        return None
    tasks, most = attempts.shape
    success, ends = log.success[log.starts][attempts], last_rows(log)[attempts]
    draws = Draws.of_tasks(tasks, run.resamples, run.seed)
    subsets = [_subsets(most, count) for count in range(1, most + 1)]

    def line(merit: Floats | Bools | Ints, by_vote: bool = False) -> Floats:
        """[draws, counts]: the success of the attempt with the most merit, or with the most votes for it."""
        points = []
        for subset in subsets:
            among = _votes(merit[:, subset]) if by_vote else merit[:, subset]
            best = among == among.max(axis=2, keepdims=True)
            chance = (best & success[:, subset]).sum(axis=2) / best.sum(axis=2)  # Ties are broken at random.
            points.append(draws.mean(chance.mean(axis=1)))
        return np.stack(points, axis=1)

    lines = {OURS: line(_last_scores(log, score)[ends]), "random": line(np.zeros(success.shape))}
    out_of = f" of the {len(log.task_ids):,}" if tasks < len(log.task_ids) else ""
    note = (
        f"On {tasks:,}{out_of} tasks, with {most} attempts each. "
        "Every rule pays for the same whole attempts, and the score is each attempt's last. "
    )
    answers = _last_actions(log, ends, columns)
    if (_votes(answers) > 1).any():
        lines["vote"] = line(answers, by_vote=True)
        note += "The vote is on the last action."
    else:
        note += "There is no vote, since the file shows no two attempts that end in the same action."
    if (log.step[ends] != log.step[ends[:, :1]]).any():
        lines["shortest"] = line(-log.step[ends])
    if logprobs := [line(_mean_scores(log, name)[attempts]) for name in logprob_scores(log, besides=score)]:
        lines["logprob"] = max(logprobs, key=lambda each: each[0, -1])
    lines["best_possible"] = line(success)
    where = f", on {tasks:,}{out_of} tasks" if out_of else ""
    claim = f"The best-scoring of {most} attempts succeeds {{}} of the time{where}."
    return Benefit.of(score, tasks, range(1, most + 1), lines, most, claim, note)


def _attempts(log: Log) -> Ints:
    """Episodes as [tasks, attempts], with as many attempts as the middle task of those that have several."""
    task = log.task[log.starts]
    counts = np.bincount(task)
    if not (counts > 1).any():
        return np.empty((0, 0), dtype=np.intp)
    most = min(int(np.quantile(counts[counts > 1], 0.5, method="lower")), MAX_ATTEMPTS)
    random = np.random.default_rng(0)
    share_that_fits = MAX_BYTES / max(log.source.path.stat().st_size, 1)
    limit = min(MAX_EPISODES // most, max(int(share_that_fits * len(counts)), 100))
    chosen = np.sort(random.permutation(np.flatnonzero(counts >= most))[:limit])
    shuffled_within_tasks = np.lexsort((random.random(len(task)), task))
    return shuffled_within_tasks[(counts.cumsum() - counts)[chosen, None] + np.arange(most)]


def _subsets(attempts: int, count: int) -> Ints:
    """[subsets, count]: ways to take `count` of the attempts, in which each attempt is taken equally often."""
    if comb(attempts, count) <= MAX_SUBSETS:
        return np.array(list(combinations(range(attempts), count)))
    return (np.arange(attempts)[:, None] + np.arange(count)) % attempts


def _votes(answers: np.ndarray) -> Ints:
    """How many answers along the last axis equal each one. A missing answer, -1, gets no vote."""
    return (answers[..., None] == answers[..., None, :]).sum(axis=-1) * (answers >= 0)


def _last_scores(log: Log, score: str) -> Floats:
    """For each step, the latest score that its episode has given. With none, it ranks last."""
    steps = pl.DataFrame({"score": log.score(score), "episode": log.episode}).fill_nan(None)
    latest = pl.col("score").forward_fill().over("episode").fill_null(-np.inf)
    return steps.select(latest).to_series().to_numpy()


def _mean_scores(log: Log, score: str) -> Floats:
    """Each episode's mean score. A logprob speaks of one reply, so its last value alone would be a straw man."""
    scores = log.score(score)
    known = np.bincount(log.episode, ~np.isnan(scores))
    return np.where(known, np.bincount(log.episode, np.nan_to_num(scores)) / np.maximum(known, 1), -np.inf)


def _last_actions(log: Log, ends: Ints, columns: Mapping[str, str] | None) -> Ints:
    """A number for each attempt's last action, which ignores case and spacing. It is -1 if there is none."""
    lines = log.rows["line"].gather(ends.ravel()).to_list()
    texts = read_texts(log.source.path, set(lines), columns)
    numbers = {"": -1}

    def number(reply: str) -> int:
        action = parse_reply(reply).action or _CONFIDENCE.sub("", reply)
        return numbers.setdefault(" ".join(action.casefold().split()), len(numbers))

    return np.array([number(texts[line][-1][1]) for line in lines]).reshape(ends.shape)
