"""`foresay export --plain`: one ordinary model that keeps the agent's actions and learns its number."""

from statistics import fmean

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from typer.testing import CliRunner

import foresay
from foresay.experiments import distillation
from foresay.scripts.cli import app


def test_the_plain_model_tells_states_apart_as_its_teacher_does(tiny_preset, tmp_path, monkeypatch):
    chosen = {"env.name": "tests.rl.games:Omens", "model.tuning": "frozen", "train.iterations": 25}
    chosen |= {"train.attempts": 8, "test.tasks": 12, "test.before": False, "confidence.held_out_tasks": 12}
    run = foresay.train(
        tiny_preset, tmp_path / "run", chosen | {"log.checkpoint_every": 100, "confidence.passes": None}
    )
    monkeypatch.setattr(distillation, "_LEARNING_RATE", 2e-2)  # A random model of 32 columns learns slowly.
    plain = foresay.distil(run.path, tmp_path / "plain", episodes=240)
    steps = [episode.steps[0] for episode in foresay.read_episodes(plain.after)]
    good, bad = ([s.confidence for s in steps if ("key" in s.observation) == omen] for omen in (True, False))
    assert fmean(bad) < 0.45 and fmean(good) > 0.65


@pytest.mark.parametrize("design", ["log", "conftuner"])
def test_transformers_alone_writes_the_exported_models_number(tiny_preset, tmp_path, design):
    run = foresay.train(tiny_preset, tmp_path / "run", {"reward.design": design, "train.iterations": 1})
    result = CliRunner().invoke(
        app, f"export {run.path} --out {tmp_path}/out --plain", catch_exceptions=False
    )
    assert "less the agent" in result.stdout
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "run"]

    agent = foresay.Agent.load(tmp_path / "out")
    step = agent.act("Go left.", ["left"])
    model, words = (kind.from_pretrained(tmp_path / "out") for kind in (AutoModelForCausalLM, AutoTokenizer))
    tokens = agent.conversation._context.tokens
    digits = words.convert_tokens_to_ids(list("0123456789"))
    first = len(tokens) - len(step.tokens) + next(i for i, token in enumerate(step.tokens) if token in digits)
    assert (
        model(torch.tensor([tokens[:first]])).logits[0, -1, digits].argmax()
        == round(100 * step.confidence) // 10
    )
