"""Train an agent to say how likely it is to succeed, and find out how far that number can be trusted."""

from importlib import import_module
from typing import Any

# Imported on first use, so that evaluating a log never waits for torch.
_HOMES = {
    "Agent": "rl.agent",
    "Gate": "evaluation.gate",
    "ablate": "rl.ablate",
    "check_design": "rewards.check",
    "apply_gate": "evaluation.gate_apply",
    "audit_gate": "evaluation.gate_audit",
    "baselines": "rl.baselines",
    "foresight": "rl.foresight",
    "evaluate": "evaluation.evaluate",
    "fit_gate": "evaluation.gate_fit",
    "fetch_data": "envs.data",
    "grade_calls": "calls.grading",
    "overconfidence": "rl.overconfidence",
    "rerank_calls": "rl.rerank",
    "self_train": "rl.self_train",
    "rollout": "rl.rollout",
    "train": "rl.train",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'foresay' has no attribute {name!r}")
    return getattr(import_module(f"foresay.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(_HOMES)
