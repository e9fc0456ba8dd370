"""BERTScore between each layer's reading of an action and the action itself."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModel, AutoTokenizer

from ..common.errors import InputError
from ..episodes.signals import Signals

_STEPS_AT_ONCE = 512  # whose embeddings are held together
_TEXTS_AT_ONCE = 128
_LONGEST = 256  # tokens


@cache
def load_encoder(name: str) -> tuple[Any, Any]:
    try:
        tokenizer, model = (
            AutoTokenizer.from_pretrained(name),
            AutoModel.from_pretrained(name, dtype=torch.float32),
        )
    except (OSError, ValueError) as error:
        cause = str(error).strip().splitlines()[0]
        raise InputError(f"baselines.encoder: can't load {name!r}: {cause} Name a text encoder.") from error
    return tokenizer, model.to("cuda" if torch.cuda.is_available() else "cpu").eval()


def with_similarities(steps: Sequence[Signals], encoder: str) -> list[Signals]:
    """Layers and attempts repeat each other, so each distinct text is embedded once and each pair scored once."""
    scores: dict[tuple[str, str], float] = {}
    lacking = [step for step in steps if not step.similarities]
    for start in range(0, len(lacking), _STEPS_AT_ONCE):
        pairs = {
            (text, step.action) for step in lacking[start : start + _STEPS_AT_ONCE] for text in step.lens
        }
        pairs -= scores.keys()
        embedded = _embed(sorted({text for pair in pairs for text in pair}), encoder)
        scores |= {(text, action): _f1(embedded[text], embedded[action]) for text, action in pairs}
    return [
        step
        if step.similarities
        else replace(step, similarities=tuple(scores[t, step.action] for t in step.lens))
        for step in steps
    ]


@torch.inference_mode()
def _embed(texts: list[str], encoder: str) -> dict[str, Tensor]:
    """Unit vectors for each text's own tokens: [tokens, size]."""
    if not texts:
        return {}
    tokenizer, model = load_encoder(encoder)
    encoded = tokenizer(texts, truncation=True, max_length=_LONGEST, return_special_tokens_mask=True)
    # Texts of like length need little padding.
    order = sorted(range(len(texts)), key=lambda index: len(encoded["input_ids"][index]))
    embedded = {}
    for start in range(0, len(order), _TEXTS_AT_ONCE):
        batch = order[start : start + _TEXTS_AT_ONCE]
        inputs = tokenizer.pad(
            {key: [encoded[key][index] for index in batch] for key in encoded}, return_tensors="pt"
        )
        own = inputs.pop("special_tokens_mask") == 0
        vectors = torch.nn.functional.normalize(
            model(**inputs.to(model.device)).last_hidden_state, dim=-1
        ).cpu()
        embedded |= {texts[index]: vectors[row][own[row]] for row, index in enumerate(batch)}
    return embedded


def _f1(first: Tensor, second: Tensor) -> float:
    if not len(first) or not len(second):
        return 0.0
    similarity = first.numpy() @ second.numpy().T
    precision, recall = similarity.max(axis=1).mean(), similarity.max(axis=0).mean()
    return float(2 * precision * recall / (precision + recall)) if min(precision, recall) > 0 else 0.0
