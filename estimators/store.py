"""An estimator's file: safetensors for its arrays, with the rest as JSON in the header."""

import json
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from ..common.errors import InputError
from ..common.outputs import writing_output
from ..common.stored import check_format
from ..episodes.records import Provenance
from .base import Estimator
from .fields import FieldScore
from .logprobs import LogprobScore, RawConfidence, Stated
from .mice import Mice
from .models import Forest, Logistic
from .probe import Probe
from .recalibration import Recalibrated
from .stack import Stack

FORMAT = 1
ESTIMATOR = "estimator"  # The kind of output.
# A file can name only these, so opening one runs no one else's code.
_TYPES = {
    kind.__name__: kind
    for kind in (
        *(LogprobScore, RawConfidence, Stated, Mice, Probe, Recalibrated, Stack, FieldScore),
        *(Forest, Logistic, Provenance),
    )
}


def save_estimator(estimator: Estimator, path: str | Path) -> None:
    """Write a fitted `estimator` to `path`, which may hold only an earlier, unchanged estimator."""
    arrays: dict[str, np.ndarray] = {}

    def encode(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            arrays[str(len(arrays))] = np.ascontiguousarray(value)
            return {"$array": str(len(arrays) - 1)}
        if is_dataclass(value) and type(value) in _TYPES.values():
            return {"$type": type(value).__name__, **{f.name: getattr(value, f.name) for f in fields(value)}}
        raise InputError(f"A {type(value).__name__} can't be stored. Only foresay's own estimators can.")

    header = {"format": str(FORMAT), "estimator": json.dumps(estimator, default=encode)}
    with writing_output(path, ESTIMATOR) as draft:
        save_file(arrays, draft, header)


def load_estimator(path: str | Path) -> Estimator:
    """The estimator that `save_estimator` wrote to `path`."""
    try:
        with safe_open(path, "numpy") as file:

            def decode(value: Any) -> Any:
                if isinstance(value, list):
                    return tuple(map(decode, value))
                if not isinstance(value, dict):
                    return value
                if "$array" in value:
                    return file.get_tensor(value["$array"])
                members = {key: decode(each) for key, each in value.items() if key != "$type"}
                return _TYPES[value["$type"]](**members) if "$type" in value else members

            check_format(file.metadata()["format"], FORMAT, "estimator")
            return decode(json.loads(file.metadata()["estimator"]))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{path} is not an estimator ({error!r}). Name one that foresay baselines saved."
        ) from None
