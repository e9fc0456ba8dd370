"""One iteration, rollout and update, through foresay's trainer and through TRL's GRPOTrainer.

Both sides get the same random weights, LoRA, precision and tokens a turn. No download is needed.
"""

import gc
import json
import os
import time
from dataclasses import asdict, dataclass
from tempfile import TemporaryDirectory
from typing import Annotated, Any

os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "TRL_EXPERIMENTAL_SILENCE": "1"}

import gymnasium
import numpy as np
import torch
import typer
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast, PrinterCallback
from trl import GRPOConfig, GRPOTrainer

from foresay.policy.loading import adapt, choose_dtype, precision
from foresay.policy.policy import Policy
from foresay.policy.prompt import Prompt
from foresay.rl.arena import Arena
from foresay.rl.course import Course
from foresay.rl.credit import Row
from foresay.rl.learner import Learner
from foresay.rl.ranks import Ranks
from foresay.rl.settings import Settings
from foresay.rl.train import iterate
from foresay.rl.warm_start import CHECKPOINTING
from foresay.scripts.options import quieten_libraries

_SIZES = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
SHAPES = {
    "tiny": ("llama", (64, 128, 2, 4, 2), 4096, True),
    "135m": ("llama", (576, 1536, 30, 9, 3), 49152, True),  # SmolLM2-135M
    "1.5b": ("qwen2", (1536, 8960, 28, 12, 2), 151936, True),  # Qwen2.5-1.5B
    "7b": ("qwen2", (3584, 18944, 28, 28, 4), 152064, False),  # Qwen2.5-7B
}
TAGS = ["<action>", "</action>", "<conf>", "</conf>"]
# foresay adds "Steps left: N" to each observation and four tags to each reply. Both count as observation.
FOOTER = 4 + len(TAGS)


@dataclass(frozen=True)
class Work:
    shape: str
    tasks: int
    attempts: int
    turns: int
    prompt: int
    observation: int
    reply: int


class Words(gymnasium.Env):
    """Random words. Attempts share the prompt and nothing else, and one in each two wins."""

    observation_space = action_space = gymnasium.spaces.Text(1)
    begun = 0

    def __init__(self, turns: int, prompt: int, observation: int) -> None:
        self.turns, self.prompt, self.observation = turns, prompt, observation

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[str, dict]:
        Words.begun += 1
        self.number, self.left = Words.begun, self.turns
        self.luck = np.random.default_rng(self.number)
        return self._words(np.random.default_rng([seed or 0, 0]), self.prompt), {}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict]:
        self.left -= 1
        won = not self.left and self.number % 2 == 0
        return self._words(self.luck, self.observation), 0.0, not self.left, False, {"success": won}

    def _words(self, luck: np.random.Generator, count: int) -> str:
        return " ".join(f"w{word}" for word in luck.integers(2, 4096, count - FOOTER))


def make_tokenizer(work: Work) -> PreTrainedTokenizerFast:
    """A word a token. Neither side stops at the end token, so that every reply has the same length."""
    words = ["<end>", "?", *(f"w{number}" for number in range(2, SHAPES[work.shape][2] - 100 - len(TAGS)))]
    words += [f"{percent:02d}" for percent in range(100)]
    core = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "?"))
    core.add_tokens(TAGS)
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    return PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<end>", pad_token="<end>", chat_template=template
    )


def make_model(work: Work, settings: Settings, device: torch.device) -> Any:
    family, sizes, vocabulary, tied = SHAPES[work.shape]
    config = AutoConfig.for_model(
        family,
        vocab_size=vocabulary,
        tie_word_embeddings=tied,
        max_position_embeddings=2**15,
        bos_token_id=0,
        eos_token_id=0,
        **dict(zip(_SIZES, sizes, strict=True)),
    )
    torch.manual_seed(0)
    with device:
        base = AutoModelForCausalLM.from_config(config, dtype=choose_dtype(settings.model, device))
    return adapt(base, settings.model)


def time_foresay(work: Work, settings: Settings, ranks: Ranks, iterations: int) -> dict[str, float]:
    model, compute = make_model(work, settings, ranks.device), settings.compute
    policy = Policy(
        model, make_tokenizer(work), Prompt("", False, work.turns), settings.sampling, compute.batch_tokens
    )
    policy.chat.stop_tokens = frozenset()
    learner, counts = Learner(policy, settings, ranks), {}
    learn = learner.learn

    def counting(rows: list[Row], episodes: int, iteration: int) -> Any:
        counts["tokens"] = episodes * max(len(row.turn.prompt + row.turn.reply) for row in rows)
        counts["trained"] = sum(len(row.turn.choices) for row in rows)
        return learn(rows, episodes, iteration)

    learner.learn = counting
    with Arena(settings.env, compute) as arena:
        course = Course(settings, ranks, arena)
        metrics = [iterate(course, learner, iteration)[1] for iteration in range(iterations)][-1]
    return {"seconds": metrics["seconds"], "rollout": metrics["rollout_seconds"], **counts}


def time_trl(work: Work, settings: Settings, ranks: Ranks, iterations: int, batch: int) -> dict[str, float]:
    """TRL as its docs have it for an environment: a `rollout_func` over `generate`, with an `env_mask`."""
    tokenizer, timed = make_tokenizer(work), {}

    def encode(texts: list[str]) -> torch.Tensor:
        return torch.tensor(
            tokenizer([text + " ?" * FOOTER for text in texts])["input_ids"], device=ranks.device
        )

    def rollout(prompts: list[str], trainer: GRPOTrainer) -> dict[str, Any]:
        timed["began"] = now()
        envs = [Words(work.turns, work.prompt, work.observation) for _ in prompts]
        tokens = encode([env.reset(seed=int(prompt))[0] for env, prompt in zip(envs, prompts, strict=True)])
        model, mask = trainer.accelerator.unwrap_model(trainer.model).eval(), []
        for turn in range(work.turns):
            tokens = model.generate(
                input_ids=tokens,
                attention_mask=torch.ones_like(tokens),
                do_sample=True,
                top_k=None,
                min_new_tokens=work.reply,
                max_new_tokens=work.reply,
                use_cache=True,
            )
            steps = [
                env.step(reply)
                for env, reply in zip(envs, tokenizer.decode(tokens[:, -work.reply :]), strict=True)
            ]
            mask += [1] * work.reply
            if turn + 1 < work.turns:
                tokens = torch.cat([tokens, encode([step[0] for step in steps])], dim=1)
                mask += [0] * work.observation
        model.train()
        timed.update(rollout=now() - timed["began"], tokens=tokens.numel(), trained=sum(mask) * len(prompts))
        return {
            "prompt_ids": tokens[:, : work.prompt].tolist(),
            "completion_ids": tokens[:, work.prompt :].tolist(),
            "logprobs": None,
            "env_mask": [mask] * len(prompts),
            "won": [float(step[4]["success"]) for step in steps],
        }

    model = make_model(work, settings, ranks.device)
    with TemporaryDirectory() as scratch:
        config = GRPOConfig(
            scratch,
            max_steps=iterations,
            num_generations=work.attempts,
            per_device_train_batch_size=batch,
            gradient_accumulation_steps=work.tasks * work.attempts // batch,
            max_completion_length=work.turns * (work.reply + work.observation),
            bf16=model.dtype == torch.bfloat16,
            use_cpu=ranks.device.type == "cpu",
            dataloader_pin_memory=False,
            save_strategy="no",
            logging_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **{CHECKPOINTING: settings.compute.gradient_checkpointing},
        )
        trainer = GRPOTrainer(
            model,
            lambda won, **_: won,
            config,
            train_dataset=Dataset.from_dict(
                {"prompt": [str(task) for task in range(work.tasks * iterations)]}
            ),
            processing_class=tokenizer,
            rollout_func=rollout,
        )
        trainer.remove_callback(PrinterCallback)
        with precision(model):  # the same products in the same precision, in generation too
            trainer.train()
    return {"seconds": now() - timed.pop("began"), **timed}


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def main(
    shape: Annotated[
        str | None, typer.Option(help=f"{', '.join(SHAPES)}. Default: 135m, and 7b on a GPU.")
    ] = None,
    tasks: Annotated[int | None, typer.Option(help="Default: 2, and 8 on a GPU.")] = None,
    attempts: Annotated[int | None, typer.Option(help="Default: 4, and 8 on a GPU.")] = None,
    turns: int = 15,
    prompt: int = 256,
    observation: int = 64,
    reply: int = 16,
    iterations: Annotated[
        int | None, typer.Option(help="The last is timed. Default: 1, and 2 on a GPU.")
    ] = None,
    trl_batch: Annotated[
        int | None, typer.Option(help="Episodes a backward pass. Default: 1, and 2 on a GPU.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json")] = False,
) -> None:
    quieten_libraries()
    ranks = Ranks()
    gpu = ranks.device.type == "cuda"
    sizes = tasks or (8 if gpu else 2), attempts or (8 if gpu else 4), turns, prompt, observation, reply
    work, iterations = Work(shape or ("7b" if gpu else "135m"), *sizes), iterations or 1 + gpu
    settings = Settings.model_validate(
        {
            "model": {"name": work.shape},
            "env": {
                "name": "__main__:Words",
                "max_steps": turns,
                "turns": turns,
                "prompt": prompt,
                "observation": observation,
            },
            "sampling": {"reply_tokens": reply - 1, "context_tokens": 2**15},
            "train": {"tasks": work.tasks, "attempts": work.attempts},
            "compute": {"batch_tokens": 4096 if gpu else 1024},
        }
    )
    sides = {"foresay": time_foresay(work, settings, ranks, iterations)}
    gc.collect()
    sides["trl"] = time_trl(work, settings, ranks, iterations, trl_batch or 1 + gpu)
    result: dict[str, Any] = {
        figure: {side: round(timed[figure], 2) for side, timed in sides.items()}
        for figure in ("seconds", "rollout", "tokens", "trained")
    }
    result |= {
        "speedup": round(sides["trl"]["seconds"] / sides["foresay"]["seconds"], 2),
        "work": asdict(work),
        "device": torch.cuda.get_device_name() if gpu else f"{torch.get_num_threads()} CPU threads",
        "dtype": str(choose_dtype(settings.model, ranks.device)),
    }
    print(json.dumps(result) if as_json else "\n".join(f"{key:8} {value}" for key, value in result.items()))


if __name__ == "__main__":
    typer.run(main)
