"""A policy put to use: with its estimators, a choice among candidates, a gate, and an agent to escalate to."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..common.errors import InputError
from ..common.imports import import_object
from ..episodes.records import Provenance, ScoreKind
from ..gate.gate import Gate
from ..policy.decoding.grammar import Grammar
from ..policy.exchange import Answerer
from ..policy.policy import Policy
from .agent_folder import BASE_MODEL, find_agent
from .best_of import BestOf
from .escalation import ActionFunction, Escalator, StrongerAgent, StrongerFunction, StrongerModel
from .loading import load_agent
from .scorer import Scorer

log = logging.getLogger(__name__)

_FUNCTION_NAME = re.compile(r"[\w.]+:[\w.]+")
_SERVER_REQUESTS = 8  # In flight at once to a stronger agent's server.


@dataclass(frozen=True)
class Uses:
    """What is done with the number. `rollout` documents each of these."""

    gate: Gate | None = None
    best_of: int = 1
    choose: str = "stated"
    escalate: str | Path | ActionFunction | None = None
    escalate_model: str | None = None

    def __post_init__(self) -> None:
        if self.best_of < 1 or (self.best_of == 1 and self.choose != "stated"):
            raise InputError("--best-of counts the candidates that --choose picks from. Give 2 or more.")
        if self.escalate and not self.gate:
            raise InputError("--escalate hands over the episodes that a gate refuses. Give --gate.")
        if self.escalate_model and not _is_url(self.escalate):
            raise InputError("--escalate-model names a model on a server. Give its URL with --escalate.")

    def apply(self, scorer: Scorer, local: Policy | None) -> Answerer:
        """The policy that plays in these ways. `local` is the model behind `scorer`, unless a server is."""
        policy = BestOf(scorer, self.best_of, self.choose) if self.best_of > 1 else scorer
        if self.gate is None:
            return policy
        _check_gate(self.gate, policy.provenance(), scorer.kinds)
        if not self.escalate:
            return policy
        assert local
        return Escalator(policy, self.gate, _load_stronger(self.escalate, self.escalate_model, local))


@dataclass(frozen=True)
class Player:
    """A loaded agent, as `Agent` and the server play it."""

    local: Policy  # The model alone.
    policy: Answerer  # The model with all its uses.
    uses: Uses
    has_estimators: bool


def load_player(
    source: str | Path,
    uses: Uses,
    estimators: Sequence[str | Path] = (),
    temperature: float | None = None,
    device: str | None = None,
    model: str | None = None,
) -> Player:
    """The arguments are those of `Agent.load`."""
    if temperature is not None and not 0 <= temperature < float("inf"):
        raise InputError(f"The temperature is {temperature}. Give 0 or more.")
    local = load_local(source, device, model)
    if temperature is None and uses.gate and uses.gate.provenance:
        temperature = uses.gate.provenance.sampling.get("temperature")
    if temperature is not None and temperature != local.sampling.temperature:
        log.info(f"Playing at temperature {temperature:g}.")
        local.sampling = local.sampling.model_copy(update={"temperature": float(temperature)})
        local.grammar = Grammar(local.chat, local.sampling, local.prompt.frame)
    return Player(local, uses.apply(Scorer.over(local, estimators), local), uses, bool(estimators))


def load_local(source: str | Path, device: str | None = None, model: str | None = None) -> Policy:
    """The policy of a run, a checkpoint, an export or a Hub name."""
    folder = find_agent(source)
    if model is None and (folder / BASE_MODEL).is_dir():
        model = str(folder / BASE_MODEL)
    return load_agent(folder, device, model)


def as_gate(gate: str | Path | Gate | None) -> Gate | None:
    return Gate.load(gate) if isinstance(gate, str | Path) else gate


def _check_gate(gate: Gate, provenance: Provenance, kinds: Mapping[str, ScoreKind]) -> None:
    """Refuse a gate that was fitted for another policy, or on a score that the steps won't have."""
    if gate.score not in kinds:
        raise InputError(
            f"The gate acts on the score {gate.score!r}. Give that estimator's file with --estimator."
        )
    if unchecked := gate.check(provenance, gate.score, kinds[gate.score].predicts):
        log.warning(f"The gate doesn't record its {', '.join(unchecked)}, which went unchecked.")


def _load_stronger(target: str | Path | ActionFunction, model: str | None, first: Policy) -> StrongerAgent:
    if callable(target):
        return StrongerFunction(getattr(target, "__name__", type(target).__name__), target)
    name = str(target)
    if _is_url(name):
        from .remote import connect_stronger  # Its client is an optional extra.

        return StrongerModel(name, connect_stronger(name, model, first, _SERVER_REQUESTS))
    if _FUNCTION_NAME.fullmatch(name) and not Path(name).exists():
        if not callable(function := import_object(name, "--escalate")):
            raise InputError(f"--escalate: {name} is not a function.")
        return StrongerFunction(name, function)  # type: ignore
    return StrongerModel(name, load_local(target, str(first.base.device)))


def _is_url(target: object) -> bool:
    return isinstance(target, str) and target.startswith(("http://", "https://"))
