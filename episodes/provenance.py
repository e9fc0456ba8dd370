"""Whether two sets of episodes, or a gate and an agent, come from the same policy."""

import json

from .records import Provenance

BOUND_TO = ("model", "prompt", "sampling")


def identity(provenance: Provenance | None) -> dict[str, str]:
    """The parts that a score's meaning depends on, as text to compare. What isn't recorded is empty."""
    if provenance is None:
        return dict.fromkeys(BOUND_TO, "")
    settings = json.loads(json.dumps(dict(provenance.sampling)), parse_int=float)  # 1 and 1.0 are one setting
    sampling = json.dumps(settings, sort_keys=True) if settings else ""
    return {"model": provenance.model, "prompt": provenance.prompt, "sampling": sampling}
