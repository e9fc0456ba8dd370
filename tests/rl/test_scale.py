"""Several processes and machines, full fine-tuning, and fitting a card's memory."""

import os
import re
import shutil
import signal
import subprocess
import sys
from math import inf
from pathlib import Path

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import foresay
from foresay.common.errors import InputError
from foresay.common.ranks import Ranks, _runs_on_cpu, plan_moves
from foresay.episodes.jsonl import read_episodes
from foresay.policy.engine.packed import PackedNetwork
from foresay.rl import sft as warm_start
from foresay.rl.optimizer import AdamWWithEMA
from foresay.rollouts.loading import load_agent
from tests import tiny
from tests.conftest import WARM
from tests.rl.runs import (
    arguments,
    assert_same_weights,
    await_iteration,
    checkpoints,
    command,
    free_port,
    metrics,
    played,
    weights,
)

ROOT = Path(__file__).parents[2]
ON_CPU = {"CUDA_VISIBLE_DEVICES": ""}
UNEVEN = {"env.name": "tests.toy:Treadmill", "train.tasks": 3, "compute.batch_tokens": 300}
FULL = {"model.tuning": "full", "train.learning_rate": 1e-4}


def accelerate(file, *options):
    return "-m", "accelerate.commands.launch", "--config_file", ROOT / "launch" / file, *options


def test_two_ranks_with_uneven_episodes_make_the_update_of_one(tiny_preset, tmp_path):
    launcher = accelerate("one-machine.yaml", "--num_processes", "2", "--main_process_port", free_port())
    ended = subprocess.run(
        command(tiny_preset, tmp_path / "two", WARM | UNEVEN, *launcher),
        env=os.environ | ON_CPU,
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert ended.returncode == 0, ended.stderr
    assert ended.stdout.count("ECE") == 1
    one = foresay.train(tiny_preset, tmp_path / "one", WARM | UNEVEN).path
    assert {len(replies) for _, replies in played(one)} == {1, 6}
    assert played(tmp_path / "two", "*") == played(one, "*")
    assert_same_weights(tmp_path / "two", one)
    # AdamW's step hides the gradient's scale, so that is compared too.
    for figure in ("grad_norm", "confidence_loss"):
        together, alone = ([row[figure] for row in metrics(run)] for run in (tmp_path / "two", one))
        assert together == pytest.approx(alone, rel=1e-3) and max(map(abs, alone)) > 0.01
    assert all(0 < row["waiting_seconds"] < row["seconds"] for row in metrics(tmp_path / "two"))


@pytest.fixture
def slurm(tmp_path):
    """Starts the Slurm example as two machines on loopback. Gives the job and its two training processes."""
    tools, jobs = tmp_path / "bin", []
    tools.mkdir()
    (tools / "scontrol").write_text("#!/bin/sh\necho 127.0.0.1; echo 127.0.0.1")
    (tools / "srun").write_text(
        '#!/bin/bash\nshift\nSLURM_NODEID=1 "$@" &\nSLURM_NODEID=0 "$@"\nc=$?; wait; exit $c'
    )
    for tool in tools.iterdir():
        tool.chmod(0o755)

    def start(preset, run, overrides, until):
        job = {"SLURM_JOB_NODELIST": "n[1-2]", "SLURM_JOB_NUM_NODES": "2", "SLURM_GPUS_ON_NODE": "1"}
        job |= {
            "MASTER_PORT": free_port(),
            "PATH": f"{tools}:{Path(sys.executable).parent}:{os.environ['PATH']}",
        }
        process = subprocess.Popen(
            ["launch/slurm.sh", *arguments(preset, run, overrides)],
            cwd=ROOT,
            env=os.environ | ON_CPU | job,
            stderr=subprocess.PIPE,
            text=True,
        )
        jobs.append(process)
        await_iteration(run, until, process)
        family = psutil.Process(process.pid).children(recursive=True)
        return process, {int(p.environ()["RANK"]): p for p in family if "RANK" in p.environ()}

    yield start
    for job in jobs:
        job.kill()


def test_a_full_fine_tune_on_two_machines_stops_before_its_time_limit_and_resumes_on_one(
    tiny_preset, tmp_path, slurm
):
    overrides = FULL | UNEVEN | {"train.iterations": 10, "log.checkpoint_every": 100}
    job, ranks = slurm(tiny_preset, run := tmp_path / "two", overrides, until=3)
    # Without `B:`, Slurm sends this to each machine's task, which is accelerate, and spares the script.
    [warning] = re.findall(r"#SBATCH --signal=(\w+)@\d+", (ROOT / "launch" / "slurm.sh").read_text())
    for rank in ranks.values():
        rank.parent().send_signal(signal.Signals[f"SIG{warning}"])
    assert "add --resume" in job.communicate(timeout=200)[1]
    [done] = checkpoints(run)
    assert 3 <= done == len(metrics(run)) < 10

    parts = [load_file(path) for path in (run / "checkpoints").glob("*/optimizer-*")]
    sizes = [sum(tensor.numel() for tensor in part.values()) for part in parts]
    assert not parts[0].keys() & parts[1].keys() and min(sizes) > 0.4 * sum(sizes)

    foresay.train(tiny_preset, run, overrides, resume=True)
    one = foresay.train(tiny_preset, tmp_path / "one", overrides).path
    assert played(run) == played(one)
    assert_same_weights(run, one)


def test_two_machines_take_up_a_run_of_one_and_end_with_an_error_when_a_rank_dies(
    tiny_preset, tmp_path, slurm
):
    """There are fewer tasks than ranks, as when a `paper-*` preset runs on eight GPUs."""
    few = {"train.tasks": 1, "train.attempts": 8, "compute.batch_tokens": 150, "reward.design": "paper"}
    run = foresay.train(tiny_preset, tmp_path / "run", few | {"train.iterations": 2}).path
    longer = few | {"train.iterations": 1000, "log.keep_checkpoints": 1000}
    job, ranks = slurm(tiny_preset, run, longer, until=5)
    ranks[1].send_signal(signal.SIGKILL)
    assert "error: Lost contact with another process" in job.communicate(timeout=200)[1]
    assert job.returncode != 0
    one = foresay.train(tiny_preset, tmp_path / "one", few).path
    assert metrics(one)[3]["grad_norm"] > 0.01
    fourth = [weights(each, "checkpoints/000004") for each in (run, one)]
    torch.testing.assert_close(*fourth, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    "name, value", [("USE_DEEPSPEED", "true"), ("MIXED_PRECISION", "fp16"), ("DYNAMO_BACKEND", "INDUCTOR")]
)
def test_a_launch_that_cannot_be_served_is_refused_before_anything_is_written(
    tiny_preset, tmp_path, monkeypatch, name, value
):
    monkeypatch.setenv(f"ACCELERATE_{name}", value)
    with pytest.raises(InputError, match="Launch with --"):
        foresay.train(tiny_preset, tmp_path / "run")
    assert not (tmp_path / "run").exists()


ACCELERATE = {"ACCELERATE_MIXED_PRECISION": "no", "LOCAL_WORLD_SIZE": "8"}
TORCHRUN = {"LOCAL_WORLD_SIZE": "8"}


@pytest.mark.parametrize(
    "launch, cuda_build, gpus, device",
    [
        (ACCELERATE, False, 0, None),
        (ACCELERATE, True, 0, None),
        (ACCELERATE, True, 4, None),
        (TORCHRUN, True, 0, None),
        (ACCELERATE, True, 8, "cuda"),
        (ACCELERATE | ON_CPU, True, 0, "cpu"),
        (ACCELERATE | {"ACCELERATE_USE_CPU": "True"}, True, 8, "cpu"),
        (TORCHRUN, False, 0, "cpu"),
        ({}, True, 0, "cpu"),
    ],
)
def test_a_launch_for_gpus_is_refused_without_them(monkeypatch, launch, cuda_build, gpus, device):
    monkeypatch.setattr(os, "environ", launch)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: cuda_build)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    if device:
        assert _runs_on_cpu() == (device == "cpu")
    else:
        with pytest.raises(InputError, match=f"8 processes .* {gpus} GPUs"):
            Ranks()


@pytest.mark.parametrize("chosen, policy", [({}, "PASSIVE"), ({"OMP_WAIT_POLICY": "ACTIVE"}, "ACTIVE")])
def test_idle_threads_sleep_unless_the_user_says_otherwise(chosen, policy):
    script = "import foresay, os, sys; print(os.environ['OMP_WAIT_POLICY'], 'torch' in sys.modules)"
    env = {name: value for name, value in os.environ.items() if name != "OMP_WAIT_POLICY"} | chosen
    assert subprocess.check_output([sys.executable, "-c", script], env=env, text=True) == f"{policy} False\n"


@given(st.lists(st.lists(st.integers(0, 100), max_size=8), min_size=1, max_size=6))
def test_moving_work_leaves_no_process_more_than_one_piece_ahead(costs):
    loads = [sum(own) for own in costs]
    before = max(loads)
    for (source, place), target in plan_moves(costs).items():
        loads[source] -= costs[source][place]
        loads[target] += costs[source][place]
    assert max(loads) <= before
    assert max(loads) - min(loads) <= max(max(own, default=0) for own in costs)


def test_a_checkpoint_of_two_ranks_that_each_owned_whole_weights_is_taken_up_whole(tiny_model, tmp_path):
    """Runs of format 2 saved their optimiser so."""
    run = shutil.copytree(ROOT / "tests" / "samples" / "run-v2", tmp_path / "run")
    for file in run.rglob("*.json"):
        file.write_text(file.read_text().replace('"tiny-model"', f'"{tiny_model}"'))
    foresay.train(run / "settings.json", run, resume=True)
    assert_one_step_apart(*sorted((run / "checkpoints").iterdir()))


def assert_one_step_apart(*checkpoints):
    """The second one's AdamW moments and EMA follow from the first one's, by the third step's gradient."""
    old, new = (
        {k: v for f in each.glob("optimizer*") for k, v in load_file(f).items()} for each in checkpoints
    )
    assert old.keys() == new.keys() and old
    for name in {key.partition("/")[0] for key in old}:
        was, now = (
            {key.partition("/")[2]: v for key, v in s.items() if key.startswith(f"{name}/")}
            for s in (old, new)
        )
        assert (was["step"], now["step"]) == (2, 3)
        gradient = (now["exp_avg"] - 0.9 * was["exp_avg"]) / 0.1
        squares = 0.999 * was["exp_avg_sq"] + 0.001 * gradient**2
        torch.testing.assert_close(now["exp_avg_sq"], squares, rtol=1e-3, atol=1e-16)
        torch.testing.assert_close(now["mean"], was["mean"].lerp(now["weight"], 4 / 6))
        assert (now["weight"] - was["weight"]).abs().max() < 2e-3


def test_updates_too_small_for_bfloat16_add_up():
    weight = torch.nn.Parameter(torch.ones(4, dtype=torch.bfloat16))
    optimizer = AdamWWithEMA({"w": weight}, Ranks())
    for _ in range(250):
        optimizer.zero_gradients()
        weight.sum().backward()
        optimizer.step(1e-3, max_norm=1.0)
    assert weight.tolist() == [0.75] * 4


def test_a_full_fine_tune_moves_every_weight_and_loads_anywhere(tiny_preset, tmp_path):
    run = foresay.train(tiny_preset, tmp_path / "run", WARM | FULL).path
    model, base = AutoModelForCausalLM.from_pretrained(run / "adapter" / "policy"), tiny.base_model()
    assert AutoTokenizer.from_pretrained(run / "adapter" / "policy").chat_template
    assert not any(torch.equal(*pair) for pair in zip(model.parameters(), base.parameters(), strict=True))
    assert metrics(run)[0]["kl"] == pytest.approx(0, abs=1e-9)

    agent = foresay.Agent.load(run)
    [[answer]] = tiny.converse(load_agent(run / "adapter"), [["Room."]])
    sampled = torch.tensor([choice.logprob for choice in answer.turn.choices])
    torch.testing.assert_close(tiny.plain_logprobs(model, answer.turn), sampled, atol=1e-4, rtol=0)
    before, after = (
        next(read_episodes(run / "episodes" / name)) for name in ("test-before.jsonl", "test.jsonl")
    )
    assert before.provenance.model != after.provenance.model == agent.provenance.model
    foresay.rollout(run, run / "episodes" / "again.jsonl")
    assert played(run, "again.jsonl") == played(run, "test.jsonl")


def test_a_warm_start_trains_on_every_sequence_of_episodes_whose_context_overflows(
    tiny_preset, tmp_path, monkeypatch
):
    made, seen, to_examples, score = [], set(), warm_start.to_examples, warm_start.score

    def making(*arguments):
        made.append(to_examples(*arguments))
        return made[-1]

    def seeing(network, turns, temperature):
        seen.update(tuple(map(turn.token_of, turn.choices)) for turn in turns)
        return score(network, turns, temperature)

    monkeypatch.setattr(warm_start, "to_examples", making)
    monkeypatch.setattr(warm_start, "score", seeing)
    long = {"env.name": "tests.toy:Treadmill", "sampling.context_tokens": 256, "confidence.adapter": False}
    foresay.train(tiny_preset, tmp_path, WARM | long | {"train.iterations": 0, "test.before": False})
    targets = {tuple(label for label in each["labels"] if label >= 0) for episode in made for each in episode}
    assert len(made) == 12 and len(targets) > 18 and targets <= seen


def gpu_that_holds(monkeypatch, episodes, tokens):
    """Runs out of memory as CUDA does, midway, beyond so many episodes at once or tokens kept for a backward pass."""
    forward, forward_cached = PackedNetwork.forward, PackedNetwork.forward_cached

    def limited_forward(self, packing):
        states = forward(self, packing)
        if torch.is_grad_enabled() and len(states) / (10 if self.checkpointing else 1) > tokens:
            raise torch.OutOfMemoryError
        return states

    def limited_forward_cached(self, sequences, handles):
        # The confidence adapter reads all of an episode's steps at once, and they share their tokens.
        texts = [sequence.tobytes() for sequence in sequences]
        if (
            sum(not any(other != text and other.startswith(text) for other in texts) for text in texts)
            > episodes
        ):
            raise torch.OutOfMemoryError
        return forward_cached(self, sequences, handles)

    monkeypatch.setattr(PackedNetwork, "forward", limited_forward)
    monkeypatch.setattr(PackedNetwork, "forward_cached", limited_forward_cached)


@pytest.mark.parametrize("tokens, checkpointing", [(10**6, False), (100, True)])
def test_a_small_gpu_gives_the_same_run_and_checkpoints_only_if_it_must(
    tiny_preset, tiny_run, tmp_path, monkeypatch, caplog, tokens, checkpointing
):
    gpu_that_holds(monkeypatch, episodes=5, tokens=tokens)
    assert_same_weights(foresay.train(tiny_preset, tmp_path, WARM).path, tiny_run)
    said = caplog.text
    assert "compute.batch_episodes=4" in said
    assert ("compute.gradient_checkpointing=true" in said) == checkpointing


@pytest.mark.parametrize("asked", [False, True])
def test_the_warm_start_fits_a_small_gpu_by_checkpointing_and_learns_the_same(
    tiny_preset, tiny_run, tmp_path, monkeypatch, caplog, asked
):
    score, room, kept = warm_start.score, [inf], []

    def on_the_gpu(*arguments, **options):
        def keep(tensor):
            kept[-1] += tensor.numel()
            if kept[-1] > room[0]:
                raise torch.OutOfMemoryError
            return tensor

        kept.append(0)
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            return score(*arguments, **options)

    monkeypatch.setattr(warm_start, "score", on_the_gpu)
    alone = WARM | {"train.iterations": 0, "compute.batch_tokens": 1}
    foresay.train(tiny_preset, tmp_path / "roomy", alone)
    room[0] = max(kept) / 2  # of what one episode keeps for its backward pass
    run = foresay.train(tiny_preset, tmp_path / "small", alone | {"compute.gradient_checkpointing": asked})
    assert ("Going on with compute.gradient_checkpointing=true" in caplog.text) != asked
    learnt = [weights(each, "warm-start") for each in (run.path, tiny_run)]
    torch.testing.assert_close(*learnt, atol=1e-5, rtol=0)


def test_whoever_may_read_a_runs_settings_may_read_its_weights(tiny_run):
    saved = [tiny_run / "settings.json", *tiny_run.rglob("*.safetensors")]
    assert len(saved) > 3 and len({path.stat().st_mode for path in saved}) == 1


def test_a_gpu_that_is_too_small_names_the_settings_and_loses_no_checkpoint(
    tiny_preset, tmp_path, monkeypatch
):
    foresay.train(tiny_preset, tmp_path, {"train.iterations": 2})
    gpu_that_holds(monkeypatch, episodes=100, tokens=1)
    with pytest.raises(InputError, match=r"sampling\.context_tokens"):
        foresay.train(tiny_preset, tmp_path, resume=True)
    assert checkpoints(tmp_path) == [1, 2]
