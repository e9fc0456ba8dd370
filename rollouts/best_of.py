"""Writing several candidate replies at each step, and choosing one of them."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import inf

from ..common.errors import InputError, did_you_mean
from ..episodes.records import Provenance, Step
from ..policy.exchange import Answer, NoAnswer, Request
from .scorer import Scorer, score_of

VOTE = "vote"


class BestOf:
    """A policy that takes the best of `count` candidates: the greedy reply, and sampled ones.

    They are written in one batch from the same context, so the model reads that once. The episode goes on
    from the chosen one, and the KV cache of the others is freed.

    Args:
        policy: What writes the candidates.
        count: How many there are at each step.
        choose: The score whose highest value wins, such as "stated", or "vote" for the commonest action.
    """

    def __init__(self, policy: Scorer, count: int, choose: str = "stated") -> None:
        choices = [VOTE, *(name for name, kind in policy.kinds.items() if kind.predicts != "field")]
        if choose not in choices:
            raise InputError(f"--choose: there is no score {choose!r}. {did_you_mean(choose, choices)}")
        if policy.provenance().sampling.get("temperature") == 0:
            raise InputError(
                "At a temperature of 0, the candidates of --best-of would all be alike. Raise it."
            )
        self._policy, self._count, self._choose = policy, count, choose

    def provenance(self, env: str = "", split: str = "") -> Provenance:
        """Choosing changes both the outcomes and the numbers, so a gate is bound to it."""
        own = self._policy.provenance(env, split)
        return replace(own, sampling={**own.sampling, "best_of": self._count, "choose": self._choose})

    def answer(self, requests: Sequence[Request]) -> Iterator[tuple[int, Answer | NoAnswer]]:
        groups = [candidate_requests(request, self._count) for request in requests]
        places = [(index, place) for index, group in enumerate(groups) for place in range(len(group))]
        written: dict[int, dict[int, Answer | NoAnswer]] = defaultdict(dict)
        for row, answer in self._policy.answer([request for group in groups for request in group]):
            index, place = places[row]
            written[index][place] = answer
            if len(written[index]) == len(groups[index]):
                candidates = [each for _, each in sorted(written.pop(index).items())]
                yield index, self._best(candidates)

    def _best(self, candidates: Sequence[Answer | NoAnswer]) -> Answer | NoAnswer:
        answers = []
        for candidate in candidates:
            if isinstance(candidate, NoAnswer):
                return candidate  # The best of fewer would be another policy.
            answers.append(candidate)
        return answers[choose_candidate([answer.step for answer in answers], self._choose)]


def candidate_requests(request: Request, count: int) -> list[Request]:
    """The greedy candidate first, then sampled ones. A request that gives its action has only that one."""
    if request.action is not None:
        return [request]
    first, *others = request.rng.spawn(count)
    return [replace(request, rng=first, greedy=True), *(replace(request, rng=rng) for rng in others)]


def choose_candidate(candidates: Sequence[Step], choose: str) -> int:
    """The place of the best candidate. A tie goes to the earliest, and one with no action comes last."""
    votes = Counter(step.action for step in candidates)

    def merit(place: int) -> tuple[bool, float]:
        step = candidates[place]
        value = votes[step.action] if choose == VOTE else score_of(step, choose)
        return bool(step.action), -inf if value is None else value

    return max(range(len(candidates)), key=merit)
