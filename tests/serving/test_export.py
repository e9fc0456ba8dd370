"""`foresay export`, and loading its folder from a disk and from a stand-in Hub."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from huggingface_hub import ModelCard

import foresay
from foresay.common.errors import InputError
from foresay.episodes.jsonl import read_episodes
from foresay.serving.export import export
from tests.serving.endpoint import running
from tests.serving.hub import TOKEN, stand_in_hub
from tests.test_docs import blocks


def first_reply(source):
    agent = foresay.Agent.load(source, seed=0)
    return agent.provenance.model, agent.act("Write anything.").reply


@pytest.mark.parametrize("tuning", ["lora", "full"])
def test_an_export_plays_as_its_run_did_once_the_run_and_its_base_model_are_gone(
    tuning, tiny_preset, tiny_model, tmp_path
):
    base = shutil.copytree(tiny_model, tmp_path / "base")
    (base / "private-notes.json").write_text("{}")
    overrides = {"model.name": str(base), "model.tuning": tuning, "train.iterations": 1, "test.before": False}
    run = foresay.train(tiny_preset, tmp_path / "run", overrides).path
    expected, out = first_reply(run), export(run, tmp_path / "shipped").path
    shutil.rmtree(run), shutil.rmtree(base)
    assert first_reply(out) == expected
    assert not list(out.rglob("private-notes.json"))
    assert (out / "base-model" / "model.safetensors").exists() == (tuning == "lora")


def test_the_card_gives_the_figures_of_the_runs_test_and_an_example_that_runs(
    tiny_run, tmp_path, cli, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    tested = next(read_episodes(tiny_run / "episodes" / "test.jsonl"))
    foresay.Gate(0.5, provenance=tested.provenance).save("gate.json")
    for _ in range(2):
        cli("export", tiny_run, "--out", "shipped", "--gate", "gate.json")
    brier = foresay.evaluate(tiny_run).estimators["stated"]["all"]["brier"]
    card, stored = (
        ModelCard.load("shipped/README.md"),
        (tmp_path / "shipped" / "calibration.json").read_text(),
    )
    assert f"| Brier score | {brier} |" in card.text
    assert card.data.library_name == "foresay"
    assert json.loads(stored)["stated"]["all"]["brier"]["value"] == brier.value
    assert tested.steps[0].observation not in card.text + stored
    exec(card.text.partition("```python\n")[2].partition("```")[0], {})
    assert capsys.readouterr().out.startswith(("one action 0.", "another 0."))

    (tmp_path / "shipped" / "README.md").write_text("My own card.")
    with pytest.raises(InputError, match="left alone"):
        export(tiny_run, "shipped")


def test_a_checkpoint_is_measured_only_on_its_own_unseen_episodes_and_leaves_its_optimizer(
    tiny_run, tmp_path
):
    checkpoint, out = tiny_run / "checkpoints" / "000003", tmp_path / "out"
    own, trained_on = (
        foresay.rollout(checkpoint, tmp_path / f"{split}.jsonl", split=split).path
        for split in ("test", "train")
    )
    another_gate = foresay.Gate(0.5, provenance=foresay.Agent.load(tiny_run).provenance)
    for options, message in [
        ({}, "no test episodes of its own"),
        ({"episodes": tiny_run / "episodes" / "test.jsonl"}, "was played with the model"),
        ({"episodes": trained_on}, "training tasks"),
        ({"episodes": own, "gate": another_gate}, "gate was fitted for the model"),
        ({"episodes": own, "push": "no-owner"}, "OWNER/no-owner"),
    ]:
        with pytest.raises(InputError, match=message):
            export(checkpoint, out, **options)
    assert not out.exists()
    export(checkpoint, out, episodes=own)
    assert first_reply(out) == first_reply(checkpoint)
    assert list(checkpoint.glob("optimizer*")) and not list(out.glob("optimizer*"))


def test_a_mistyped_folder_is_not_looked_for_on_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    monkeypatch.setattr("foresay.rollouts.agent_folder._download", lambda _: pytest.fail("it asked the Hub"))
    with pytest.raises(InputError, match="holds no trained agent"):
        foresay.Agent.load("runs/mien")


PUSH_AND_LOAD = """
import sys, foresay
from foresay.serving.export import export

export(sys.argv[1], "shipped", push="me/doors")
export(sys.argv[1], "shipped", push="me/older")
for attempt in (lambda: export(sys.argv[1], "shipped", push="me/other"), lambda: foresay.Agent.load("me/other")):
    try:
        attempt()
    except foresay.InputError as error:
        print(error)
"""


def test_a_pushed_agent_is_private_and_loads_by_its_name(tiny_run, tmp_path):
    """In a process of its own, since the Hub's client reads its address when it is imported."""
    repositories = {
        "me/older": {
            "files": {"agent.json": b"{}", "gate.json": b"{}", "old/model.safetensors": b"", "NOTES": b""}
        },
        "me/other": {"files": {"README.md": b"Another model."}},
    }
    [example] = [block for block in blocks("serving.md", "python") if "me/doors" in block]
    with running(stand_in_hub(repositories)) as address:
        hub = {
            "HF_ENDPOINT": address,
            "HF_TOKEN": TOKEN,
            "HF_HOME": str(tmp_path / "home"),
            "HF_HUB_OFFLINE": "0",
        }
        hub |= {"HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_DISABLE_XET": "1"}
        done = subprocess.run(
            [sys.executable, "-c", f"{PUSH_AND_LOAD}{example}print(agent.provenance.model)", tiny_run],
            cwd=tmp_path,
            env=os.environ | hub,
            capture_output=True,
            text=True,
        )
    assert done.returncode == 0, done.stderr
    refused_push, refused_load, *_, model = done.stdout.splitlines()
    assert "not an agent's" in refused_push and "gave no agent of that name" in refused_load
    assert model == foresay.Agent.load(tiny_run).provenance.model
    assert repositories["me/doors"]["private"]
    assert repositories["me/older"]["files"].keys() ^ repositories["me/doors"]["files"].keys() == {
        "NOTES",
        ".gitattributes",
    }
    assert repositories["me/other"]["files"] == {"README.md": b"Another model."}
