"""The supervised warm start: imitate the oracle's actions, and learn nothing about outcomes."""

import logging
from collections.abc import Sequence
from functools import partial
from math import isfinite

import numpy as np

from ..common.errors import InputError
from ..common.progress import progress
from ..common.ranks import Ranks
from ..config.settings import Settings
from ..envs.base import StepResult
from ..episodes.turns import Choice, Turn
from ..policy.confidence.policy import ConfidencePolicy
from ..policy.decoding.chat import Context
from ..policy.loading import trainable
from ..policy.policy import Policy
from ..policy.scoring import read_tokens, score
from ..rollouts.env_pool import EnvPool, Split
from ..rollouts.seeds import Purpose, warmup_tasks
from .oom import economise_update, within_memory
from .optimizer import AdamWWithEMA

log = logging.getLogger(__name__)

Example = dict[str, list[int]]  # `input_ids` and `labels`, as transformers has them.
_IGNORED = -100


def demonstrations(
    policy: Policy, envs: EnvPool, split: Split, settings: Settings, ranks: Ranks
) -> list[Example]:
    """The oracle's episodes for the whole warm start. Every rank gets all of them."""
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
    for index, (result, action) in enumerate(moves):
        asked = policy.ask(context, result.text, result.admissible, policy.prompt.max_steps - index)
        if not examples or asked.tokens[: len(context.tokens)] != context.tokens:
            examples.append({"input_ids": [], "labels": []})
        reasoning, reply = policy.grammar.script(action, result.admissible)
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
    """Train the policy on the mean cross-entropy of each update's labels, however many ranks share them."""
    warmup, network = settings.warmup, policy.network
    optimizer = AdamWWithEMA(trainable(policy.model), ranks)
    if settings.compute.gradient_checkpointing:
        network.enable_checkpointing()

    def compute_gradients(turns: Sequence[Turn], labels: int) -> None:
        optimizer.zero_gradients()
        for batch in network.batches([read_tokens(turn) for turn in turns]):
            logprobs = score(network, [turns[index] for index in batch], temperature=1.0).logprobs
            (-logprobs.sum() / labels).backward()

    updates = _into_updates(examples, warmup.steps, warmup.episodes)
    for step, update in enumerate(progress(updates, "warm start", warmup.steps)):
        turns = list(map(_as_turn, update))
        backward = partial(compute_gradients, ranks.shard(turns), sum(len(turn.choices) for turn in turns))
        ranks.run_then_sync(partial(within_memory, backward, partial(economise_update, network)))
        rising = warmup.steps // 10  # The learning rate rises for so many steps, and then falls to 0.
        share = step / rising if step < rising else (warmup.steps - step) / (warmup.steps - rising)
        if not isfinite(optimizer.step(share * warmup.learning_rate, max_norm=1.0)):
            raise FloatingPointError("The warm start's gradient is not finite. Lower warmup.learning_rate.")
    network.cache.invalidate()


def _into_updates(examples: list[Example], steps: int, episodes: int) -> list[list[Example]]:
    """Every sequence, spread evenly over the updates. An episode whose context was rewritten is several."""
    places = np.array_split(np.arange(max(len(examples), steps * episodes)) % len(examples), steps)
    return [[examples[place] for place in update] for update in places]


def _as_turn(example: Example) -> Turn:
    """A reply in which the model chose each labelled token freely."""
    labels = [(index, label) for index, label in enumerate(example["labels"]) if label != _IGNORED]
    choices = tuple(Choice(index, "action", 0, 0, replaced=label) for index, label in labels)
    return Turn((), tuple(example["input_ids"]), choices)
