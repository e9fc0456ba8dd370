"""The supervised warm start: imitate the oracle's actions, and learn nothing about outcomes."""

import logging
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import chain
from math import ceil
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from huggingface_hub import constants as hub
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import PrinterCallback, TrainerCallback
from trl import SFTConfig, SFTTrainer

from ..common.errors import InputError
from ..common.progress import progress
from ..common.ranks import Ranks
from ..config.settings import ComputeSettings, Settings
from ..envs.base import StepResult
from ..policy.confidence.policy import ConfidencePolicy
from ..policy.decoding.chat import Context
from ..policy.engine.network import PlainNetwork, logits_at
from ..policy.policy import Policy
from ..rollouts.env_pool import EnvPool, Split
from ..rollouts.seeds import Purpose, warmup_tasks
from .oom import economise_update, within_memory

log = logging.getLogger(__name__)

Example = dict[str, list[int]]
_IGNORED = -100
# transformers renamed this setting within the range of releases that we support.
CHECKPOINTING = (
    f"{'activation' if hasattr(SFTConfig, 'activation_checkpointing') else 'gradient'}_checkpointing"
)


def demonstrations(
    policy: Policy, envs: EnvPool, split: Split, settings: Settings, ranks: Ranks
) -> list[Example]:
    tasks = warmup_tasks(split.task_ids, settings.seed, settings.warmup.steps * settings.warmup.episodes)
    calls = ranks.shard([(split.name, task_id, place) for place, task_id in enumerate(tasks)])
    episodes = ranks.unshard(list(progress(envs.each("demonstrate", calls), "oracle", len(calls))))
    if not any(episodes):
        raise InputError(
            "The environment has no oracle() that gives an action. Add one, or set warmup.steps=0."
        )
    if (missing := sum(not moves for moves in episodes)) and ranks.is_main:
        log.warning(f"The oracle gave nothing on {missing} of {len(episodes)} tasks.")
    rng = np.random.default_rng((settings.seed, Purpose.WARMUP))
    return [example for moves in episodes for example in to_examples(policy, moves or (), rng)]


def to_examples(
    policy: Policy, moves: Sequence[tuple[StepResult, str]], rng: np.random.Generator
) -> list[Example]:
    """One sequence for the episode, and a further one wherever the context stops extending the last."""
    examples: list[Example] = []
    context = Context()
    for index, (scene, action) in enumerate(moves):
        asked = policy.ask(context, scene.text, scene.admissible, policy.prompt.max_steps - index)
        if not examples or asked.tokens[: len(context.tokens)] != context.tokens:
            examples.append({"input_ids": [], "labels": []})
        reasoning, reply = policy.grammar.script(action, scene.admissible)
        if isinstance(policy, ConfidencePolicy) and not policy.writes_number:
            reply = (*policy.as_history(reply), *policy.chat.ending)
        else:  # A random number teaches the format alone.
            reply += policy.grammar.ending(percent=int(rng.integers(100)))
        context = policy.chat.answer(asked, reasoning + reply)
        labels = examples[-1]["labels"]
        labels += [_IGNORED] * (len(context.tokens) - len(reply) - len(labels)) + list(reply)
        examples[-1]["input_ids"] = list(context.tokens)
    return examples


def warm_start(policy: Policy, examples: list[Example], settings: Settings, ranks: Ranks) -> None:
    """Train the policy's adapter. TRL patches the model as it goes, so save the adapter and load it afresh."""
    hub.HF_HUB_DISABLE_TELEMETRY = True  # TRL would report its use over the network
    warmup = settings.warmup
    # An update is the same sequences however many processes share it, and however they are batched.
    updates = _into_updates(examples, warmup.steps, warmup.episodes)
    share = len(updates[0]) // ranks.count
    batch = min(ranks.all_gather(_fit_to_gpu(policy, examples, share, settings.compute)))
    checkpointing: dict[str, Any] = {CHECKPOINTING: False}  # TRL's does nothing outside training mode
    with TemporaryDirectory() as scratch, progress(None, "warm start", warmup.steps) as bar:
        config = SFTConfig(
            scratch,
            max_steps=warmup.steps,
            per_device_train_batch_size=batch,
            gradient_accumulation_steps=share // batch,
            learning_rate=warmup.learning_rate,
            warmup_steps=warmup.steps // 10,
            train_sampling_strategy="sequential",
            max_length=None,
            pad_to_multiple_of=None,
            dataset_kwargs={"skip_prepare_dataset": True},
            bf16=False,  # `logits_at` sees to it
            use_cpu=ranks.device.type == "cpu",
            dataloader_pin_memory=False,
            ddp_find_unused_parameters=False,
            seed=settings.seed,
            save_strategy="no",
            logging_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **checkpointing,
        )
        config._n_gpu = min(config.n_gpu, 1)  # a lone process keeps to one GPU, however many it can see
        trainer = _Trainer(
            policy.model,
            config,
            train_dataset=Dataset.from_list(list(chain(*updates))),
            processing_class=policy.chat.tokenizer,
            callbacks=[_Advance(bar)],
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()


def _into_updates(examples: list[Example], steps: int, episodes: int) -> list[list[Example]]:
    """Every sequence, spread evenly over the updates. An episode whose context was rewritten is several.

    Updates are filled up with blank sequences to a multiple of `episodes`, which any number of ranks divides.
    """
    places = np.array_split(np.arange(max(len(examples), steps * episodes)) % len(examples), steps)
    size = episodes * ceil(len(places[0]) / episodes)
    blank = {"input_ids": examples[0]["input_ids"][:2], "labels": [_IGNORED] * 2}
    return [[examples[place] for place in update] + [blank] * (size - len(update)) for update in places]


def _fit_to_gpu(policy: Policy, examples: list[Example], share: int, compute: ComputeSettings) -> int:
    """The batch size, a divisor of `share`. It is tried beforehand, since processes in step can't retry alone."""
    network = PlainNetwork(policy.model, compute.batch_tokens)
    network.cache.stays_for_updates = False  # there is none to free
    if compute.gradient_checkpointing:
        network.enable_checkpointing()
    longest = max(examples, key=lambda example: len(example["input_ids"]))

    def try_longest() -> int:
        fitting = max(1, network.batch_tokens // len(longest["input_ids"]))
        batch = max(size for size in range(1, fitting + 1) if share % size == 0)
        inputs = {key: torch.tensor([row] * batch, device=network.device) for key, row in longest.items()}
        _summed_loss(policy.model, inputs).backward()
        policy.model.zero_grad()
        return batch

    return within_memory(try_longest, partial(economise_update, network))


def _summed_loss(model: Any, inputs: Mapping[str, Tensor]) -> Tensor:
    """Off CUDA, TRL's own loss makes logits for the observations too, which costs more than the layers do."""
    model.eval()  # no dropout, which would tie the result to the number of processes
    targets = inputs["labels"][:, 1:]
    places = (targets != _IGNORED).nonzero(as_tuple=True)
    logits = logits_at(model, inputs["input_ids"], places)
    return cross_entropy(logits.float(), targets[places], reduction="sum")


class _Trainer(SFTTrainer):
    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Tensor:
        # The count is over all processes, whose gradients are then averaged.
        return _summed_loss(model, inputs) / num_items_in_batch * self.accelerator.num_processes


class _Advance(TrainerCallback):
    def __init__(self, bar: Any) -> None:
        self._bar = bar

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._bar.update()
