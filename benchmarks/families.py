"""A rollout on each given model, against transformers' `generate` with its cache kept from turn to turn.

Both sides read observations of the same lengths and write as many tokens. Times are CPU seconds.
"""

import warnings
from time import process_time

import numpy as np
import torch
import typer

from foresay.episodes.turns import Turn
from foresay.policy.decoding.chat import Context
from foresay.policy.decoding.prompt import Prompt
from foresay.policy.exchange import Request
from foresay.policy.loading import load_model, load_tokenizer
from foresay.policy.policy import Policy
from foresay.policy.settings import ModelSettings, SamplingSettings
from foresay.scripts.options import set_up_libraries

WORDS = ["the", "value", "of", "an", "object", "is", "a", "name", "for", "this", "function", "or", "class"]
ACTIONS = ["go north", "go south", "take key", "wait"]


def play(policy: Policy, episodes: int, turns: int) -> list[list[Turn]]:
    """By turn, each episode's. An observation is fifty words."""
    rngs = [np.random.default_rng(episode) for episode in range(episodes)]
    contexts, played = [Context()] * episodes, []
    for turn in range(turns):
        requests = [
            Request(context, " ".join(rng.choice(WORDS, 50)), ACTIONS, turns - turn, rng)
            for context, rng in zip(contexts, rngs, strict=True)
        ]
        answers = [answer for _, answer in sorted(policy.answer(requests), key=lambda pair: pair[0])]
        contexts = [answer.context for answer in answers]
        played.append([answer.turn for answer in answers])
    return played


def generate(model: torch.nn.Module, played: list[list[Turn]]) -> None:
    """Every row is as long as the turn's mean, so that it pads nothing."""
    tokens, cache = torch.empty(len(played[0]), 0, dtype=torch.long), None
    for turns in played:
        prompt, reply = (
            np.mean([(len(turn.prompt), len(turn.reply)) for turn in turns], axis=0).astype(int).tolist()
        )
        tokens = torch.cat([tokens, torch.randint(100, 1000, (len(tokens), prompt - tokens.shape[1]))], dim=1)
        output = model.generate(
            input_ids=tokens,
            attention_mask=torch.ones_like(tokens),
            past_key_values=cache,
            min_new_tokens=reply,
            max_new_tokens=reply,
            do_sample=True,
            return_dict_in_generate=True,
        )
        tokens, cache = output.sequences, output.past_key_values


def main(models: list[str], episodes: int = 8, turns: int = 10, reasoning_tokens: int = 0) -> None:
    set_up_libraries()
    warnings.filterwarnings("ignore", "`past_key_values` is deprecated")  # Older versions know no other name.
    print(f"{'model':20} tokens read  foresay, s  transformers, s  ratio")
    for name in models:
        settings, read = ModelSettings(name=name, dtype="float32"), []
        model, plain = (load_model(settings, torch.device("cpu")) for _ in range(2))
        sampling = SamplingSettings(reasoning_tokens=reasoning_tokens)
        policy = Policy(model, load_tokenizer(settings), Prompt("Walk about.", True, turns), sampling)
        generate(plain, play(policy, episodes, 1))  # The first pass of each side is slow.
        embeddings = policy.base.get_input_embeddings()
        embeddings.register_forward_pre_hook(lambda _, inputs, read=read: read.append(inputs[0].numel()))
        began, played = process_time(), play(policy, episodes, turns)
        ours, began = process_time() - began, process_time()
        generate(plain, played)
        theirs = process_time() - began
        print(f"{name:20} {sum(read):11} {ours:11.2f} {theirs:16.2f} {ours / theirs:6.2f}", flush=True)


if __name__ == "__main__":
    typer.run(main)
