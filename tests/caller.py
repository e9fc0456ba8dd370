"""A tiny model that writes tool calls, and the requests that it was taught on."""

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from foresay.envs.base import StepResult
from foresay.envs.tools.env import ToolsEnv
from foresay.policy.decoding.prompt import Prompt
from foresay.policy.decoding.tools import native_frame
from foresay.policy.loading import adapt
from foresay.policy.policy import Policy
from foresay.policy.settings import ModelSettings, SamplingSettings
from foresay.rl.sft import to_examples
from tests import tiny
from tests.calls.samples import write

COLOURS, TOOLS = ("red", "blue"), ("paint", "spray", "stain")


def request(number):
    """Red always takes one coat. Blue takes a number that nothing in the request gives away."""
    rng = np.random.default_rng(number)
    colour, tool = COLOURS[rng.integers(2)], TOOLS[rng.integers(3)]
    coats = 1 if colour == "red" else int(rng.integers(2, 6))
    return {
        "id": str(number),
        "request": f"{number:03d} {colour}",
        "tools": [{"name": tool, "parameters": {"required": ["colour"]}}],
        "calls": [{"name": tool, "arguments": {"colour": colour, "coats": coats}}],
    }


def save_caller(folder, encoder):
    """Gives a settings file. Its model has a Hermes-style template, and is pretrained in full to write calls."""
    data = write(folder / "requests.jsonl", map(request, range(160)))
    env, rng = ToolsEnv(str(data)), np.random.default_rng(0)
    moves = [(StepResult(env.reset(options={"task_id": task})[0]), env.oracle()) for task in env.task_ids]
    words = tiny.tokenizer("split", tiny.HERMES, also=())
    prompt = Prompt.for_task(env.instructions, 1, SamplingSettings(), native_frame(words))
    pieces = [prompt.instructions, '{"type": "function", "function": {"name": "', *TOOLS, *COLOURS]
    pieces += [
        '", "description": "", "parameters": {"required": ["colour"]}}}',
        "<tool_call>\n",
        "\n</tool_call>",
    ]
    pieces += ['{"name": "', '", "arguments": {"colour": "', ', "coats": ', "Functions:", "system"]
    words = type(words)(
        tokenizer_object=words.backend_tokenizer, eos_token="<|end|>", chat_template=tiny.HERMES
    )
    words.add_tokens(pieces)  # short sequences are quick to learn and to play
    untrained = adapt(tiny.base_model(vocabulary=len(words)), ModelSettings(name=""))
    policy = Policy(untrained, words, prompt, SamplingSettings())
    examples = [to_examples(policy, [move], rng)[0] for move in moves]
    tokens, labels = (
        pad_sequence([torch.tensor(each[key]) for each in examples], batch_first=True, padding_value=padding)
        for key, padding in (("input_ids", 0), ("labels", -100))
    )
    model = tiny.base_model(vocabulary=len(words))
    optimiser = torch.optim.Adam(model.parameters(), 1e-2)
    for batch in rng.integers(len(examples), size=(160, 8)):
        model(tokens[batch], labels=labels[batch]).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
    model.save_pretrained(folder / "model")
    words.save_pretrained(folder / "model")
    (folder / "calls.toml").write_text(f"""
model = {{ name = "{folder / "model"}", dtype = "float32", lora_rank = 4 }}
env = {{ name = "tools", data = "{data}", held_out = 0.7, labelled = 8 }}
sampling = {{ reply_tokens = 16 }}
warmup = {{ steps = 2, episodes = 4 }}
train = {{ iterations = 1, tasks = 4, attempts = 4 }}
test = {{ tasks = 40, attempts = 1, before = false }}
baselines = {{ attempts = 2, layers = 2, trees = 5, encoder = "{encoder}" }}
compute = {{ workers = false }}
log = {{ trackers = [] }}
""")
    return folder / "calls.toml"
