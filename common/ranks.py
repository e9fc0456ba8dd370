"""The ranks of a launch, and the collectives between them. Each group of episodes is played on one rank."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cached_property
from math import ceil
from time import perf_counter
from typing import Any, TypeVar, cast

import torch
from accelerate import PartialState
from accelerate.utils import disable_fsdp_ram_efficient_loading, gather_object, parse_flag_from_env
from torch import Tensor, distributed

from .errors import InputError
from .stopping import Stopped, StopRequest

Item = TypeVar("Item")

_TIMEOUT = timedelta(hours=2)  # NCCL's own ten minutes are less than a long rollout can take.
_SUPPORTED: dict[str, tuple[str, ...]] = {
    "MIXED_PRECISION": ("no", "bf16"),
    "DYNAMO_BACKEND": ("no",),
    "GRADIENT_ACCUMULATION_STEPS": ("1",),
}


class Ranks:
    """One for each GPU. Without a launcher there is one rank, and every collective returns at once."""

    def __init__(self) -> None:
        _check_launch()
        on_cpu = _runs_on_cpu()
        self._state = PartialState(cpu=on_cpu, timeout=_TIMEOUT)
        self.count, self.index = self._state.num_processes, self._state.process_index
        self.is_main = self.index == 0
        self.device = cast(torch.device, torch.device("cpu") if on_cpu else self._state.device)
        self.stop = StopRequest()
        self.waited = 0.0  # The seconds that the mean rank has stood idle in `run_then_sync`.
        # Runs before each collective, until every rank has got there. A sharded model lends its weights in it.
        self.while_waiting: Callable[[], None] | None = None

    def shard(self, items: Sequence[Item]) -> Sequence[Item]:
        """This rank's share of the items."""
        return items[self.index :: self.count]

    def unshard(self, share: Sequence[Item]) -> list[Item]:
        """The reverse of `shard`: every rank's items, in their first order."""
        shares = self.all_gather(share)
        return [shares[place % self.count][place // self.count] for place in range(sum(map(len, shares)))]

    def all_gather(self, item: Item) -> list[Item]:
        """Gather a value from every rank, in rank order."""
        with self._collective():
            return gather_object([item])

    def total(self, tally: Counter[str]) -> Counter[str]:
        """The sum of every rank's counts."""
        total: Counter[str] = Counter()
        for part in self.all_gather(tally):
            total.update(part)
        return total

    def barrier(self) -> None:
        self.all_gather(None)

    def run_then_sync(self, work: Callable[[], Item], may_stop: bool = True) -> Item:
        """Do this rank's work, then wait for the others. If any was told to stop, all raise `Stopped`."""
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
        """This rank's items, once the busiest have passed some of theirs to the idlest."""
        moves = plan_moves(self.all_gather(costs))
        leaving = {place: target for (source, place), target in moves.items() if source == self.index}
        sent = self.all_gather([(target, portable(items[place])) for place, target in leaving.items()])
        kept = [item for place, item in enumerate(items) if place not in leaving]
        return kept + [item for parcel in sent for target, item in parcel if target == self.index]

    def all_reduce(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor by its sum over the ranks."""
        with self._collective():
            for work in [distributed.all_reduce(each, async_op=True) for each in tensors if self.count > 1]:
                work.wait()  # type: ignore

    def broadcast(self, tensor: Tensor, source: int) -> None:
        with self._collective():
            distributed.broadcast(tensor, source)

    def rows(self, length: int, index: int | None = None) -> slice:
        """The rows of a matrix that FSDP2 gives to this rank, or to the one of that index."""
        size, index = ceil(length / self.count), self.index if index is None else index
        return slice(index * size, (index + 1) * size)

    def join_rows(self, matrix: Tensor) -> None:
        """Fill in the other ranks' rows of a matrix, of which this rank has set its own."""
        for index in range(self.count):
            if len(rows := matrix[self.rows(len(matrix), index)]):
                self.broadcast(rows, index)

    def least(self, number: int) -> int:
        """The least of the ranks' numbers, for use in `while_waiting`. It goes by CPU, so it stalls no GPU."""
        numbers = torch.tensor([number])
        with _naming_lost_contact():
            distributed.all_reduce(numbers, distributed.ReduceOp.MIN, self._cpu_group)
        return int(numbers)

    @cached_property
    def _cpu_group(self) -> Any:
        return distributed.new_group(backend="gloo", timeout=_TIMEOUT)

    @contextmanager
    def _collective(self) -> Iterator[None]:
        if self.while_waiting:
            self.while_waiting()
        with _naming_lost_contact():
            yield


def plan_moves(costs: Sequence[Sequence[int]]) -> dict[tuple[int, int], int]:
    """From (rank, place among its costs) to the rank that should do that work instead."""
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


def launch_overrides() -> dict[str, bool]:
    """The settings that accelerate's FSDP configuration stands for."""
    if not parse_flag_from_env("ACCELERATE_USE_FSDP"):
        return {}
    checkpointing = parse_flag_from_env("FSDP_ACTIVATION_CHECKPOINTING")
    return {"compute.shard": True} | ({"compute.gradient_checkpointing": True} if checkpointing else {})


def _check_launch() -> None:
    for wrapper in ("DEEPSPEED", "MEGATRON_LM", "PARALLELISM_CONFIG"):
        if parse_flag_from_env(f"ACCELERATE_USE_{wrapper}"):
            raise InputError(
                f"accelerate is set up for {wrapper}, which foresay doesn't use. Launch with --multi_gpu, "
                "or with --use_fsdp to split the model."
            )
    if parse_flag_from_env("ACCELERATE_USE_FSDP"):
        if parse_flag_from_env("FSDP_OFFLOAD_PARAMS"):
            raise InputError(
                "foresay can't offload weights to the CPU. Launch with --fsdp_offload_params false."
            )
        disable_fsdp_ram_efficient_loading()  # `load_sharded` sees to that. transformers would load zeros.
    for option, supported in _SUPPORTED.items():
        if (value := os.environ.get(f"ACCELERATE_{option}", supported[0]).lower()) not in supported:
            raise InputError(
                f"accelerate is set up with {option.lower()} {value}, which foresay can't honour. "
                f"Launch with --{option.lower()} {supported[0]}."
            )


@contextmanager
def _naming_lost_contact() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise ConnectionError(
            f"Lost contact with another process ({str(error).splitlines()[0]}). "
            "Its own log says why. Launch again with --resume."
        ) from error
