"""The confidence adapter's weights: a LoRA on the top layers, and a readout that chooses the number's digits.

The readout is one logit of the chance of success. It is saved as a LoRA on the model's own head, which makes
the likeliest digit the one whose range holds that chance. So any PEFT program writes the same number.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from math import sqrt
from pathlib import Path
from typing import Any, Self

import torch
from peft import LoraConfig
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import Parameter, ParameterList
from torch.nn.functional import linear, pad
from transformers.pytorch_utils import Conv1D

from ...common.digests import short_digest
from ...common.errors import InputError
from ..loading import ADAPTER_WEIGHTS, NOT_ADAPTED, decoder_layers
from .number import NumberTokens

_SCALE = 2  # LoRA's alpha over its rank.
_PREFIX = "base_model.model."  # PEFT puts this before each weight's name.
_SHARPNESS = 40  # Of the saved head. A drawn number then lies within about 0.1 of the likeliest one.
_LEAD = 50  # The saved head adds this to the logits of digits, so that they beat every other token.


class ConfidenceAdapter(torch.nn.Module):
    """It holds no part of the model, and acts on it only inside `activate`."""

    def __init__(
        self, base: Any, number: NumberTokens, targets: Sequence[str], rank: int, seed: int = 0
    ) -> None:
        """`targets` names the linear modules to adapt. Until it is trained, the adapter changes nothing."""
        super().__init__()
        self.number, self.targets, self.rank = number, tuple(targets), rank
        self._outside = {"base": base}  # In a dictionary, so that the model's weights don't count as ours.
        stack = decoder_layers(base)[0]
        self.lowest = min(int(name.removeprefix(f"{stack}.").partition(".")[0]) for name in targets)
        self._linears = [base.get_submodule(name) for name in targets]
        generator, shapes = torch.Generator().manual_seed(seed), list(map(_shape, self._linears))
        self.down = ParameterList(
            (2 * torch.rand(rank, inputs, generator=generator) - 1) / sqrt(inputs) for inputs, _ in shapes
        )
        self.up = ParameterList(torch.zeros(outputs, rank) for _, outputs in shapes)
        self.readout = Parameter(torch.zeros(base.get_output_embeddings().in_features))
        self.bias = Parameter(torch.zeros(()))
        self.to(base.device)

    @classmethod
    def on_top_layers(cls, base: Any, number: NumberTokens, layers: int | None, rank: int, seed: int) -> Self:
        """A new adapter on the top `layers`, or by default on the top three fifths of them."""
        prefix, stack = decoder_layers(base)
        lowest = max(0, len(stack) - (layers or max(2, round(0.6 * len(stack)))))
        targets = [
            f"{prefix}.{index}.{name.removesuffix('.base_layer')}"
            for index in range(lowest, len(stack))
            for name, module in stack[index].named_modules()
            if isinstance(module, torch.nn.Linear | Conv1D)
            and name.removesuffix(".base_layer").rpartition(".")[2] not in NOT_ADAPTED
            and not any(part in name for part in ("lora_", "expert"))
        ]
        return cls(base, number, targets, rank, seed)

    @property
    def is_trained(self) -> bool:
        return bool(self.readout.any())

    @property
    def digest(self) -> str | None:
        """A short name for the weights, or None while they change nothing."""
        if not self.is_trained:
            return None
        return short_digest(*(weight.detach().cpu().numpy().tobytes() for weight in self.parameters()))

    @contextmanager
    def activate(self, mask: Tensor | None) -> Iterator[None]:
        """Add the adapter's output to the model's, at the tokens in `mask` or at all of them."""

        def add(down: Tensor, up: Tensor, _: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
            change = linear(_SCALE * linear(inputs[0], down), up)
            return output + (change if mask is None else change * mask.reshape(*change.shape[:-1], 1))

        with ExitStack() as hooks:
            for module, down, up in zip(self._linears, self.down, self.up, strict=True):
                hooks.enter_context(module.register_forward_hook(partial(add, down, up)))
            yield

    def logit(self, states: Tensor) -> Tensor:
        """The readout of final hidden states: [..., hidden size] to [...]."""
        return states.float() @ self.readout + self.bias

    def likeliest(self, states: Tensor) -> Tensor:
        """For each state, the index in `number.options` of the next token. Untrained, the model's head chooses."""
        if not self.is_trained:
            return (states.float() @ self._head_rows().T).argmax(-1)
        return torch.bucketize(self.logit(states), self.number.thresholds.to(states.device))

    @torch.no_grad()
    def recalibrate(self, slope: float, intercept: float) -> None:
        """Replace the logit by `slope` times itself plus `intercept`."""
        self.readout *= slope
        self.bias.mul_(slope).add_(intercept)

    @torch.no_grad()
    def save(self, folder: Path) -> None:
        """Write it as PEFT's activated LoRA (arXiv:2504.12397), to be loaded on top of the policy."""
        base = self._outside["base"]
        head = next(name for name, module in base.named_modules() if module is base.get_output_embeddings())
        pairs = zip(self.targets, self.down, self.up, strict=True)
        loras = {name: (down, up, up.new_zeros(len(up))) for name, down, up in pairs} | {
            head: self._head_lora()
        }
        weights = {
            f"{_PREFIX}{name}.{part}": weight.detach().cpu().contiguous()
            for name, lora in loras.items()
            for part, weight in zip(("lora_A.weight", "lora_B.weight", "lora_B.bias"), lora, strict=True)
        }
        head_rank = len(loras[head][0])
        LoraConfig(
            task_type="CAUSAL_LM",
            base_model_name_or_path=base.name_or_path,
            target_modules=list(loras),
            r=self.rank,
            lora_alpha=_SCALE * self.rank,
            rank_pattern={head: head_rank},
            alpha_pattern={head: head_rank},
            lora_bias=True,
            alora_invocation_tokens=list(self.number.invocation),
        ).save_pretrained(str(folder))
        # The head holds the bias only up to rounding, and the digest needs it exactly.
        metadata = {"format": "pt", "bias": repr(self.bias.item()), "targets": " ".join(loras)}
        save_file(weights, folder / ADAPTER_WEIGHTS, metadata)

    @classmethod
    def load(cls, folder: Path, base: Any, number: NumberTokens) -> Self:
        try:
            with safe_open(folder / ADAPTER_WEIGHTS, "pt") as file:
                *targets, head = file.metadata()["targets"].split()
                weights = {
                    "readout": file.get_tensor(f"{_PREFIX}{head}.lora_A.weight")[0],
                    "bias": torch.tensor(float(file.metadata()["bias"])),
                }
                for index, name in enumerate(targets):
                    weights[f"down.{index}"] = file.get_tensor(f"{_PREFIX}{name}.lora_A.weight")
                    weights[f"up.{index}"] = file.get_tensor(f"{_PREFIX}{name}.lora_B.weight")
            adapter = cls(base, number, targets, rank=len(weights["down.0"]))
            adapter.load_state_dict(weights)
        except (
            SafetensorError,
            OSError,
            KeyError,
            TypeError,
            ValueError,
            AttributeError,
            RuntimeError,
        ) as error:
            raise InputError(
                f"{folder} is damaged, or is the confidence adapter of another model ({error}). "
                "Restore it from a copy, and load it on the model that it was trained on."
            ) from error
        return adapter

    def _head_rows(self) -> Tensor:
        return self._outside["base"].get_output_embeddings().weight[list(self.number.options)].float()

    def _head_lora(self) -> tuple[Tensor, Tensor, Tensor]:
        """The head's LoRA: A, B and B's bias. It replaces each option's logit by a linear function of the readout.

        Each option's line is one step steeper than the last, and crosses it at the threshold between them. So
        the highest line is that of the option which `likeliest` gives.
        """
        head, options = self._outside["base"].get_output_embeddings(), list(self.number.options)
        step = _SHARPNESS / len(options)
        slopes = step * (torch.arange(len(options)) - (len(options) - 1) / 2)
        offsets = -step * pad(self.number.thresholds.cumsum(0), (1, 0))
        own = 0 if head.bias is None else head.bias[options].float().cpu()
        up, bias = torch.zeros(head.out_features, 1 + len(options)), torch.zeros(head.out_features)
        up[options] = torch.column_stack([slopes, -torch.eye(len(options))])
        bias[options] = slopes * self.bias.item() + offsets - offsets.max() + _LEAD - own
        return torch.vstack([self.readout, self._head_rows()]), up, bias


def _shape(module: Any) -> tuple[int, int]:
    """A linear module's numbers of inputs and outputs, whether or not PEFT has wrapped it."""
    return (module.nx, module.nf) if isinstance(module, Conv1D) else (module.in_features, module.out_features)
