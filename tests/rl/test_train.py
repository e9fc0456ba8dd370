"""Whole runs: their folder, resuming, several processes, and what comes out."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time

import pytest
import torch
from filelock import FileLock
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import foresay
from foresay.episodes.errors import InputError
from foresay.episodes.jsonl import read_episodes
from tests import tiny, toy
from tests.rl.conftest import WARM


def weights(run, folder="adapter"):
    return load_file(run / folder / "adapter_model.safetensors")


def assert_same_weights(first, second, atol=1e-5):
    torch.testing.assert_close(weights(first), weights(second), atol=atol, rtol=0)


def played(run, pattern="train-*"):
    files = sorted((run / "episodes").glob(pattern))
    return [(e.task_id, [step.reply for step in e.steps]) for file in files for e in read_episodes(file)]


def metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def arguments(preset, run, overrides):
    return [str(preset), "--out", str(run), *(f"--set={key}={value}" for key, value in overrides.items())]


def test_a_run_leaves_its_settings_versions_metrics_episodes_and_adapter(tiny_run):
    assert json.loads((tiny_run / "settings.json").read_text())["settings"]["warmup"]["steps"] == 3
    assert json.loads((tiny_run / "versions.json").read_text())["torch"] == torch.__version__
    rows = metrics(tiny_run)
    assert [row["iteration"] for row in rows] == [1, 2, 3, 4]
    assert all(row["logprob_gap"] < 1e-5 and 0 <= row["tied_groups"] <= 1 for row in rows)
    assert rows[0]["kl"] == pytest.approx(0, abs=1e-9)
    assert sorted(path.name for path in (tiny_run / "checkpoints").iterdir()) == ["000003", "000004"]
    trained, tested = (
        {task for task, _ in played(tiny_run, pattern)} for pattern in ("train-*", "test.jsonl")
    )
    assert (len(trained), len(tested), trained & tested) == (16, 4, set())
    assert not [path for path in tiny_run.rglob("*") if path.suffix in (".bin", ".pt", ".pkl", ".partial")]


def test_plain_transformers_and_agent_load_give_the_trained_policy(tiny_run):
    model = AutoPeftModelForCausalLM.from_pretrained(tiny_run / "adapter")
    [answers] = tiny.converse(foresay.Agent.load(tiny_run)._policy, [["Room.", "Hall."]])
    for turn in (answer.turn for answer in answers):
        sampled = torch.tensor([choice.logprob for choice in turn.choices])
        torch.testing.assert_close(tiny.plain_logprobs(model, turn), sampled, atol=1e-4, rtol=0)
        assert not torch.allclose(tiny.plain_logprobs(tiny.base_model(), turn), sampled, atol=1e-3)


def test_an_agent_in_the_users_loop_says_what_it_said_in_the_runs_test(tiny_run):
    agent = foresay.Agent.load(tiny_run, seed=0)
    recorded = next(read_episodes(tiny_run / "episodes" / "test.jsonl"))
    observation, info = toy.Doors().reset(options={"task_id": recorded.task_id})
    replies = set()
    for _ in range(20):
        agent.reset()
        replies.add(agent.act(observation, info["admissible"]).reply)
    assert recorded.steps[0].reply in replies
    assert (agent.provenance.model, agent.provenance.prompt) == (
        recorded.provenance.model,
        recorded.provenance.prompt,
    )
    with pytest.raises(InputError, match="reset"):
        for _ in range(agent.max_steps):
            agent.act(observation, info["admissible"])


def test_the_control_shares_the_warm_start_tasks_and_draws(tiny_preset, tiny_run, tmp_path):
    control = foresay.train(tiny_preset, tmp_path, WARM | {"control": "format-only"}).path
    torch.testing.assert_close(
        weights(control, "warm-start"), weights(tiny_run, "warm-start"), atol=0, rtol=0
    )
    assert played(control, "train-000001*") == played(tiny_run, "train-000001*")
    assert [task for task, _ in played(control)] == [task for task, _ in played(tiny_run)]
    assert all(row["number_entropy"] is None for row in metrics(control))
    assert played(control, "test.jsonl") != played(tiny_run, "test.jsonl")


def test_a_run_that_grows_equals_an_unbroken_one_and_keeps_its_earlier_result(
    tiny_preset, tiny_run, tmp_path
):
    foresay.train(tiny_preset, tmp_path, WARM | {"train.iterations": 2})
    earlier = weights(tmp_path)
    foresay.train(tiny_preset, tmp_path, WARM | {"compute.batch_episodes": 3}, resume=True)
    assert_same_weights(tmp_path, tiny_run)
    assert played(tmp_path) == played(tiny_run)
    assert played(tmp_path, "test.jsonl") == played(tiny_run, "test.jsonl")
    torch.testing.assert_close(weights(tmp_path, "adapter-000002"), earlier)


def test_a_run_cut_off_before_any_write_resumes_to_the_same_weights(
    tiny_preset, tiny_run, tmp_path, monkeypatch
):
    """Every write ends in a rename. Each try gets one further, and leaves its drafts behind as a kill does."""
    real_replace, real_rmtree, allowed, tries = os.replace, shutil.rmtree, [], 0

    def replace(source, target):
        if not os.path.exists(target) or "train-" in str(target):  # noqa: PTH110
            if not allowed:
                monkeypatch.setattr(shutil, "rmtree", lambda *_, **__: None)
                raise KeyboardInterrupt
            allowed.pop()
        real_replace(source, target)

    monkeypatch.setattr(os, "replace", replace)
    while not (tmp_path / "episodes" / "test.jsonl").exists():
        tries += 1
        allowed[:] = [None] * (tries % 4)
        monkeypatch.setattr(shutil, "rmtree", real_rmtree)
        try:
            foresay.train(tiny_preset, tmp_path, WARM, resume=True)
        except KeyboardInterrupt:
            assert tries < 60
    assert tries > 8
    assert_same_weights(tmp_path, tiny_run)
    assert [row["loss"] for row in metrics(tmp_path)] == pytest.approx(
        [row["loss"] for row in metrics(tiny_run)]
    )


def test_a_killed_command_resumes_to_the_same_weights(tiny_preset, tmp_path):
    longer = {"train.iterations": 12, "log.checkpoint_every": 2, "log.trackers": '["tensorboard"]'}
    command = [
        sys.executable,
        "-m",
        "foresay.scripts.train",
        *arguments(tiny_preset, tmp_path / "a", longer),
        "--resume",
    ]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while not (tmp_path / "a" / "episodes" / "train-000005.jsonl").exists():
            assert process.poll() is None
            time.sleep(0.005)
        process.send_signal(signal.SIGKILL)
    assert not (tmp_path / "a" / "adapter").exists()
    finished = subprocess.run(command, capture_output=True, text=True, check=True)
    assert all(word in finished.stdout for word in ("before", "after", "ECE", "Brier"))
    assert "Warning" not in finished.stderr
    assert_same_weights(
        tmp_path / "a", foresay.train(tiny_preset, tmp_path / "b", {"train.iterations": 12}).path
    )
    assert [row["iteration"] for row in metrics(tmp_path / "a")] == list(range(1, 13))
    assert list((tmp_path / "a" / "tensorboard").glob("events.*"))


def test_two_ranks_with_uneven_episodes_make_the_update_of_one(tiny_preset, tmp_path):
    overrides = WARM | {"env.name": "tests.toy:Treadmill", "train.tasks": 3, "compute.batch_tokens": 300}
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launch = f"accelerate.commands.launch --multi_gpu --num_processes 2 --main_process_port {port}".split()
    command = [
        sys.executable,
        "-m",
        *launch,
        "-m",
        "foresay.scripts.train",
        *arguments(tiny_preset, tmp_path / "two", overrides),
    ]
    ended = subprocess.run(
        command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True, timeout=240
    )
    assert ended.returncode == 0, ended.stderr
    assert ended.stdout.count("ECE") == 1
    one = foresay.train(tiny_preset, tmp_path / "one", overrides).path
    assert {len(replies) for _, replies in played(one)} == {1, 6}
    assert played(tmp_path / "two", "*") == played(one, "*")
    assert_same_weights(tmp_path / "two", one)


def test_a_run_is_never_overwritten_or_resumed_as_another(tiny_preset, tiny_run, tmp_path):
    with pytest.raises(InputError, match="already holds a run"):
        foresay.train(tiny_preset, tiny_run, WARM)
    with pytest.raises(InputError, match=r"seed was 0 and is now 1; train\.iterations was 4 and is now 3"):
        foresay.train(tiny_preset, tiny_run, WARM | {"seed": 1, "train.iterations": 3}, resume=True)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="not empty"):
        foresay.train(tiny_preset, tmp_path, resume=True)


def test_two_runs_cannot_share_a_folder(tiny_preset, tmp_path):
    with FileLock(tmp_path / ".lock"), pytest.raises(InputError, match="Another run"):
        foresay.train(tiny_preset, tmp_path)


def test_a_damaged_checkpoint_is_named_and_the_one_before_serves(tiny_preset, tiny_run, tmp_path):
    run = shutil.copytree(tiny_run, tmp_path / "run", ignore=shutil.ignore_patterns("adapter", "test.jsonl"))
    os.truncate(run / "checkpoints" / "000004" / "optimizer.safetensors", 100)
    with pytest.raises(InputError, match="000004 is damaged"):
        foresay.train(tiny_preset, run, WARM, resume=True)
    shutil.rmtree(run / "checkpoints" / "000004")
    assert_same_weights(foresay.train(tiny_preset, run, WARM, resume=True).path, tiny_run)


def test_the_warm_start_teaches_free_generation_the_format_with_no_network(
    tiny_preset, tmp_path, monkeypatch
):
    sent = []
    monkeypatch.delenv("CI", raising=False)
    monkeypatch.setattr("huggingface_hub.utils._telemetry._start_telemetry_thread", lambda: sent.append(1))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", False)
    overrides = {
        "warmup.steps": 200,
        "warmup.episodes": 2,
        "warmup.learning_rate": 2e-2,
        "train.iterations": 1,
    }
    sampling = {"sampling.constrained": False, "sampling.temperature": 0.05, "model.lora_rank": 16}
    steps = [
        step
        for e in read_episodes(foresay.train(tiny_preset, tmp_path, overrides | sampling).before)
        for step in e.steps
    ]
    assert all(step.action in ("left", "right") and step.confidence is not None for step in steps)
    assert not sent


def test_metrics_reach_tensorboard_and_weights_and_biases(tiny_preset, tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb")
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "CACHE_DIR": str(tmp_path)}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    run = foresay.train(tiny_preset, tmp_path / "run", {"log.trackers": ["tensorboard", "wandb"]}).path
    wandb.teardown()
    events = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("brier")
    assert [event.value for event in events] == pytest.approx([row["brier"] for row in metrics(run)])
    assert any(b"tied_groups" in path.read_bytes() for path in (run / "wandb").rglob("*.wandb"))
