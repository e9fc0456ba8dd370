"""Getting ready to play: the policy that the settings describe, and the games of its tasks."""

from collections.abc import Sequence
from pathlib import Path

from ..calls.parsing import field_spans
from ..common.progress import progress
from ..common.ranks import Ranks
from ..config.settings import Settings
from ..episodes.reply import TAGS, Frame
from ..policy.decoding.prompt import Prompt
from ..policy.decoding.tools import native_frame
from ..policy.exchange import Answerer
from ..policy.loading import load_tokenizer
from ..policy.policy import Policy
from ..policy.settings import SamplingSettings
from .env_pool import EnvPool, Split
from .loading import build_policy, policy_weights


def load_policy(
    settings: Settings,
    split: Split,
    ranks: Ranks,
    adapter: Path | None = None,
    prompt: Prompt | None = None,
    to_train: bool = False,
) -> Policy:
    """The policy that the settings describe, ready for this split. Every rank has to call it.

    Args:
        settings: Which model, and how it samples.
        split: Gives the prompt its instructions.
        ranks: Gives the device. With `compute.shard`, the model is split over them.
        adapter: An agent's folder, to take the place of `model.adapter`.
        prompt: To take the place of the split's own.
        to_train: Whether the settings decide how the number is stated. Otherwise a saved agent does.
    """
    if adapter:
        model = settings.model.model_copy(update={"adapter": str(adapter)})
        settings = settings.model_copy(update={"model": model})
    tokenizer = load_tokenizer(policy_weights(settings.model))
    frame = native_frame(tokenizer) if split.offers_tools else TAGS
    prompt = prompt or _prompt_for(split, settings.sampling, frame)
    sharded_over = ranks if settings.compute.shard and ranks.count > 1 else None
    return build_policy(settings, tokenizer, prompt, ranks.device, to_train, sharded_over)


def load_server(settings: Settings, split: Split, url: str, prompt: Prompt | None = None) -> Answerer:
    from ..policy.server import ServerPolicy  # Its client is an optional extra.

    free = settings.sampling.model_copy(update={"constrained": False})  # A server has to be told the tags.
    prompt = prompt or _prompt_for(split, free, TAGS)
    return ServerPolicy(
        url, settings.model.name, prompt, settings.sampling, settings.compute.server_requests, field_spans
    )


def _prompt_for(split: Split, sampling: SamplingSettings, frame: Frame) -> Prompt:
    return Prompt.for_task(
        split.instructions, split.max_steps, sampling, frame, split.system, split.single_turn
    )


def prepare_tasks(envs: EnvPool, split: Split, task_ids: Sequence[str], ranks: Ranks) -> None:
    """Make games ahead of time, on every core, so that no episode waits for one."""
    calls = ranks.shard([(split.name, task_id) for task_id in dict.fromkeys(task_ids)])
    for _ in progress(envs.each("prepare", calls), f"{split.name} tasks", len(calls)):
        pass
