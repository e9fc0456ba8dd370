"""Whether two sets of episodes, or a gate and an agent, come from the same policy."""

import json
from dataclasses import dataclass

from .records import Provenance

BOUND_TO = ("model", "prompt", "sampling")


@dataclass(frozen=True)
class Mismatch:
    """A part in which two provenances differ. A side that doesn't record the part is empty."""

    part: str
    expected: str
    found: str

    def __str__(self) -> str:
        """It ends a sentence such as "The gate was fitted for ..."."""
        return f"the {self.part} {self.expected!r:.200}, and this is {self.found!r:.200}"


def mismatches(expected: Provenance | None, found: Provenance | None) -> list[Mismatch]:
    """Every part of `BOUND_TO` that differs. The list is empty when both are the same policy."""
    ours, theirs = identity(expected), identity(found)
    return [Mismatch(part, ours[part], theirs[part]) for part in BOUND_TO if ours[part] != theirs[part]]


def identity(provenance: Provenance | None) -> dict[str, str]:
    """The parts that a score's meaning depends on, as text to compare. What isn't recorded is empty."""
    if provenance is None:
        return dict.fromkeys(BOUND_TO, "")
    # Whole numbers become floats, so that a temperature of 1 equals one of 1.0.
    settings = json.loads(json.dumps(dict(provenance.sampling)), parse_int=float)
    sampling = json.dumps(settings, sort_keys=True) if settings else ""
    return {"model": provenance.model, "prompt": provenance.prompt, "sampling": sampling}
