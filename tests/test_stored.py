"""What a released version wrote has to open in every later one. These samples never change."""

import json
import shutil
from pathlib import Path

import pytest

import foresay
from foresay.common.errors import InputError
from foresay.config.run_folder import RunFolder, read_settings
from foresay.episodes.signals import read_signals
from foresay.estimators.store import load_estimator
from tests.estimators.test_estimators import simulate

SAMPLES = Path(__file__).parent / "samples"


@pytest.fixture
def run(tiny_model, tmp_path):
    """The sample, pointed at the base model that it was trained from."""
    run = shutil.copytree(SAMPLES / "run-v1", tmp_path / "run")
    for file in run.rglob("*.json"):
        file.write_text(file.read_text().replace('"tiny-model"', f'"{tiny_model}"'))
    return run


def test_a_run_of_format_1_is_evaluated_served_and_trained_on(run):
    assert foresay.evaluate(run).runs["run"].episodes == 1
    assert foresay.Agent.load(run).act("Go left.", ["left"]).action == "left"
    foresay.train(run / "settings.json", run, {"train.iterations": 2}, resume=True)
    assert [json.loads(line)["iteration"] for line in (run / "metrics.jsonl").open()] == [1, 2]


def test_a_run_of_format_1_keeps_the_objective_that_it_was_trained_with(run):
    settings = RunFolder(run).settings()
    assert (settings.reward.design, settings.reward.entropy, settings.train.averaging) == (
        "conftuner",
        0.05,
        1,
    )


def test_settings_of_format_2_open():
    settings = read_settings(SAMPLES / "settings-v2.json")
    assert (settings.reward.design, settings.reward.entropy, settings.train.averaging) == ("brier", 0.15, 20)
    assert not settings.uses_confidence_adapter and not settings.confidence.held_out_tasks


@pytest.mark.parametrize("file", ["settings.json", "adapter/agent.json"])
def test_a_newer_run_is_refused(run, file, tmp_path):
    (run / file).write_text((run / file).read_text().replace('"format": 1', '"format": 4', 1))
    with pytest.raises(InputError, match="Upgrade foresay"):
        foresay.rollout(run, tmp_path / "out.jsonl")


def test_signals_of_format_1_open():
    [[step, *_]] = read_signals(SAMPLES / "run-v1" / "episodes" / "again.signals").values()
    assert (step.hidden.shape, len(step.lens), step.in_action) == ((1, 32), 3, (True,))


def test_an_estimator_of_format_1_scores_as_it_did():
    [first, *_] = load_estimator(SAMPLES / "estimator-v1.safetensors").scores(simulate(2, tasks=1)[0])
    assert first == pytest.approx(0.71475, abs=1e-5)
