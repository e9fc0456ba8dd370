"""One iteration, rollout and update, through foresay's trainer and through TRL's GRPOTrainer.

Both sides get the same random weights, LoRA, precision and tokens a turn. No download is needed.
Each runs in a process of its own, which gives its start-up and its peak memory.
"""

import json
import multiprocessing
import os
import resource
import sys
import time
import zlib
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
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    PreTrainedTokenizerFast,
    PrinterCallback,
    TrainerCallback,
)

from foresay.common.ranks import Ranks
from foresay.config.settings import Settings
from foresay.policy.confidence.policy import ConfidencePolicy
from foresay.policy.decoding.prompt import Prompt
from foresay.policy.engine.tree import grow_tree
from foresay.policy.loading import adapt, choose_dtype, precision
from foresay.policy.scoring import read_tokens
from foresay.rl.advantages import Sample
from foresay.rl.online import OnlineSource
from foresay.rl.trainer import Trainer
from foresay.rollouts.env_pool import EnvPool
from foresay.rollouts.loading import reset_confidence
from foresay.scripts.options import set_up_libraries

SIZES = (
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
# foresay adds "Steps left: N" to each observation and two tags to each action. Both count as observation.
FOOTER = 4 + 2
ACTIONS = [f"w{verb} w{noun}" for noun in (10, 11, 12) for verb in (2, 3)]
WORKS = {
    "default": {},
    "long": {"turns": 50},
    "uneven": {"uneven": True},
    "reasoning": {"turns": 3, "reply": 256},
    "held": {"held": True, "reply": 2},
}
PEAKS = {"H100": (989e12, 3.35e12), "H200": (989e12, 4.8e12)}  # SXM: dense bfloat16 FLOP/s, and bytes/s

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
    uneven: bool = False  # Episodes last from an eighth of `turns` to all of them.
    held: bool = False  # As in the presets: listed actions, observations of varying length, and shared turns.

    @property
    def env(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("turns", "prompt", "observation", "uneven", "held")}

    @property
    def settings(self) -> Settings:
        return Settings.model_validate(
            {
                "model": {"name": self.shape},
                "env": {"name": "__main__:Words", "max_steps": self.turns, **self.env},
                "sampling": {"reply_tokens": self.reply, "context_tokens": 2**15},
                "train": {"tasks": self.tasks, "attempts": self.attempts},
                "compute": {"batch_tokens": 4096 if torch.cuda.is_available() else 1024, "workers": False},
            }
        )


class Words(gymnasium.Env):
    """Random words. One attempt in each two wins. They share only the prompt, unless the actions are `held`."""

    observation_space = action_space = gymnasium.spaces.Text(1)
    begun = 0

    def __init__(self, turns: int, prompt: int, observation: int, uneven: bool, held: bool) -> None:
        self.turns, self.prompt, self.observation = turns, prompt, observation
        self.uneven, self.held = uneven, held

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[str, dict]:
        Words.begun += 1
        self.number, self.history = Words.begun, [seed or 0]
        self.left = max(1, self.turns * (1 + 3 * self.number % 8) // 8) if self.uneven else self.turns
        return self._words(np.random.default_rng(self.history), self.prompt), self._info()

    def step(self, action: str) -> tuple[str, float, bool, bool, dict]:
        self.left -= 1
        self.history.append(zlib.crc32(action.encode()) if self.held else self.number)
        rng = np.random.default_rng(self.history)
        length = (
            rng.integers(self.observation // 4, self.observation * 7 // 4 + 1)
            if self.held
            else self.observation
        )
        won = not self.left and self.number % 2 == 0
        return self._words(rng, length), 0.0, not self.left, False, self._info() | {"success": won}

    def _info(self) -> dict:
        """The first third of the turns offer only two actions, so that attempts stay together for a while."""
        early = len(self.history) <= self.turns // 3
        return {"admissible": ACTIONS[:2] if early else ACTIONS} if self.held else {}

    def _words(self, rng: np.random.Generator, count: int) -> str:
        return " ".join(f"w{word}" for word in rng.integers(2, 4096, max(1, count - FOOTER)))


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


def make_base(work: Work, settings: Settings, device: torch.device) -> Any:
    family, sizes, vocabulary, tied = SHAPES[work.shape]
    config = AutoConfig.for_model(
        family,
        vocab_size=vocabulary,
        tie_word_embeddings=tied,
        max_position_embeddings=2**15,
        bos_token_id=0,
        eos_token_id=0,
        **dict(zip(SIZES, sizes, strict=True)),
    )
    torch.manual_seed(0)
    with device:
        return AutoModelForCausalLM.from_config(config, dtype=choose_dtype(settings.model, device))


def make_policy(work: Work, settings: Settings, ranks: Ranks) -> ConfidencePolicy:
    """As the default settings have it, with a confidence adapter. TRL has no such work to do."""
    model = adapt(make_base(work, settings, ranks.device), settings.model)
    prompt = Prompt("", False, work.turns)
    policy = ConfidencePolicy(
        model, make_tokenizer(work), prompt, settings.sampling, settings.compute.batch_tokens
    )
    reset_confidence(policy, settings)
    policy.chat.stop_tokens = frozenset()
    return policy


def time_foresay(work: Work) -> Figures:
    settings, ranks, figures = work.settings, Ranks(), {}
    with EnvPool(settings.env, settings.compute) as envs:
        trainer = Trainer(OnlineSource(settings, ranks, envs), make_policy(work, settings, ranks))
        network, passes = trainer.policy.network, []
        update, forward_cached = trainer.learner.update, network.forward_cached

        def counting(samples: list[Sample], episodes: int, iteration: int) -> Any:
            tree = grow_tree([read_tokens(sample.turn) for sample in samples])
            figures["tokens"] = sum(len(branch.tokens) for branch in tree)
            figures["distinct_tokens"] = sum(branch.unread for branch in tree)
            figures["trained"] = sum(len(sample.turn.choices) for sample in samples)
            return update(samples, episodes, iteration)

        def timing(*arguments: Any) -> Any:
            began, result = now(), forward_cached(*arguments)
            passes.append(now() - began)
            return result

        trainer.learner.update, network.forward_cached = counting, timing
        figures["ready"] = time.time()
        for iteration in range(work.iterations):
            passes.clear()
            began = time.process_time()
            metrics = trainer.iterate(iteration)[1]
    figures["cpu_seconds"] = time.process_time() - began
    if graphs := network.graphs:
        figures["share_in_graphs"] = graphs.replayed / (graphs.replayed + graphs.eager)
    figures |= {"seconds": metrics["seconds"], "rollout": metrics["rollout_seconds"]}
    figures["cache_slots"], turn = network.cache.capacity, len(passes) // work.turns
    if work.turns > 2:  # The first turn also reads the prompt.
        figures["last_turn_over_second"] = sum(passes[-turn:]) / sum(passes[turn : 2 * turn])

    # A floor for each: attention, the head and the cache's bytes are left out. LoRA needs no weight gradient.
    weights = sum(weight.numel() for weight in network.layers.parameters())
    flops = 4 * weights * figures["distinct_tokens"] / (figures["seconds"] - figures["rollout"])
    bandwidth = weights * network.base.dtype.itemsize / median(passes)
    figures |= {"update_tflops": flops / 1e12, "decode_gb_per_second": bandwidth / 1e9}
    for gpu, (peak_flops, peak_bandwidth) in PEAKS.items():
        if gpu in device_name():
            figures |= {"update_share": flops / peak_flops, "decode_share": bandwidth / peak_bandwidth}
    return figures


def time_trl(work: Work, batch: int, checkpointing: bool, vllm: bool = False) -> Figures:
    """TRL as its docs have it for an environment: a `rollout_func` that plays the turns, with an `env_mask`."""
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    # transformers renamed this setting within the range of releases that we support.
    prefix = "activation" if hasattr(GRPOConfig, "activation_checkpointing") else "gradient"
    settings, ranks, iterations = work.settings, Ranks(), work.iterations
    tokenizer, timed = make_tokenizer(work), {}

    class Clock(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            timed.setdefault("ready", time.time())
            timed.update(began=now(), cpu_began=time.process_time())

    def encode(observation: str) -> list[int]:
        return tokenizer.encode(observation + " ?" * FOOTER)

    def generate(rows: list[list[int]], trainer: GRPOTrainer) -> list[list[int]]:
        if vllm:
            return trainer.vllm_generation.generate(prompts=rows, images=None, num_generations=1)[1]
        padded = tokenizer.pad({"input_ids": rows}, padding_side="left", return_tensors="pt").to(ranks.device)
        model = trainer.accelerator.unwrap_model(trainer.model).eval()
        lengths = {"min_new_tokens": work.reply, "max_new_tokens": work.reply}
        tokens = model.generate(**padded, **lengths, do_sample=True, top_k=None, use_cache=True)
        model.train()
        return tokens[:, -work.reply :].tolist()

    def rollout(prompts: list[str], trainer: GRPOTrainer) -> dict[str, Any]:
        envs = [Words(**work.env) for _ in prompts]
        rows = [encode(env.reset(seed=int(prompt))[0]) for env, prompt in zip(envs, prompts, strict=True)]
        masks, won, live = [[] for _ in envs], {}, list(range(len(envs)))
        while live := [episode for episode in live if episode not in won]:
            for episode, reply in zip(live, generate([rows[each] for each in live], trainer), strict=True):
                observation, _, over, _, info = envs[episode].step(tokenizer.decode(reply))
                seen = [] if over else encode(observation)
                rows[episode] = [*rows[episode], *reply, *seen]
                masks[episode] += [1] * len(reply) + [0] * len(seen)
                if over:
                    won[episode] = float(info["success"])
        timed.update(rollout=now() - timed["began"], tokens=sum(map(len, rows)), trained=sum(map(sum, masks)))
        return {
            "prompt_ids": [row[: work.prompt] for row in rows],
            "completion_ids": [row[work.prompt :] for row in rows],
            "logprobs": None,
            "env_mask": masks,
            "won": [won[episode] for episode in range(len(envs))],
        }

    base, longest = make_base(work, settings, ranks.device), work.turns * (work.reply + 2 * work.observation)
    with TemporaryDirectory() as scratch:
        engine = {}
        if vllm:  # It runs in this process, and loads the model from a folder.
            base.save_pretrained(scratch)
            tokenizer.save_pretrained(scratch)
            base.name_or_path = base.config.name_or_path = scratch
            engine = {
                "use_vllm": True,
                "vllm_mode": "colocate",
                "vllm_max_model_length": work.prompt + longest,
                "vllm_importance_sampling_correction": False,  # It would cost TRL a further forward pass.
                "generation_kwargs": {"max_tokens": work.reply, "ignore_eos": True},
            }
        model = adapt(base, settings.model)
        config = GRPOConfig(
            scratch,
            max_steps=iterations,
            num_generations=work.attempts,
            per_device_train_batch_size=batch,
            gradient_accumulation_steps=work.tasks * work.attempts // batch,
            max_completion_length=longest,
            bf16=model.dtype == torch.bfloat16,
            use_cpu=ranks.device.type == "cpu",
            dataloader_pin_memory=False,
            save_strategy="no",
            logging_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **{f"{prefix}_checkpointing": checkpointing},
            **engine,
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
            callbacks=[Clock()],
        )
        trainer.remove_callback(PrinterCallback)
        with precision(model):  # The same products in the same precision, in generation too.
            trainer.train()
    seconds, cpu_seconds = now() - timed.pop("began"), time.process_time() - timed.pop("cpu_began")
    return {"seconds": seconds, "cpu_seconds": cpu_seconds, **timed}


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
    set_up_libraries()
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


def compare(work: Work, trl: bool, trl_batch: int | None, vllm: bool) -> dict[str, Any]:
    sides, ratios = {"foresay": alone(time_foresay, work)}, {}
    if trl:
        sides["trl"] = alone(time_trl, work, trl_batch, False) if trl_batch else time_trl_at_its_best(work)
        ratios["speedup"] = sides["trl"]["seconds"] / sides["foresay"]["seconds"]
    if trl and vllm:
        try:
            sides["trl_vllm"] = alone(time_trl, work, trl_batch or sides["trl"].get("batch", 1), False, True)
            ratios["speedup_over_vllm"] = sides["trl_vllm"]["seconds"] / sides["foresay"]["seconds"]
        except Exception as error:  # The other two sides' figures still stand.
            print(f"TRL with vLLM did not run: {type(error).__name__}: {error}", file=sys.stderr)
    figures = {
        figure: {side: round(timed[figure], 2) for side, timed in sides.items() if figure in timed}
        for figure in sides["foresay"] | sides.get("trl", {})
    }
    return figures | {
        **{name: round(ratio, 2) for name, ratio in ratios.items()},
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
    trl: Annotated[bool, typer.Option(help="--no-trl times foresay alone.")] = True,
    trl_batch: Annotated[
        int | None, typer.Option(help="Episodes a backward pass. Default: its best.")
    ] = None,
    vllm: Annotated[bool, typer.Option(help="Also time TRL with vLLM in its process. Needs a GPU.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="A line for each work and shape.")] = False,
) -> None:
    gpu = torch.cuda.is_available()
    sizes = tasks or (8 if gpu else 2), attempts or (8 if gpu else 4), iterations or 1 + gpu
    given = {"turns": turns, "prompt": prompt, "observation": observation, "reply": reply}
    for each_shape in (shape or ("7b" if gpu else "135m")).split(","):
        for name in WORKS if work == "all" else work.split(","):
            chosen = Work(each_shape, *sizes, **WORKS[name])
            chosen = replace(chosen, **{key: size for key, size in given.items() if size})
            result = compare(chosen, trl, trl_batch, vllm)
            lines = "".join(f"{key:22} {value}\n" for key, value in result.items())
            print(json.dumps(result) if as_json else lines, flush=True)


if __name__ == "__main__":
    typer.run(main)
