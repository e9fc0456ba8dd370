"""What can be seen of a step from inside the model, before it states its confidence, and the files for that."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from .atomic import atomically
from .errors import InputError
from .jsonl import check_format, read_records
from .records import Episode

FORMAT = 1
KINDS = ("logprobs", "hidden", "lens", "agreement")
_STEPS, _HIDDEN = "steps.jsonl", "hidden.f32"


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
                    values = each and asdict(replace(each, hidden=None))
                    if each and values and each.hidden is not None:
                        values["hidden"] = {"offset": hidden.tell() // 4, "shape": each.hidden.shape}
                        hidden.write(each.hidden.astype("<f4").tobytes())
                    steps.write(json.dumps(place | {"signals": values}) + "\n")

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


def _unpack(stored: dict[str, Any], numbers: np.ndarray) -> Signals:
    values: dict[str, Any] = {
        key: tuple(each) if isinstance(each, list) else each for key, each in stored.items()
    }
    if place := stored["hidden"]:
        values["hidden"] = numbers[place["offset"] :][: np.prod(place["shape"])].reshape(place["shape"])
    return Signals(**values)
