"""Looking into a run's folder, and starting one as a command."""

import json
import socket
import sys
import time

import torch
from safetensors.torch import load_file

from foresay.episodes.jsonl import read_episodes


def weights(run, folder="adapter"):
    """The policy's weights, and the confidence adapter's if there is one."""
    files = sorted((run / folder).rglob("*model.safetensors"))
    assert files
    return {(file.parent.name == "confidence", k): v for file in files for k, v in load_file(file).items()}


def policy_weights(run):
    return {name: weight for (is_confidence, name), weight in weights(run).items() if not is_confidence}


def assert_same_weights(first, second, atol=1e-5):
    torch.testing.assert_close(weights(first), weights(second), atol=atol, rtol=0)


def actions(run, pattern="*"):
    files = sorted((run / "episodes").glob(pattern))
    return [
        (e.task_id, e.success, [step.action for step in e.steps]) for f in files for e in read_episodes(f)
    ]


def played(run, pattern="train-*"):
    files = sorted((run / "episodes").glob(pattern))
    return [(e.task_id, [step.reply for step in e.steps]) for file in files for e in read_episodes(file)]


def metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def checkpoints(run):
    return sorted(int(path.name) for path in (run / "checkpoints").glob("0*"))


def arguments(preset, run, overrides):
    return [str(preset), "--out", str(run), *(f"--set={key}={value}" for key, value in overrides.items())]


def command(preset, run, overrides, *launcher):
    return [sys.executable, *launcher, "-m", "foresay.scripts.train", *arguments(preset, run, overrides)]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def await_iteration(run, number, process):
    while not (run / "episodes" / f"train-{number:06d}.jsonl").exists():
        assert process.poll() is None
        time.sleep(0.005)
