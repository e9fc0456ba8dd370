"""The CUDA path: on a GPU where there is one, and on a simulated one. Also the checks that `check-gpu` runs."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import typer

from foresay.common.errors import InputError
from foresay.experiments import gpu_check
from foresay.policy.engine import attention
from foresay.scripts.check_gpu import check_gpu

CPU = torch.device("cpu")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize("name", dict(gpu_check.checks(CPU)))
def test_on_a_gpu(name):
    dict(gpu_check.checks(torch.device("cuda", 0)))[name]()
    assert not torch.backends.cuda.cudnn_sdp_enabled()


def test_on_a_simulated_gpu(public_data):
    simulator = public_data.parent / "second_device.py"
    if not simulator.exists():
        pytest.skip("needs the simulated device, second_device.py, in the folder above FORESAY_TEST_DATA")
    tests = Path(__file__).with_name("on_simulated_device.py")
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", tests]
    run = subprocess.run(
        command, env=os.environ | {"FORESAY_SIMULATOR": str(simulator)}, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout + run.stderr


@pytest.mark.parametrize("family", gpu_check.FAMILIES)
def test_the_check_of_exactness_passes_on_a_cpu(family):
    assert "gradient" in gpu_check.check_exactness(CPU, family, torch.bfloat16)


def test_the_check_of_exactness_catches_a_window_that_is_one_too_short(monkeypatch):
    mask = attention._mask
    monkeypatch.setattr(attention, "_mask", lambda b, p, window, d: mask(b, p, window and window - 1, d))
    with pytest.raises(gpu_check.CheckFailed, match="the rollout is off"):
        gpu_check.check_exactness(CPU, "gemma3_text", torch.bfloat16)


def test_the_command_says_when_there_is_no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(InputError, match="sees no GPU"):
        check_gpu()


def test_the_command_goes_on_after_a_failure_and_ends_with_an_error(monkeypatch, capsys):
    for name, value in ("is_available", True), ("get_device_name", "A GPU"), ("current_device", 0):
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    monkeypatch.setattr(gpu_check, "checks", lambda _: [("first", lambda: 1 / 0), ("second", lambda: "fine")])
    with pytest.raises(typer.Exit) as ended:
        check_gpu(benchmark=False)
    assert ended.value.exit_code == 1
    assert capsys.readouterr().out.endswith(
        "FAILED  first: ZeroDivisionError: division by zero\nok      second: fine\n"
    )
