"""Training that is killed, stopped, starved of disk or damaged loses nothing and saves nothing wrong."""

import os
import resource
import shutil
import signal
import subprocess
import sys

import pytest
from filelock import FileLock

import foresay
from foresay.common.errors import InputError
from tests.conftest import WARM
from tests.rl.runs import assert_same_weights, await_iteration, checkpoints, command, metrics, played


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
        allowed[:] = [None] * (tries % 5)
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


def test_twenty_kills_at_random_moments_leave_the_run_of_none(tiny_preset, tmp_path):
    overrides = {"train.iterations": 30, "train.advantage": "ppo", "log.trackers": ["tensorboard"]}
    run, assignments = tmp_path / "killed", [f"{key}={value}" for key, value in overrides.items()]
    subprocess.run([sys.executable, "-m", "tests.rl.kills", tiny_preset, run, *assignments], check=True)
    assert checkpoints(run)[-1] >= 20
    foresay.train(tiny_preset, run, overrides, resume=True)
    unbroken = foresay.train(tiny_preset, tmp_path / "unbroken", overrides).path
    assert_same_weights(run, unbroken)
    assert played(run, "*") == played(unbroken, "*")
    assert [row["iteration"] for row in metrics(run)] == list(range(1, 31))
    assert not list(run.rglob("*.partial"))


def test_ctrl_c_leaves_a_checkpoint_of_the_last_whole_iteration(tiny_preset, tmp_path):
    overrides = {
        "train.iterations": 12,
        "train.kl": 0.01,
        "train.advantage": "ppo",
        "log.checkpoint_every": 100,
    }
    launch = command(tiny_preset, run := tmp_path / "a", overrides)
    with subprocess.Popen(launch, stderr=subprocess.PIPE, text=True) as process:
        await_iteration(run, 3, process)
        process.send_signal(signal.SIGINT)
        said = process.communicate()[1]
    assert (process.returncode, checkpoints(run)) == (130, [len(metrics(run))])
    assert "add --resume" in said and "Traceback" not in said
    finished = subprocess.run([*launch, "--resume"], capture_output=True, text=True, check=True)
    assert all(word in finished.stdout for word in ("before", "after", "ECE", "Brier"))
    assert "Warning" not in said + finished.stderr
    assert_same_weights(run, foresay.train(tiny_preset, tmp_path / "b", overrides).path)


@pytest.mark.parametrize("room", [100, 4_000, 30_000])
def test_a_full_disk_is_named_and_the_run_goes_on_once_there_is_room(tiny_preset, tiny_run, tmp_path, room):
    foresay.train(tiny_preset, tmp_path, WARM | {"train.iterations": 2})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(OSError, match="Make room"):
            foresay.train(tiny_preset, tmp_path, WARM, resume=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert checkpoints(tmp_path) == [1, 2]
    assert_same_weights(foresay.train(tiny_preset, tmp_path, WARM, resume=True).path, tiny_run)


def test_two_runs_cannot_share_a_folder(tiny_preset, tmp_path):
    with FileLock(tmp_path / ".lock"), pytest.raises(InputError, match="Another run"):
        foresay.train(tiny_preset, tmp_path)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-5] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("damage", [flip_a_bit, os.remove, lambda path: os.truncate(path, 100)])
@pytest.mark.parametrize(
    "file",
    ["optimizer-0.safetensors", "policy/adapter_model.safetensors", "confidence-optimizer-0.safetensors"],
)
def test_a_damaged_checkpoint_is_named_and_the_one_before_serves(
    tiny_preset, tiny_run, tmp_path, file, damage
):
    run = shutil.copytree(tiny_run, tmp_path / "run", ignore=shutil.ignore_patterns("adapter", "test.jsonl"))
    damage(run / "checkpoints" / "000004" / file)
    with pytest.raises(InputError, match="000004 is damaged"):
        foresay.train(tiny_preset, run, WARM, resume=True)
    shutil.rmtree(run / "checkpoints" / "000004")
    assert_same_weights(foresay.train(tiny_preset, run, WARM, resume=True).path, tiny_run)
