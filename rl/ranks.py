"""The processes of a launch. Whole groups stay on one, so they meet only to add up an update."""

from collections import Counter
from collections.abc import Sequence
from typing import TypeVar, cast

import torch
from accelerate import PartialState
from accelerate.utils import gather_object, parse_flag_from_env, reduce

from ..episodes.errors import InputError

Item = TypeVar("Item")


class Ranks:
    def __init__(self) -> None:
        for wrapper in ("DEEPSPEED", "FSDP", "MEGATRON_LM", "PARALLELISM_CONFIG"):
            if parse_flag_from_env(f"ACCELERATE_USE_{wrapper}"):
                raise InputError(
                    f"accelerate is set up for {wrapper}, and each process here needs the whole model to "
                    "generate with. Launch with --multi_gpu instead."
                )
        on_cpu = parse_flag_from_env("ACCELERATE_USE_CPU") or not torch.cuda.is_available()
        self._state = PartialState(cpu=on_cpu)
        self.count, self.index = self._state.num_processes, self._state.process_index
        self.is_main = self.index == 0
        self.device = cast(torch.device, torch.device("cpu") if on_cpu else self._state.device)

    def share(self, items: Sequence[Item]) -> Sequence[Item]:
        return items[self.index :: self.count]

    def gather(self, share: Sequence[Item]) -> list[Item]:
        """The reverse of `share`: everyone's items, in the first order."""
        shares = gather_object([share])
        return [shares[place % self.count][place // self.count] for place in range(sum(map(len, shares)))]

    def total(self, tally: Counter[str]) -> Counter[str]:
        total: Counter[str] = Counter()
        for part in gather_object([tally]):
            total.update(part)
        return total

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        return reduce(tensor, "sum") if self.count > 1 else tensor  # type: ignore

    def wait(self) -> None:
        self._state.wait_for_everyone()
