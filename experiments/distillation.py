"""One ordinary model that both acts and states the number, distilled from an agent with a confidence adapter.

That adapter acts on a few tokens alone, so it can't be merged. A new LoRA learns to keep the agent's choices
and to write its numbers, and is then merged.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..common.atomic import atomically
from ..common.errors import InputError
from ..common.progress import progress
from ..common.ranks import Ranks
from ..config.agent_config import save_agent
from ..config.loading import Overrides, load_settings
from ..config.run_folder import RunFolder
from ..config.runs import open_run
from ..episodes.jsonl import write_episodes
from ..episodes.reply import END_CONF
from ..episodes.turns import Attempt, Choice, Turn
from ..policy.confidence.number import NumberTokens
from ..policy.confidence.policy import ConfidencePolicy
from ..policy.decoding.chat import Context
from ..policy.loading import adapt, load_model, merge_adapter, trainable
from ..policy.policy import Policy
from ..policy.scoring import read_tokens, score
from ..rl.losses import kl_loss
from ..rollouts.loading import policy_weights
from ..rollouts.seeds import Purpose, evaluation_tasks, shuffled_tasks
from ..rollouts.session import Session, open_session

_BATCH = 8  # Episodes in an update.
_PASSES = 2
_LEARNING_RATE = 1e-3
_WIDTH = 0.1  # The student learns a bell curve of this width around the teacher's number.
_KL_WEIGHT = 3.0  # Of the divergence from the teacher's choices, against the number's loss.


def distil(
    source: str | Path, out: str | Path, overrides: Overrides | None = None, *, episodes: int | None = None
) -> RunFolder:
    """Make a run whose `adapter/` is one whole model, and play it on the source's test tasks.

    Args:
        source: A finished run.
        out: A new folder for the plain model's run.
        overrides: Settings to change, by dotted name.
        episodes: How many episodes the agent plays for the plain model to learn from. By default, half as many
            as it was trained on.
    """
    teacher, run = open_run(source, overrides), RunFolder(out)
    settings, train = teacher.settings, teacher.settings.train
    if settings.offline.data or teacher.prompt is None:
        raise InputError(f"{source} is not a run that was trained in an environment, which distilling needs.")
    plain = load_settings(
        settings, {"confidence.adapter": False, "model.tuning": "full", "model.adapter": None}
    )
    with open_session(teacher, "train") as session, run.claimed(plain, False, session.split.version):
        count = max(1, episodes or train.iterations * train.tasks * train.attempts // 2)
        student = _student(session, count)
        with atomically(run.adapter) as draft:
            save_agent(draft, student, settings.model.dtype)
        del student
    with open_session(open_run(run.path), settings.test.split) as session:
        tasks = session.choose_tasks(settings.test.tasks)
        results = session.play(session.load_policy(), tasks, settings.test.attempts, "test plain")
        write_episodes(run.after, (each.episode if isinstance(each, Attempt) else each for each in results))
    return run


def _student(session: Session, count: int) -> Policy:
    """The merged model, distilled on `count` episodes. An agent with no confidence adapter is only merged."""
    teacher, settings = session.load_policy(), session.settings
    played = _play(session, teacher, count) if isinstance(teacher, ConfidencePolicy) else []
    parts = teacher.chat.tokenizer, teacher.prompt, teacher.sampling, settings.compute.batch_tokens
    del teacher
    whole = policy_weights(settings.model).model_copy(update={"tuning": "full"})
    model: Any = load_model(whole, Ranks().device)
    if played:
        lora = settings.model.model_copy(update={"adapter": None, "tuning": "lora"})
        student = Policy(adapt(model.requires_grad_(False), lora, settings.seed), *parts)
        _train(student, played, np.random.default_rng((settings.seed, Purpose.REPLAY)))
        student.base.set_attn_implementation("eager")  # The saved model must not name our own attention.
        model = merge_adapter(student.model)  # type: ignore
    return Policy(model.requires_grad_(), *parts)


def _play(session: Session, teacher: Policy, count: int) -> list[Attempt]:
    task_ids = shuffled_tasks(session.split.task_ids, session.settings.seed, 0, len(session.split.task_ids))
    attempts = max(2, -(-count // len(task_ids)))
    tasks = evaluation_tasks(task_ids, session.settings.seed, -(-count // attempts), Purpose.REPLAY)
    return [
        replace(result, turns=tuple(replace(turn, kv=None) for turn in result.turns))
        for result in session.play(teacher, tasks, attempts, "teacher")
        if isinstance(result, Attempt)
    ]


def _train(student: Policy, played: Sequence[Attempt], rng: np.random.Generator) -> None:
    number, network = NumberTokens(student.chat, student.prompt.frame), student.network
    weights, starts = list(trainable(student.model).values()), range(0, len(played), _BATCH)
    order = np.concatenate([rng.permutation(starts) for _ in range(_PASSES)])
    optimizer = torch.optim.AdamW(weights, _LEARNING_RATE, weight_decay=0.0)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, len(order))
    for start in progress(order, "distil", len(order)):
        examples = [
            example for each in played[start : start + _BATCH] for example in _examples(student, number, each)
        ]
        for batch in network.batches([read_tokens(turn) for turn, _ in examples]):
            _loss(student, [examples[index] for index in batch]).backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


def _examples(student: Policy, number: NumberTokens, attempt: Attempt) -> Iterator[tuple[Turn, float]]:
    """Each turn as the student would have written it, with the teacher's number, which later turns now read."""
    chat, context = student.chat, Context()
    spellings = {round(100 * value): tokens for tokens, value in student.grammar.numbers.items()}
    for index, (step, turn) in enumerate(zip(attempt.episode.steps, attempt.turns, strict=True)):
        asked = student.ask(context, step.observation, step.admissible, student.prompt.max_steps - index)
        action, confidence = number.before_invocation(turn.reply), step.confidence or 0.0
        spelt, start = spellings[round(100 * confidence)], len(action) + len(number.invocation)
        reply = action + number.invocation + spelt + chat.encode(END_CONF)
        choices = [choice for choice in turn.choices if choice.index < len(action)]
        for depth in range(len(spelt)):
            values: dict[int, list[float]] = {}
            for tokens, value in student.grammar.numbers.items():
                if tokens[:depth] == spelt[:depth] and len(tokens) > depth:
                    values.setdefault(tokens[depth], []).append(value)
            choices.append(
                Choice(start + depth, "number", 0, 0, tuple(values), tuple(map(fmean, values.values())))
            )
        if not student.sampling.constrained:  # It then has to write the tags itself, and end its turn.
            reply += chat.ending
            tags = {*range(len(action), len(reply))} - {*range(start, start + len(spelt))}
            choices += [Choice(place, "tag", 0, 0) for place in tags]
        yield Turn(asked.tokens, reply, tuple(sorted(choices, key=lambda choice: choice.index))), confidence
        context = chat.answer(asked, reply)


def _loss(student: Policy, examples: Sequence[tuple[Turn, float]]) -> Tensor:
    """The KL from the teacher's choices, plus the number's cross-entropy to a bell curve around the teacher's."""
    scores = score(student.network, [turn for turn, _ in examples], student.sampling.temperature or 1.0)
    choices = [(choice, confidence) for turn, confidence in examples for choice in turn.choices]
    as_tensor, width = scores.logprobs.new_tensor, scores.options.shape[1]
    is_number = as_tensor([choice.role == "number" for choice, _ in choices], dtype=torch.bool)
    teacher_logprobs = as_tensor([choice.logprob for choice, _ in choices])
    distances = as_tensor(
        [
            [value - confidence for value in choice.values] + [torch.inf] * (width - len(choice.values))
            for choice, confidence in choices
            if choice.role == "number"
        ]
    )
    bells = (-((distances / _WIDTH) ** 2) / 2).softmax(-1)
    for_actions = kl_loss(teacher_logprobs[~is_number], scores.logprobs[~is_number]).sum()
    return _KL_WEIGHT * for_actions - (bells * scores.options[is_number]).sum()
