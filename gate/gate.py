"""A threshold on a score, with the record of what it was fitted for."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from math import inf
from pathlib import Path
from typing import Annotated, Self

from pydantic import BeforeValidator, ConfigDict, TypeAdapter, ValidationError

from ..common.errors import InputError
from ..common.json_files import parse_json
from ..common.outputs import writing_output
from ..common.sources import AnyPath, read_text
from ..common.stored import check_format
from ..episodes.jsonl import describe
from ..episodes.provenance import BOUND_TO, Mismatch, identity, mismatches
from ..episodes.records import Event, Provenance
from ..evaluation.resampling import Estimate
from ..evaluation.stopping import Schedule, Unit
from ..evaluation.windows import WINDOWS, Window

FORMAT = 2  # Only a gate that stops early needs it. The rest are still written as format 1.

Threshold = float | Schedule | None


def _one_or_many(threshold: object) -> object:
    """Check the one form that the file has, so that an error doesn't speak of the other."""
    form = Schedule if isinstance(threshold, list) else float | None
    return TypeAdapter(form, config=ConfigDict(allow_inf_nan=False)).validate_python(threshold)


def _check_shares(**shares: float) -> None:
    for name, value in shares.items():
        if not 0 < value < 1:
            raise InputError(f"{name} is {value}. It must lie between 0 and 1, such as 0.1 for 10%.")


@dataclass(frozen=True)
class Guarantee:
    """With probability 1 - delta, at most `max_risk` of the episodes let through fail."""

    max_risk: float
    delta: float = 0.1

    def __post_init__(self) -> None:
        _check_shares(max_risk=self.max_risk, delta=self.delta)


@dataclass(frozen=True)
class EarlyStop:
    """With probability 1 - delta, at least `keep_successes` of the successes are not stopped.

    The other fields are its baselines, which were certified for the same promise on the same tasks.
    """

    keep_successes: float
    delta: float = 0.1
    unit: Unit = "tokens"  # What the savings were counted in when it was fitted.
    step_limit: int | None = None  # None if no limit was certified.
    logprob_score: str | None = None  # None if the fitting file had no logprob.
    logprob_threshold: Schedule = (None,)

    def __post_init__(self) -> None:
        _check_shares(keep_successes=self.keep_successes, delta=self.delta)


@dataclass(frozen=True)
class Shortfall:
    """What it would take, when the promise that was asked for can't be certified."""

    certifiable: float | None  # The nearest risk, or share of successes kept, that these tasks do certify.
    tasks_needed: int | None  # About how many tasks the first promise takes. None if more are no help.


@dataclass(frozen=True)
class Costs:
    error: float  # The cost of an episode that is let through and fails
    handoff: float  # The cost of an episode that is withheld
    step: float = 0.0  # The cost of each action run in an episode of either kind

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if not 0 <= value < inf:
                raise InputError(f"The {name} cost is {value}. It must be a finite number, 0 or more.")

    @classmethod
    def given(cls, error: float | None, handoff: float | None, step: float | None) -> Self | None:
        if error is None and handoff is None and step is None:
            return None
        if error is None or handoff is None:
            raise InputError("Costs are weighed against each other: give --error-cost and --handoff-cost.")
        return cls(error, handoff, step or 0.0)


@dataclass(frozen=True)
class Gate:
    """Call `passes` before each action, and stop or hand off the first time that it says no."""

    # A score at or above it passes. It is None if nothing can, and a schedule in a gate that stops early.
    threshold: Annotated[Threshold, BeforeValidator(_one_or_many)]
    score: str = "stated"
    predicts: Event = "episode"
    window: Window = "all"
    guarantee: Guarantee | None = None
    costs: Costs | None = None
    provenance: Provenance | None = None
    validation: dict[str, Estimate] = field(default_factory=dict)  # How it did on its fitting tasks.
    tasks: tuple[str, ...] = field(default=(), repr=False)  # The ids of those tasks.
    lost: int = 0  # Fitting episodes with no outcome, which the guarantee counts as passed and failed.
    notes: tuple[str, ...] = ()  # What the reader of the fitting file had to assume.
    early_stop: EarlyStop | None = None
    shortfall: Shortfall | None = None

    def __post_init__(self) -> None:
        schedules = (self.threshold, self.early_stop and self.early_stop.logprob_threshold)
        if any(isinstance(each, tuple) and not each for each in schedules):
            raise InputError("A list of thresholds is empty. Give one for each step.")
        if self.early_stop and not isinstance(self.threshold, tuple):
            raise InputError("A gate that stops early has a list of thresholds, with one for each step.")

    @property
    def stops_nothing(self) -> bool:
        return isinstance(self.threshold, tuple) and all(each is None for each in self.threshold)

    @property
    def counts_lost_as(self) -> str:
        """How the gate treats episodes with no outcome, as a clause."""
        if self.early_stop:
            return "The promise counts them as successes that were stopped"
        return (
            "The guarantee counts them as passed and failed" if self.guarantee else "The costs leave them out"
        )

    def passes(self, value: float | None, step: int = 0) -> bool:
        """Whether the action at `step`, counted from 0, may run.

        Inside the window, a `value` of None withholds. A gate that stops early lets it go on instead, since
        what that gate guards against is stopping a success.
        """
        if self.score == "stated" and value is not None and (value < 0 or value > 1):
            raise InputError(f"The confidence {value} is not between 0 and 1. Write 85% as 0.85.")
        if self.threshold is None:
            return False
        if isinstance(self.threshold, tuple):
            threshold = self.threshold[min(step, len(self.threshold) - 1)]
            return threshold is None or value is None or not value < threshold
        return step >= WINDOWS[self.window] or (value is not None and bool(value >= self.threshold))

    def check(
        self, provenance: Provenance | None, score: str | None = None, predicts: Event | None = None
    ) -> list[str]:
        """Refuse another agent, score or event.

        Returns the parts of the provenance that one side doesn't record, and that can't be checked.
        """
        differing = mismatches(self.provenance, provenance)
        if score and score != self.score:
            differing.append(Mismatch("score", self.score, score))
        if predicts and predicts != self.predicts:
            differing.append(Mismatch("predicted event", self.predicts, predicts))
        for mismatch in differing:
            if mismatch.expected and mismatch.found:
                raise InputError(
                    f"The gate was fitted for {mismatch}. A threshold doesn't carry over: fit a new gate."
                )
        fitted, used = identity(self.provenance), identity(provenance)
        return [part for part in BOUND_TO if not (fitted[part] and used[part])]

    def check_unseen(self, task_ids: Iterable[str]) -> None:
        """Refuse the tasks that the threshold was chosen on, where it looks better than it is."""
        if seen := sorted(set(self.tasks).intersection(map(str, task_ids))):
            raise InputError(
                f"The gate was fitted on {len(seen):,} of these tasks, such as {seen[0]!r}. Judge it on "
                "others. If these are other tasks under the same ids, give them ids of their own."
            )

    def promise(self, retries: int = 0) -> str:
        """What is guaranteed, in a sentence."""
        if self.threshold is None:
            return "Nothing passes this gate."
        if self.stops_nothing:
            return "This gate stops nothing."
        if self.early_stop:
            sure, kept = 100 * (1 - self.early_stop.delta), 100 * self.early_stop.keep_successes
            return (
                f"With probability {sure:g}%, at least {kept:g}% of the {'first attempts' if retries else 'episodes'} "
                "that would succeed are not stopped, on tasks like the fitting ones."
            )
        if self.guarantee is None:
            return "The risk is not certified: the threshold was not fitted under a maximum risk."
        if retries:
            return "The risk is not certified: the bound is for one attempt a task, not for retries."
        sure, risk = 100 * (1 - self.guarantee.delta), 100 * self.guarantee.max_risk
        return (
            f"With probability {sure:g}%, at most {risk:g}% of the episodes let through fail, "
            "on tasks like the fitting ones and with one attempt a task."
        )

    def to_json(self) -> dict:
        content = _ADAPTER.dump_python(self, mode="json")
        for key in ("lost", "notes", "early_stop", "shortfall"):
            if not content[key]:
                del content[key]
        return {"format": FORMAT if isinstance(self.threshold, tuple) else 1, **content}

    def save(self, path: AnyPath) -> None:
        """Write the gate as JSON. It replaces nothing but an earlier gate that nobody has changed."""
        with writing_output(path, "gate") as draft:
            draft.write_text(json.dumps(self.to_json(), indent=2, allow_nan=False) + "\n", encoding="utf-8")

    @staticmethod
    def load(path: AnyPath) -> "Gate":
        path = Path(path)
        content = parse_json(read_text(path), path)
        try:
            if not isinstance(content, dict) or "threshold" not in content:
                raise InputError("this is not a gate. Make one with `foresay gate fit`.")
            check_format(content.pop("format", FORMAT), FORMAT, "gate")
            gate = _ADAPTER.validate_python(content)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
        except ValidationError as error:
            raise InputError(f"{path}: {describe(error)}") from None
        assert gate is not None
        return gate


# A misspelt key would otherwise drop a check in silence.
# Pydantic takes no config for a bare dataclass, so the type is joined with None.
_ADAPTER = TypeAdapter(Gate | None, config=ConfigDict(allow_inf_nan=False, extra="forbid"))
