"""One iteration, rollout and update, through foresay's trainer and through TRL's GRPOTrainer.

Both sides get the same random weights, LoRA, precision and tokens a turn. No download is needed.
Each runs in a process of its own, which gives its start-up and its peak memory.
"""

import json
import multiprocessing
import os
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass, replace
from statistics import median
from tempfile import TemporaryDirectory
from typing import Annotated, Any

os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "TRL_EXPERIMENTAL_SILENCE": "1"}

import gymnasium
import numpy as np
import torch
import typer
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast, PrinterCallback

from foresay.common.ranks import Ranks
from foresay.config.settings import Settings
from foresay.policy.decoding.prompt import Prompt
from foresay.policy.engine.tree import grow_tree
from foresay.policy.loading import adapt, choose_dtype, precision
from foresay.policy.policy import Policy
from foresay.rl.advantages import Sample
from foresay.rl.learner import Learner
from foresay.rl.online import OnlineSource
from foresay.rl.train import iterate
from foresay.rollouts.env_pool import EnvPool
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
WORKS = {
    "default": {},
    "long": {"turns": 50},
    "uneven": {"uneven": True},
    "reasoning": {"turns": 3, "reply": 256},
}
PEAKS = {"H100": (989e12, 3.35e12), "H200": (989e12, 4.8e12)}  # SXM cards: dense bfloat16 FLOP/s, and bytes/s

Figures = dict[str, float]


@dataclass(frozen=True)
class Work:
    shape: str
    tasks: int
    attempts: int
    iterations: int
    turns: int = 15
    prompt: int = 256
    observation: int = 64
    reply: int = 16
    uneven: bool = False  # episodes last from an eighth of `turns` to all of them

    @property
    def env(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("turns", "prompt", "observation", "uneven")}

    @property
    def settings(self) -> Settings:
        return Settings.model_validate(
            {
                "model": {"name": self.shape},
                "env": {"name": "__main__:Words", "max_steps": self.turns, **self.env},
                "sampling": {"reply_tokens": self.reply - 1, "context_tokens": 2**15},
                "train": {"tasks": self.tasks, "attempts": self.attempts},
                "compute": {"batch_tokens": 4096 if torch.cuda.is_available() else 1024},
            }
        )


class Words(gymnasium.Env):
    """Random words. Attempts share the prompt and nothing else, and one in each two wins."""

    observation_space = action_space = gymnasium.spaces.Text(1)
    begun = 0

    def __init__(self, turns: int, prompt: int, observation: int, uneven: bool) -> None:
        self.turns, self.prompt, self.observation, self.uneven = turns, prompt, observation, uneven

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[str, dict]:
        Words.begun += 1
        self.number = Words.begun
        self.left = max(1, self.turns * (1 + 3 * self.number % 8) // 8) if self.uneven else self.turns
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


def make_learner(work: Work, settings: Settings, ranks: Ranks) -> Learner:
    model, prompt = make_model(work, settings, ranks.device), Prompt("", False, work.turns)
    policy = Policy(model, make_tokenizer(work), prompt, settings.sampling, settings.compute.batch_tokens)
    policy.chat.stop_tokens = frozenset()
    return Learner(policy, settings, ranks)


def time_foresay(work: Work) -> Figures:
    settings, ranks = work.settings, Ranks()
    learner = make_learner(work, settings, ranks)
    network, figures = learner.policy.network, {}
    learn, forward_cached, passes = learner.learn, network.forward_cached, []

    def counting(rows: list[Sample], episodes: int, iteration: int) -> Any:
        tree = grow_tree([np.array(row.turn.prompt + row.turn.reply) for row in rows])
        figures["tokens"] = sum(len(branch.tokens) for branch in tree)
        figures["distinct_tokens"] = sum(branch.unread for branch in tree)
        figures["trained"] = sum(len(row.turn.choices) for row in rows)
        return learn(rows, episodes, iteration)

    def timing(*arguments: Any) -> Any:
        began, result = now(), forward_cached(*arguments)
        passes.append(now() - began)
        return result

    learner.learn, network.forward_cached = counting, timing
    with EnvPool(settings.env, settings.compute) as envs:
        source, figures["ready"] = OnlineSource(settings, ranks, envs), time.time()
        for iteration in range(work.iterations):
            passes.clear()
            metrics = iterate(source, learner, iteration)[1]
    figures |= {"seconds": metrics["seconds"], "rollout": metrics["rollout_seconds"]}
    figures["cache_slots"], turn = network.cache.capacity, len(passes) // work.turns
    if work.turns > 2:  # the first turn also reads the prompt
        figures["last_turn_over_second"] = sum(passes[-turn:]) / sum(passes[turn : 2 * turn])

    # A floor for each: attention, the head and the cache's bytes are left out. LoRA needs no weight gradient.
    weights = sum(weight.numel() for weight in network.layers.parameters())
    flops = 4 * weights * figures["distinct_tokens"] / (figures["seconds"] - figures["rollout"])
    bandwidth = weights * network.base.dtype.itemsize / median(passes)
    figures |= {"update_tflops": flops / 1e12, "decode_gb_per_second": bandwidth / 1e9}
    for agent_config, (peak_flops, peak_bandwidth) in PEAKS.items():
        if agent_config in device_name():
            figures |= {"update_share": flops / peak_flops, "decode_share": bandwidth / peak_bandwidth}
    return figures


def time_trl(work: Work, batch: int, checkpointing: bool) -> Figures:
    """TRL as its docs have it for an environment: a `rollout_func` over `generate`, with an `env_mask`."""
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    from foresay.rl.sft import CHECKPOINTING

    settings, ranks, iterations = work.settings, Ranks(), work.iterations
    tokenizer, timed = make_tokenizer(work), {}

    def encode(texts: list[str]) -> torch.Tensor:
        return torch.tensor(
            tokenizer([text + " ?" * FOOTER for text in texts])["input_ids"], device=ranks.device
        )

    def rollout(prompts: list[str], trainer: GRPOTrainer) -> dict[str, Any]:
        timed.setdefault("ready", time.time())
        timed["began"] = now()
        envs = [Words(**work.env) for _ in prompts]
        tokens = encode([env.reset(seed=int(prompt))[0] for env, prompt in zip(envs, prompts, strict=True)])
        model, mask = trainer.accelerator.unwrap_model(trainer.model).eval(), []
        live, ended = list(range(len(envs))), {}
        while live:
            tokens = model.generate(
                input_ids=tokens,
                attention_mask=torch.ones_like(tokens),
                do_sample=True,
                top_k=None,
                min_new_tokens=work.reply,
                max_new_tokens=work.reply,
                use_cache=True,
            )
            mask, going = [*mask, *[1] * work.reply], {}
            for row, reply in enumerate(tokenizer.decode(tokens[:, -work.reply :])):
                observation, _, over, _, info = envs[live[row]].step(reply)
                if over:
                    ended[live[row]] = tokens[row].tolist(), mask, float(info["success"])
                else:
                    going[row] = observation
            if live := [live[row] for row in going]:
                tokens = torch.cat([tokens[list(going)], encode(list(going.values()))], dim=1)
                mask = [*mask, *[0] * work.observation]
        model.train()
        rows, masks, won = zip(*(ended[episode] for episode in range(len(envs))), strict=True)
        timed.update(rollout=now() - timed["began"], tokens=sum(map(len, rows)), trained=sum(map(sum, masks)))
        return {
            "prompt_ids": [row[: work.prompt] for row in rows],
            "completion_ids": [row[work.prompt :] for row in rows],
            "logprobs": None,
            "env_mask": list(masks),
            "won": list(won),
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
            **{CHECKPOINTING: checkpointing},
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


def time_trl_at_its_best(work: Work) -> Figures:
    """On a GPU, the fastest of the settings that fit. On a CPU, an episode a pass, so that it pads nothing."""
    if not torch.cuda.is_available():
        return alone(time_trl, work, 1, False)
    fitting = []
    for checkpointing in (False, True):
        for batch in (size for size in (8, 4, 2, 1) if work.tasks * work.attempts % size == 0):
            try:
                fitting.append(alone(time_trl, work, batch, checkpointing) | {"batch": batch})
                break
            except torch.OutOfMemoryError:
                continue
    return min(fitting, key=lambda figures: figures["seconds"])


def alone(side: Callable[..., Figures], *arguments: Any) -> Figures:
    began = time.time()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        figures = process.submit(_with_peak_memory, side, *arguments).result()
    start_up = figures.pop("ready") - began
    return figures | {"update": figures["seconds"] - figures["rollout"], "start_up": start_up}


def _with_peak_memory(side: Callable[..., Figures], *arguments: Any) -> Figures:
    quieten_libraries()
    figures, on_gpu = side(*arguments), torch.cuda.is_available()
    peak = (
        torch.cuda.max_memory_allocated()
        if on_gpu
        else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
    )
    return figures | {"peak_gib": peak / 2**30}


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def device_name() -> str:
    return (
        torch.cuda.get_device_name()
        if torch.cuda.is_available()
        else f"{torch.get_num_threads()} CPU threads"
    )


def compare(work: Work, trl_batch: int | None) -> dict[str, Any]:
    sides = {"foresay": alone(time_foresay, work)}
    sides["trl"] = alone(time_trl, work, trl_batch, False) if trl_batch else time_trl_at_its_best(work)
    figures = {
        figure: {side: round(timed[figure], 2) for side, timed in sides.items() if figure in timed}
        for figure in sides["foresay"] | sides["trl"]
    }
    return figures | {
        "speedup": round(sides["trl"]["seconds"] / sides["foresay"]["seconds"], 2),
        "work": asdict(work),
        "device": device_name(),
        "dtype": str(choose_dtype(work.settings.model, Ranks().device)),
    }


def main(
    work: Annotated[str, typer.Option(help=f"Any of {','.join(WORKS)}, or all.")] = "default",
    shape: Annotated[
        str | None, typer.Option(help=f"Any of {','.join(SHAPES)}. Default: 135m, and 7b on a GPU.")
    ] = None,
    tasks: Annotated[int | None, typer.Option(help="Default: 2, and 8 on a GPU.")] = None,
    attempts: Annotated[int | None, typer.Option(help="Default: 4, and 8 on a GPU.")] = None,
    turns: int | None = None,
    prompt: int | None = None,
    observation: int | None = None,
    reply: int | None = None,
    iterations: Annotated[
        int | None, typer.Option(help="The last is timed. Default: 1, and 2 on a GPU.")
    ] = None,
    trl_batch: Annotated[
        int | None, typer.Option(help="Episodes a backward pass. Default: its best.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="A line for each work and shape.")] = False,
) -> None:
    gpu = torch.cuda.is_available()
    sizes = tasks or (8 if gpu else 2), attempts or (8 if gpu else 4), iterations or 1 + gpu
    given = {"turns": turns, "prompt": prompt, "observation": observation, "reply": reply}
    for each_shape in (shape or ("7b" if gpu else "135m")).split(","):
        for name in WORKS if work == "all" else work.split(","):
            chosen = Work(each_shape, *sizes, **WORKS[name])
            result = compare(replace(chosen, **{key: size for key, size in given.items() if size}), trl_batch)
            lines = "".join(f"{key:22} {value}\n" for key, value in result.items())
            print(json.dumps(result) if as_json else lines, flush=True)


if __name__ == "__main__":
    typer.run(main)
