"""The processes of a launch. A group is played on one, so they meet only to make an update."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from heapq import heapreplace
from time import perf_counter
from typing import TypeVar, cast

import torch
from accelerate import PartialState
from accelerate.utils import gather_object, parse_flag_from_env
from torch import Tensor, distributed

from .errors import InputError
from .stopping import Stopped, StopRequest

Item = TypeVar("Item")

_PATIENCE = timedelta(hours=2)  # NCCL's own ten minutes is less than a long rollout can take
_SERVED: dict[str, tuple[str, ...]] = {
    "MIXED_PRECISION": ("no", "bf16"),
    "DYNAMO_BACKEND": ("no",),
    "GRADIENT_ACCUMULATION_STEPS": ("1",),
}


class Ranks:
    def __init__(self) -> None:
        _check_launch()
        on_cpu = _runs_on_cpu()
        self._state = PartialState(cpu=on_cpu, timeout=_PATIENCE)
        self.count, self.index = self._state.num_processes, self._state.process_index
        self.is_main = self.index == 0
        self.device = cast(torch.device, torch.device("cpu") if on_cpu else self._state.device)
        self.stop = StopRequest()
        self.waited = 0.0  # the mean process's seconds, so far, at the end of `run_then_sync`

    def shard(self, items: Sequence[Item]) -> Sequence[Item]:
        return items[self.index :: self.count]

    def unshard(self, share: Sequence[Item]) -> list[Item]:
        """The reverse of `shard`: every rank's items, in their first order."""
        shares = self.all_gather(share)
        return [shares[place % self.count][place // self.count] for place in range(sum(map(len, shares)))]

    def all_gather(self, item: Item) -> list[Item]:
        """Gather a value from every rank, in rank order."""
        with _contact():
            return gather_object([item])

    def total(self, tally: Counter[str]) -> Counter[str]:
        total: Counter[str] = Counter()
        for part in self.all_gather(tally):
            total.update(part)
        return total

    def barrier(self) -> None:
        self.all_gather(None)

    def run_then_sync(self, work: Callable[[], Item], may_stop: bool = True) -> Item:
        """Do work that needs no other process, then meet them. If any was told to stop, all raise `Stopped`."""
        began, results, may_stop = perf_counter(), [], may_stop and not self.stop.is_deferred
        with suppress(Stopped), self.stop.obeyed(at_once=may_stop):
            results.append(work())
        signals, seconds = zip(
            *self.all_gather((self.stop.signal_number, perf_counter() - began)), strict=True
        )
        if may_stop and any(signals):
            raise Stopped(max(signals))
        self.waited += max(seconds) - sum(seconds) / self.count
        return results[0]

    def even_out(
        self, items: Sequence[Item], costs: Sequence[int], portable: Callable[[Item], Item]
    ) -> list[Item]:
        """This process's items, once the busiest have passed some of theirs to the idlest."""
        moves = plan_moves(self.all_gather(costs))
        leaving = {place: target for (source, place), target in moves.items() if source == self.index}
        sent = self.all_gather([(target, portable(items[place])) for place, target in leaving.items()])
        kept = [item for place, item in enumerate(items) if place not in leaving]
        return kept + [item for parcel in sent for target, item in parcel if target == self.index]

    def sum_at(self, tensors: Sequence[Tensor], owners: Sequence[int]) -> None:
        """Add up each tensor over the processes. Only its owner's copy is then of any use."""
        self._for_each(distributed.reduce, tensors, owners)

    def copy_from(self, tensors: Sequence[Tensor], owners: Sequence[int]) -> None:
        self._for_each(distributed.broadcast, tensors, owners)

    def _for_each(self, collective: Callable, tensors: Sequence[Tensor], owners: Sequence[int]) -> None:
        if self.count > 1:
            with _contact():
                for work in [collective(*pair, async_op=True) for pair in zip(tensors, owners, strict=True)]:
                    work.wait()


def partition(sizes: Sequence[int], count: int) -> list[int]:
    """An owner for each size, so that the owners' totals are about even."""
    owners, loads = [0] * len(sizes), [(0, owner) for owner in range(count)]
    for place in sorted(range(len(sizes)), key=lambda place: -sizes[place]):
        load, owners[place] = loads[0]
        heapreplace(loads, (load + sizes[place], owners[place]))
    return owners


def plan_moves(costs: Sequence[Sequence[int]]) -> dict[tuple[int, int], int]:
    """From (process, place among its costs) to the process that should do that work instead."""
    loads, moves = [sum(own) for own in costs], {}
    while True:
        busiest, idlest = loads.index(max(loads)), loads.index(min(loads))
        gap = loads[busiest] - loads[idlest]
        helpful = [p for p, cost in enumerate(costs[busiest]) if 0 < cost < gap and (busiest, p) not in moves]
        if not helpful:
            return moves
        place = min(helpful, key=lambda place: abs(gap - 2 * costs[busiest][place]))
        moves[busiest, place] = idlest
        loads[busiest] -= costs[busiest][place]
        loads[idlest] += costs[busiest][place]


def _runs_on_cpu() -> bool:
    """A launch that was meant for GPUs is refused without them, since on a CPU it would seem to hang."""
    if parse_flag_from_env("ACCELERATE_USE_CPU") or os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        return True
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", 0))  # Set by torchrun, which accelerate runs too.
    by_accelerate = "ACCELERATE_MIXED_PRECISION" in os.environ
    if gpus < ranks_here and (by_accelerate or torch.backends.cuda.is_built()):
        raise InputError(
            f"The launch starts {ranks_here} processes on this machine, and torch {torch.__version__} can use "
            f"{gpus} GPUs. Start one for each GPU, and check nvidia-smi and that torch is built for its CUDA. "
            "To train on the CPU, set CUDA_VISIBLE_DEVICES to an empty string."
        )
    return not gpus


def _check_launch() -> None:
    for wrapper in ("DEEPSPEED", "FSDP", "MEGATRON_LM", "PARALLELISM_CONFIG"):
        if parse_flag_from_env(f"ACCELERATE_USE_{wrapper}"):
            raise InputError(
                f"accelerate is set up for {wrapper}, and each process here needs the whole model to "
                "generate with. Launch with --multi_gpu instead. The optimiser's state is sharded anyway."
            )
    for option, served in _SERVED.items():
        if (value := os.environ.get(f"ACCELERATE_{option}", served[0]).lower()) not in served:
            raise InputError(
                f"accelerate is set up with {option.lower()} {value}, which foresay can't honour. "
                f"Launch with --{option.lower()} {served[0]}."
            )


@contextmanager
def _contact() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise ConnectionError(
            f"Lost contact with another process ({str(error).splitlines()[0]}). "
            "Its own log says why. Launch again with --resume."
        ) from error
