"""Each command that writes a file, on a full disk, under Ctrl-C, and with no network."""

import os
import resource
import socket
from contextlib import contextmanager
from pathlib import Path

import pytest

import foresay
from foresay.common.errors import InputError
from foresay.common.outputs import writing_output

EARLIER = {".json": '{"earlier": "result"}', ".csv": "earlier\nresult\n", ".html": "<p>an earlier result"}
SMALL = {
    "env.name": "tests.toy:Treadmill",
    "baselines.tasks": 9,
    "baselines.attempts": 8,
    "baselines.trees": 3,
}


@pytest.fixture(scope="module")
def commands(tiny_preset, tiny_run, tiny_encoder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    foresay.rollout(tiny_run, fitting := folder / "fitting.jsonl", split="validation")
    gate = foresay.fit_gate(fitting, error_cost=1, handoff_cost=1)
    return {
        "rollout": lambda: foresay.rollout(tiny_run, "out.jsonl", signals=["hidden"]),
        "evaluate": lambda: foresay.evaluate(tiny_run, report="out.html", resamples=10),
        "gate fit": lambda: foresay.fit_gate(fitting, "out.json", max_risk=0.5),
        "gate audit": lambda: foresay.audit_gate(gate, tiny_run, "out.csv"),
        "baselines": lambda: foresay.baselines(
            tiny_run, "out.jsonl", SMALL | {"baselines.encoder": tiny_encoder}
        ),
        "ablate": lambda: foresay.ablate(tiny_preset, "out", ["brier"], 1, {"train.iterations": 1}),
    }


NAMES = ["rollout", "evaluate", "gate fit", "gate audit", "baselines", "ablate"]


@contextmanager
def full_disk():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (150, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.mark.parametrize("name", NAMES)
def test_a_command_that_is_cut_off_leaves_what_was_there_and_then_works_with_no_network(
    commands, name, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    earlier = {"out.json": "gate", "out.csv": "audit sample"} | (
        {"out.html": "report"} if name == "evaluate" else {}
    )
    for path, kind in earlier.items():
        with writing_output(Path(path), kind) as draft:
            draft.write_text(EARLIER[draft.suffix])
    before = files()
    with full_disk(), pytest.raises(OSError, match="Make room"):
        commands[name]()
    assert files() == before

    replace, reached = os.replace, []

    def interrupted(source, target):
        if (
            Path(target).absolute().is_relative_to(tmp_path / "out")
            or Path(target).absolute().parent == tmp_path
        ):
            raise KeyboardInterrupt
        replace(source, target)

    with monkeypatch.context() as ctrl_c, pytest.raises(KeyboardInterrupt):
        ctrl_c.setattr(os, "replace", interrupted)
        commands[name]()
    assert files() == before

    monkeypatch.setattr(socket.socket, "connect", lambda _, address: reached.append(address))
    commands[name]()
    assert files() != before
    assert not reached


def test_a_model_that_cannot_be_fetched_is_named_before_anything_is_written(
    tiny_preset, tmp_path, monkeypatch
):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match="can't load 'nobody/nothing'"):
        foresay.train(tiny_preset, tmp_path / "run", {"model.name": "nobody/nothing"})
    assert not (tmp_path / "run").exists()
