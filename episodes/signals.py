"""What can be seen of a step from inside the model, before it states its confidence, and the files for that."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ..common.atomic import atomically
from ..common.errors import InputError
from ..common.json_files import read_records
from ..common.stored import check_format
from .records import Episode

FORMAT = 1
KINDS = ("logprobs", "hidden", "lens", "agreement", "fields")
_STEPS, _HIDDEN = "steps.jsonl", "hidden.f32"
_ARRAYS = ("hidden", "hidden_after")


@dataclass(frozen=True, eq=False)
class Signals:
    """Whatever was not asked for is empty."""

    logprobs: tuple[float, ...] = ()  # of the tokens chosen before the number
    entropies: tuple[float, ...] = ()  # of the distributions that those were drawn from
    in_action: tuple[bool, ...] = ()  # whether each is part of the action
    layers: tuple[int, ...] = ()  # counted from 0
    hidden: np.ndarray | None = None  # [layers, hidden size]: at the last token before the number
    lens: tuple[str, ...] = ()  # the action as each layer would have written it, from the lowest up
    action: str = ""
    agreement: float | None = None  # the share of further samples with the same action
    similarities: tuple[float, ...] = ()  # of each lens string to the action, once an encoder has run
    stated: float | None = None  # no signal, but what recalibration and the stack start from
    # Of a tool call, by JSON Pointer. A field's `hidden` is from just before its value, its logprobs the value's.
    fields: Mapping[str, "Signals"] = field(default_factory=dict)
    hidden_after: np.ndarray | None = None  # in a field: at its value's last token


@contextmanager
def signal_writer(folder: Path) -> Iterator[Callable[[Episode, tuple[Signals | None, ...]], None]]:
    """Yield the function that writes an episode's signals. The folder appears only when it is whole."""
    with atomically(folder) as draft:
        draft.mkdir()
        with (draft / _STEPS).open("w", encoding="utf-8") as steps, (draft / _HIDDEN).open("wb") as hidden:

            def write(episode: Episode, signals: tuple[Signals | None, ...]) -> None:
                for step, each in enumerate(signals):
                    place = {
                        "format": FORMAT,
                        "task_id": episode.task_id,
                        "attempt": episode.attempt,
                        "step": step,
                    }
                    steps.write(json.dumps(place | {"signals": each and _pack(each, hidden)}) + "\n")

            yield write


def read_signals(folder: str | Path) -> dict[tuple[str, int], list[Signals | None]]:
    """By task and attempt; None at a step where a server gave none. Hidden states stay on disk until used."""
    hidden = Path(folder) / _HIDDEN
    numbers = np.memmap(hidden, "<f4", "r") if hidden.stat().st_size else np.empty(0)
    episodes: dict[tuple[str, int], list[Signals | None]] = {}
    source, records = read_records(Path(folder) / _STEPS)
    for line, record in records:
        try:
            check_format(record["format"], FORMAT, "signal")
            stored = record["signals"] and _unpack(record["signals"], numbers)
            episodes.setdefault((record["task_id"], record["attempt"]), []).append(stored)
        except InputError as error:
            raise source.error(line, str(error)) from None
        except (KeyError, TypeError, ValueError) as error:
            raise source.error(line, f"these signals are damaged ({error!r}). Record them again.") from None
    return episodes


def _pack(signals: Signals, hidden: BinaryIO) -> dict[str, Any]:
    values = vars(signals) | {"fields": {name: _pack(each, hidden) for name, each in signals.fields.items()}}
    for key in _ARRAYS:
        if (array := getattr(signals, key)) is not None:
            values[key] = {"offset": hidden.tell() // 4, "shape": array.shape}
            hidden.write(array.astype("<f4").tobytes())
    return values


def _unpack(stored: dict[str, Any], numbers: np.ndarray) -> Signals:
    values: dict[str, Any] = {
        key: tuple(each) if isinstance(each, list) else each for key, each in stored.items()
    }
    for key in _ARRAYS:
        if place := stored.get(key):
            values[key] = numbers[place["offset"] :][: np.prod(place["shape"])].reshape(place["shape"])
    values["fields"] = {name: _unpack(each, numbers) for name, each in dict(stored.get("fields", {})).items()}
    return Signals(**values)
