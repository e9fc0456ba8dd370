"""What `evaluate` returns."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, is_dataclass
from typing import Any

from .benefit import Benefit
from .comparison import Difference
from .protocol import Estimates
from .resampling import Estimate
from .verdict import Verdict

FORMAT = 1


@dataclass(frozen=True)
class RunResult:
    path: str
    estimators: tuple[str, ...]
    tasks: int
    episodes: int
    steps: int
    lost: int
    withheld: int
    success_rate: Estimate
    baselines: Mapping[str, Estimates]  # They are taken on the steps that have the first readable score.
    # For each estimator that has other steps than those.
    own_baselines: Mapping[str, Mapping[str, Estimates]]
    crashed: int  # Episodes in which the environment broke. They count as failures.
    prompts_cut: int  # Steps whose prompt was shortened to fit the context.
    replies_cut: int  # Steps whose reply was ended by its token limit.
    success_if_lost_failed: float
    less_depth: Mapping[str, Estimates]  # Each estimator's paired difference from depth alone.
    choosing: Benefit | None  # The gain from choosing among attempts by the first readable score.


@dataclass(frozen=True)
class Evaluation:
    """Read a figure as `result.estimators["stated"]["early"]["auroc"].value`."""

    estimators: Mapping[str, Estimates]
    verdicts: Mapping[str, Verdict]
    runs: Mapping[str, RunResult]
    differences: tuple[Difference, ...]
    notes: tuple[str, ...]
    resamples: int
    seed: int

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT, **as_json(self)}


def as_json(value: Any) -> Any:
    match value:
        case Estimate():
            return {key: each for key, each in asdict(value).items() if key != "reason" or each}
        case Mapping():
            return {key: as_json(each) for key, each in value.items()}
        case tuple() | list():
            return [as_json(each) for each in value]
        case _ if is_dataclass(value):
            return {field.name: as_json(getattr(value, field.name)) for field in fields(value)}
        case _:
            return value
