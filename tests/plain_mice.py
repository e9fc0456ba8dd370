"""MICE's features the slow and obvious way, to check and time the real ones against."""

import torch

from foresay.estimators.bertscore import load_encoder
from foresay.policy.recorder import final_norm


@torch.no_grad()
def plain_lens(model, policy, turn):
    """A forward pass for this step alone, and logits at each of the action's positions in each layer."""
    base = model.get_base_model()
    states = base(torch.tensor([turn.prompt + turn.reply]), output_hidden_states=True).hidden_states
    normed = [*map(final_norm(base), states[1:-1]), states[-1]]  # transformers has normed the last already
    places = [len(turn.prompt) + place - 1 for place in policy.grammar.action_tokens(turn.reply)]
    head = base.get_output_embeddings()
    return tuple(policy.chat.decode(head(layer[0, places]).argmax(-1).tolist()).strip() for layer in normed)


@torch.no_grad()
def plain_bertscore(candidate, reference, encoder):
    tokenizer, model = load_encoder(encoder)
    first, second = (
        model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0, 1:-1]
        for text in (candidate, reference)
    )
    if not len(first) or not len(second):
        return 0.0
    similarity = torch.cosine_similarity(first[:, None], second[None], dim=-1)
    precision, recall = similarity.max(1).values.mean().item(), similarity.max(0).values.mean().item()
    return 2 * precision * recall / (precision + recall) if min(precision, recall) > 0 else 0.0
